"""The stand-in models, the work that engines are timed on, and the rows of the tables of speeds."""

import itertools
import string
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import standin

# The figures, named as in `sluice bench --json`.
DECODE, PREFILL, FIRST_TOKEN = "decode_tok_s", "prefill_tok_s", "ttft_s"
FIRST_WORD_ID = 256 + 26 + 26**2 + 10 * 26**2  # of " kaa"


class Model(NamedTuple):
    shape: str
    agree: float = 1.0  # the share of tokens on which it agrees with the others, as a draft model
    layers: int | None = None


# By the stem of the file's name.
MODELS = {
    "moe": Model("qwen3-30b-a3b"),
    "dense": Model("qwen3-32b"),
    "8b": Model("qwen3-8b"),
    "8b-5-layers": Model("qwen3-8b", layers=5),
    "gemma": Model("gemma4-26b-a4b"),
    "qwen3.6": Model("qwen3.6-35b-a3b"),
    "gpt-oss": Model("gpt-oss-20b"),
    "flash-next": Model("qwen3.8-flash-next"),
    "v4-flash": Model("deepseek-v4-flash", layers=32),
    "draft": Model("qwen3-0.6b", agree=0.75),
    "draft-poor": Model("qwen3-0.6b", agree=0.3),
    "draft-good": Model("qwen3-0.6b", agree=0.95),
}


def model_path(folder: Path, name: str) -> Path:
    """Writes the stand-in if it is missing."""
    path = folder / f"{name}.gguf"
    if not path.exists():
        model = MODELS[name]
        standin.write(model.shape, path, model.layers, model.agree)
    return path


def write_models(folder: Path, names: Iterable[str]) -> list[Path]:
    """Writes the missing stand-ins side by side, since each keeps only one core busy."""
    with ProcessPoolExecutor() as pool:
        return list(pool.map(model_path, itertools.repeat(folder), names))


def prompt(words: int, skip: int = 0) -> str:
    """Returns ' kaa kab kac' and so on: consecutive tokens of the stand-ins' vocabulary, one a word."""
    spellings = ("".join(w) for n in (3, 4) for w in itertools.product(string.ascii_lowercase, repeat=n))
    from_kaa = itertools.dropwhile(lambda word: word != "kaa", spellings)
    return "".join(f" {word}" for word in itertools.islice(from_kaa, skip, skip + words))


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    words: int  # of the prompt
    tokens: int  # of the reply
    cap_gib: int | None = None  # of the host's memory; without a cap the model is resident
    device: str = "cpu"
    gpu_gib: int | None = None
    link_limit: float | None = None  # bytes a second; only Sluice can be held to it
    drafter: str | None = None
    requests: int = 1  # that run together
    prefill_chunk: int | None = None
    kernels: str | None = None
    warm_up: bool = False  # an untimed request comes first, because Sluice loads weights as it uses them
    steady: bool = False  # every token costs the same, so Sluice may be stopped as early as a peer
    ngram_table: bool = False  # the model has one, smaller than the size at which llama.cpp leaves it on disk

    @property
    def figure(self) -> str:
        return DECODE if self.tokens > 1 else PREFILL


MOE_CAPPED = {gib: Workload(f"moe-{gib}g", "moe", 512, 256, cap_gib=gib) for gib in (2, 4, 8)}
MOE_RESIDENT = Workload("moe-resident", "moe", 512, 256, warm_up=True)
MOE_LONG_CAPPED = Workload("moe-4g-4096", "moe", 4096, 1, cap_gib=4)
MOE_LONG_RESIDENT = Workload("moe-resident-4096", "moe", 4096, 1)
MOE_FIRST_TOKEN = Workload("moe-4g-16", "moe", 16, 1, cap_gib=4)
GEMMA_CAPPED = Workload("gemma-2g", "gemma", 3840, 256, cap_gib=2)
GEMMA_SHALLOW = Workload("gemma-2g-16", "gemma", 16, 256, cap_gib=2)  # a capped peer's prefill takes too long
QWEN36_CAPPED = Workload("qwen3.6-4g", "qwen3.6", 512, 256, cap_gib=4)
GPT_OSS_CAPPED = Workload("gpt-oss-4g", "gpt-oss", 512, 256, cap_gib=4)
FLASH_NEXT_CAPPED = Workload("flash-next-12g", "flash-next", 64, 256, cap_gib=12, ngram_table=True)
V4_CAPPED = Workload("v4-flash-12g", "v4-flash", 64, 256, cap_gib=12)
DENSE_CAPPED = Workload("dense-8g", "dense", 16, 64, cap_gib=8, steady=True)
DENSE_DRAFTED = Workload("dense-8g-drafted", "dense", 16, 64, cap_gib=8, drafter="draft")
DENSE_CONCURRENT = Workload("dense-8g-concurrent", "dense", 16, 8, cap_gib=8, requests=4)
DENSE_RESIDENT = Workload("8b-resident", "8b", 512, 256, steady=True)
PASSES = {rows: Workload(f"8b-pass-{rows}", "8b", 64, 1, prefill_chunk=rows, warm_up=True) for rows in (4, 8)}
DEEP = Workload("draft-16384", "draft", 16384, 256, steady=True)
KERNELS = {
    name: Workload(f"8b-{name}", "8b", 16, 48, kernels=name, steady=True) for name in ("avx2", "avx512")
}

GPU_MOE = Workload("gpu-moe", "moe", 512, 768, device="cuda", warm_up=True)
GPU_MOE_OFFLOADED = {gib: replace(GPU_MOE, name=f"gpu-moe-{gib}g", gpu_gib=gib) for gib in (4, 8)}
GPU_MOE_SLOW_LINK = replace(GPU_MOE_OFFLOADED[8], name="gpu-moe-8g-12", link_limit=12e9)
GPU_MOE_STREAMED = Workload("gpu-moe-4g-4g", "moe", 512, 256, device="cuda", gpu_gib=4, cap_gib=4)
GPU_PREFILL = Workload("gpu-moe-4096", "moe", 4096, 1, device="cuda", warm_up=True)
GPU_PREFILL_OFFLOADED = replace(GPU_PREFILL, name="gpu-moe-8g-4096", gpu_gib=8)
GPU_FLASH_NEXT = replace(GPU_MOE, name="gpu-flash-next-12g", model="flash-next", gpu_gib=12)
GPU_FLASH_NEXT_PREFILL = replace(GPU_FLASH_NEXT, name="gpu-flash-next-12g-4096", words=4096, tokens=1)
GPU_DENSE = Workload("gpu-dense-8g", "dense", 16, 64, device="cuda", gpu_gib=8, warm_up=True, steady=True)
GPU_DENSE_DRAFTED = replace(GPU_DENSE, name="gpu-dense-8g-drafted", drafter="draft", steady=False)
GPU_DENSE_CONCURRENT = Workload(
    "gpu-dense-8g-concurrent", "dense", 16, 24, device="cuda", gpu_gib=8, requests=4
)

# The bytes that a token needs from the disk. They are fixed, so that wasted reads cannot flatter the share of
# the streaming limit. With experts they are what plain LRU reads, which standin_routing.py works out.
REFERENCE_BYTES = {
    MOE_CAPPED[2]: 655e6,
    MOE_CAPPED[4]: 292e6,
    MOE_CAPPED[8]: 105e6,
    DENSE_CAPPED: 11.0e9,
    GEMMA_CAPPED: 946e6,
    QWEN36_CAPPED: 180e6,
    GPT_OSS_CAPPED: 293e6,
}


@dataclass(frozen=True)
class Row:
    """One line of a table. Rows may share a workload, which is then run once a round."""

    title: str
    workload: Workload
    figure: str = DECODE
    peer_workload: Workload | None = None  # what the peers run; None if they do not
    standard: bool = True  # it is run unless other rows are named


def with_peers(title: str, workload: Workload, figure: str = DECODE, standard: bool = True) -> Row:
    return Row(title, workload, figure, workload, standard)


DRAFTED, CONCURRENT = "with a draft model that agrees 75% of the time", "four requests together, in total"

CPU_ROWS = {
    **{f"moe-{gib}g": with_peers(f"MoE decode in {gib} GiB", work) for gib, work in MOE_CAPPED.items()},
    "moe-resident": with_peers("MoE decode, all in memory", MOE_RESIDENT),
    "prefill-512": with_peers("MoE prefill of 512 tokens in 4 GiB", MOE_CAPPED[4], PREFILL),
    "prefill-resident": with_peers("MoE prefill of 512 tokens, all in memory", MOE_RESIDENT, PREFILL),
    "dense-8g": Row("Dense decode in 8 GiB", DENSE_CAPPED),
    "dense-8g-drafted": Row(f"Dense decode in 8 GiB, {DRAFTED}", DENSE_DRAFTED),
    "dense-8g-concurrent": Row(f"Dense decode in 8 GiB, {CONCURRENT}", DENSE_CONCURRENT),
    "prefill-4096": Row(
        "MoE prefill of 4,096 tokens in 4 GiB; a peer has all in memory",
        MOE_LONG_CAPPED,
        PREFILL,
        peer_workload=MOE_LONG_RESIDENT,
        standard=False,
    ),
    "first-token": Row(
        "MoE in 4 GiB, seconds to a cold first token", MOE_FIRST_TOKEN, FIRST_TOKEN, standard=False
    ),
    "gemma-2g": Row(
        "Gemma 4 26B-A4B decode in 2 GiB, after 3,840 tokens; a peer after 16",
        GEMMA_CAPPED,
        peer_workload=GEMMA_SHALLOW,
        standard=False,
    ),
    "qwen3.6-4g": with_peers("Qwen3.6-35B-A3B decode in 4 GiB", QWEN36_CAPPED, standard=False),
    "gpt-oss-4g": with_peers("gpt-oss-20b decode in 4 GiB", GPT_OSS_CAPPED, standard=False),
    "flash-next-12g": with_peers("Qwen3.8-Flash-Next decode in 12 GiB", FLASH_NEXT_CAPPED, standard=False),
    "v4-flash-12g": with_peers("32 layers of DeepSeek-V4-Flash, decode in 12 GiB", V4_CAPPED, standard=False),
    "8b-resident": with_peers("Qwen3-8B decode, all in memory", DENSE_RESIDENT, standard=False),
    **{
        f"pass-{rows}": with_peers(f"Qwen3-8B prefill, {rows} tokens a pass", work, PREFILL, standard=False)
        for rows, work in PASSES.items()
    },
    **{
        name: Row(f"Qwen3-8B decode with `--kernels {name}`", work, standard=False)
        for name, work in KERNELS.items()
    },
    "depth-16384": with_peers("Qwen3-0.6B decode after 16,384 tokens", DEEP, standard=False),
}

GPU_ROWS = {
    "moe-resident": with_peers("MoE decode, all on the GPU", GPU_MOE),
    "moe-8g": with_peers("MoE decode in 8 GiB of the GPU", GPU_MOE_OFFLOADED[8]),
    "moe-8g-slow-link": Row("The same with the link held to 12 GB/s", GPU_MOE_SLOW_LINK),
    "moe-4g": with_peers("MoE decode in 4 GiB of the GPU", GPU_MOE_OFFLOADED[4]),
    "moe-4g-4g": Row("MoE decode in 4 GiB of the GPU and 4 GiB of RAM, from disk", GPU_MOE_STREAMED),
    "prefill-resident": with_peers("MoE prefill of 4,096 tokens, all on the GPU", GPU_PREFILL, PREFILL),
    "prefill-4096": with_peers(
        "MoE prefill of 4,096 tokens in 8 GiB of the GPU", GPU_PREFILL_OFFLOADED, PREFILL
    ),
    "dense-8g": Row("Dense decode in 8 GiB of the GPU", GPU_DENSE),
    "dense-8g-drafted": Row(f"Dense decode in 8 GiB of the GPU, {DRAFTED}", GPU_DENSE_DRAFTED),
    "dense-8g-concurrent": Row(f"Dense decode in 8 GiB of the GPU, {CONCURRENT}", GPU_DENSE_CONCURRENT),
    "flash-next-12g": with_peers(
        "Qwen3.8-Flash-Next decode in 12 GiB of the GPU", GPU_FLASH_NEXT, standard=False
    ),
    "flash-next-4096": with_peers(
        "Its prefill of 4,096 tokens", GPU_FLASH_NEXT_PREFILL, PREFILL, standard=False
    ),
}

ROWS = {"cpu": CPU_ROWS, "cuda": GPU_ROWS}
