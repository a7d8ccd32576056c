"""The stand-in models, and the work that engines are timed on."""

import itertools
import string
from dataclasses import dataclass, replace
from pathlib import Path

import standin

# A file's stem -> its shape, and the share of tokens on which it agrees with the others.
MODELS = {
    "moe": ("qwen3-30b-a3b", 1.0),
    "dense": ("qwen3-32b", 1.0),
    "8b": ("qwen3-8b", 1.0),
    "gemma": ("gemma4-26b-a4b", 1.0),
    "qwen3.6": ("qwen3.6-35b-a3b", 1.0),
    "gpt-oss": ("gpt-oss-20b", 1.0),
    "draft": ("qwen3-0.6b", 0.75),
    "draft-poor": ("qwen3-0.6b", 0.3),
    "draft-good": ("qwen3-0.6b", 0.95),
}
FIRST_WORD_ID = 256 + 26 + 26**2 + 10 * 26**2  # of " kaa"


@dataclass(frozen=True)
class Workload:
    name: str
    model: str
    words: int
    tokens: int
    cap_gib: int | None = None  # without one, the model is resident
    pass_rows: int | None = None  # the prompt goes through in passes of this many rows
    kernels: str | None = None
    warm_up: bool = False  # Sluice loads weights as they are used, so a first request has to load them
    steady: bool = False  # every token costs the same, so Sluice may be stopped as early as a peer


def model_path(folder: Path, model: str) -> Path:
    """Writes the stand-in if it is missing."""
    path = folder / f"{model}.gguf"
    if not path.exists():
        shape, agree = MODELS[model]
        folder.mkdir(parents=True, exist_ok=True)
        standin.write(shape, path, agree=agree)
    return path


def prompt(words: int) -> str:
    """' kaa kab kac' and so on: consecutive tokens of the stand-ins' vocabulary, one a word."""
    spellings = ("".join(w) for n in (3, 4) for w in itertools.product(string.ascii_lowercase, repeat=n))
    from_kaa = itertools.dropwhile(lambda word: word != "kaa", spellings)
    return "".join(f" {word}" for word in itertools.islice(from_kaa, words))


MOE_CAPPED = {gib: Workload(f"moe-{gib}g", "moe", 512, 256, cap_gib=gib) for gib in (2, 4, 8)}
MOE_RESIDENT = Workload("moe-resident", "moe", 512, 256, warm_up=True)
MOE_LONG_CAPPED = Workload("moe-4g-4096", "moe", 4096, 1, cap_gib=4)
MOE_LONG_RESIDENT = Workload("moe-resident-4096", "moe", 4096, 1)
MOE_FIRST_TOKEN = Workload("moe-4g-16", "moe", 16, 1, cap_gib=4)
GEMMA_CAPPED = Workload("gemma-2g", "gemma", 3840, 256, cap_gib=2)
GEMMA_SHALLOW = Workload("gemma-2g-16", "gemma", 16, 256, cap_gib=2)  # a capped peer's prefill takes too long
QWEN36_CAPPED = Workload("qwen3.6-4g", "qwen3.6", 512, 256, cap_gib=4)
GPT_OSS_CAPPED = Workload("gpt-oss-4g", "gpt-oss", 512, 256, cap_gib=4)
DENSE_CAPPED = Workload("dense-8g", "dense", 16, 64, cap_gib=8, steady=True)
DENSE_RESIDENT = Workload("8b-resident", "8b", 512, 256, steady=True)
PASSES = {rows: Workload(f"8b-pass-{rows}", "8b", 64, 1, pass_rows=rows, warm_up=True) for rows in (4, 8)}
DEEP = Workload("draft-16384", "draft", 16384, 256, steady=True)
KERNELS = {
    name: Workload(f"8b-{name}", "8b", 16, 48, kernels=name, steady=True) for name in ("avx2", "avx512")
}

# By model, for those that can be resident: the capped work without its cap.
RESIDENT = {"moe": MOE_RESIDENT} | {
    work.model: replace(work, name=f"{work.model}-resident", cap_gib=None, warm_up=True)
    for work in (GEMMA_CAPPED, QWEN36_CAPPED, GPT_OSS_CAPPED)
}

# Bytes that a token needs from the disk. They are fixed, so that wasted reads cannot flatter a share. With
# experts they are what plain LRU reads, which standin_routing.py works out.
REFERENCE_BYTES = {
    MOE_CAPPED[2]: 655e6,
    MOE_CAPPED[4]: 292e6,
    MOE_CAPPED[8]: 105e6,
    DENSE_CAPPED: 11.0e9,
    GEMMA_CAPPED: 946e6,
    QWEN36_CAPPED: 180e6,
    GPT_OSS_CAPPED: 293e6,
}
