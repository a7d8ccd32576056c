"""The GPU matches the CPU within rounding, and gives the same bits whatever the budgets, batches and drafts.

Where there is a GPU these run on it, for every family. Elsewhere a few run on the emulator, which is slow.
"""

import contextlib
import dataclasses
import functools
import importlib
import re
import subprocess
import sys

import harness
import numpy as np
import pytest
import test_heads
from checkpoints import hollow_checkpoint
from generation import SAMPLED, generate, plan
from gguf_conversion import QUANTIZED, write_gguf
from harness import BUILD, ROOT, SLUICE, failure
from serving import serve
from test_heads import pair  # noqa: F401
from test_serve_same_bits import complete, together
from tiny_configs import CONFIGS, LARGE_VARIANTS, ONE_OF_EACH
from tiny_giants import COMPANIONS, GIANTS, LLAMA_CPP_GIANTS, MLX_GIANTS
from tiny_tokenizer import prompt_of

sys.path.append(str(ROOT / "bench"))
standin, gguf_file = map(importlib.import_module, ("standin", "standins.gguf_file"))

EMULATED = BUILD / "sluice-emulated"
CUDA = ("--device", "cuda")
BASELINE = ("--mode", "baseline")


def has_gpu():
    probe = BUILD / "tests/probe_gpu"
    return probe.exists() and subprocess.run([probe], capture_output=True, check=False).returncode == 0


REAL = has_gpu()
PROGRAM = SLUICE if REAL else EMULATED
pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="there is no GPU, and no emulator on this CPU")
emulated_only = pytest.mark.skipif(not EMULATED.exists(), reason="there is no emulator on this CPU")

FEW = [
    "qwen3_moe-blocks.gguf",
    "gemma4_text",
    "qwen3_5_text",
    "gpt_oss",
    "deepseek_v3.gguf",
    "nemotron_h-moe",
    "qwen4_exp",
    "deepseek_v41-engram",
    "kimi_k3",
]
ALL = dict.fromkeys([*ONE_OF_EACH, *GIANTS, *COMPANIONS, *MLX_GIANTS, *LLAMA_CPP_GIANTS])
# A family's tests share a cached run, so they go to one worker.
FAMILIES = [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in (ALL if REAL else FEW)]
LARGE = [*LARGE_VARIANTS, "moe-large.gguf"] if REAL else []
# Even the shorter prompt has more entries than the indexers of those few select.
PROMPT, NEW = (188, 10) if REAL else (62, 4)


@pytest.fixture(autouse=True)
def program(monkeypatch):
    monkeypatch.setattr(harness, "SLUICE", PROGRAM)


@pytest.fixture
def emulator(monkeypatch):
    monkeypatch.setattr(harness, "SLUICE", EMULATED)


@pytest.fixture(scope="module")
def model(checkpoint, saved, tmp_path_factory):
    @functools.cache
    def make(name, every_expert=False):
        if not name.endswith(".gguf"):
            return saved(name, {"qwen2": "F16", "qwen3": "F32"}.get(name, "BF16"))
        kinds = QUANTIZED if re.search("blocks|large", name) else QUANTIZED[:3]
        source = checkpoint(name.removesuffix(".gguf"))
        source = source.with_every_expert() if every_expert else source
        return write_gguf(source, tmp_path_factory.mktemp("gguf") / name, kinds)[0]

    return make


def request(prompt=PROMPT, new=NEW):
    return ("--raw", "--prompt", prompt_of(prompt), "--max-tokens", new, *SAMPLED)


@functools.cache
def resident(path, *flags):
    return generate(path, *flags, *CUDA, *BASELINE)


def check(path, asked, *flags):
    expected, result = resident(path, *asked), generate(path, *asked, *CUDA, *flags)
    assert result.metrics["kernels"] == "cuda"
    assert result.tokens == expected.tokens
    assert result.logits.tobytes() == expected.logits.tobytes()
    assert not REAL or result.metrics["peak_rss_bytes"] <= result.metrics["budget_bytes"]
    return result.metrics


def errors(a, b):
    """The relative error of each row of logits, for as long as the texts agree."""
    count = 1 + next(
        (i for i, (x, y) in enumerate(zip(a.tokens, b.tokens, strict=True)) if x != y), len(a.tokens)
    )
    return np.linalg.norm(a.logits[:count] - b.logits[:count], axis=1) / np.linalg.norm(
        b.logits[:count], axis=1
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_it_agrees_with_the_cpu(model, name):
    # A difference of one ulp can change a quantized activation, and the results diverge from there. That is
    # enough to change a choice of experts, so only the models in floats make one.
    path, limit = (model(name, every_expert=True), 0.05) if name.endswith(".gguf") else (model(name), 1e-3)
    on_cpu = generate(path, *request(), *BASELINE, "--device", "cpu")
    assert on_cpu.metrics["kernels"] != "cuda"
    assert np.median(errors(resident(path, *request()), on_cpu)) < limit


@pytest.mark.parametrize("name", FAMILIES if REAL else FEW[:1])
def test_prefill_chunk(model, name):
    check(model(name), request(), *BASELINE, "--prefill-chunk", 3 if name.endswith(".gguf") else 7)


@pytest.mark.parametrize("name", FAMILIES if REAL else FEW[2:3])
def test_a_tree_of_drafts(model, near_copy, name):
    if name.endswith("-engram"):
        pytest.skip("a checkpoint with Engram cannot be a drafter")
    drafter = near_copy(name.removesuffix(".gguf"))
    metrics = check(
        model(name), request(PROMPT if REAL else 4, 10), "--mode", "draft", "--drafter", drafter, "--tree", 12
    )
    assert metrics["tokens_per_pass"] > 1


@pytest.mark.parametrize("kind", test_heads.SMALL if REAL else ["dflash2"])
def test_a_trained_head(pair, kind):  # noqa: F811
    target, *head = pair(kind)
    asked = (*request(20, 40 if REAL else 6), *test_heads.HOT)
    metrics = check(target, asked, *head, "--tree", 24 if REAL else 6, "--no-lookup-drafts")
    assert metrics["drafted_tokens"] > 0
    # The head's own arithmetic shows only in its acceptance rate.
    on_cpu = generate(target, *asked, *head, "--tree", 24 if REAL else 6, "--no-lookup-drafts")
    assert metrics["tokens_per_pass"] == pytest.approx(on_cpu.metrics["tokens_per_pass"], rel=0.1)


def smallest(path, tokens):
    shares = plan(path, *CUDA, *BASELINE, "--tokens", tokens)
    return shares["smallest_budget"], shares["smallest_host_budget"], shares


def budgets(gpu, host=None):
    return (*BASELINE, "--gpu-budget", f"{gpu}B", *(("--budget", f"{host}B") if host else ()))


@pytest.fixture
def neighbour(model):
    """The charge for the driver's context follows what all programs hold, up to a cap. A second program keeps
    it at that cap, so that the smallest budget stays the same while other tests come and go."""
    with serve(model("qwen3"), *CUDA) if REAL else contextlib.nullcontext():
        yield


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize("name", LARGE or ["moe-large.gguf"])
def test_three_tiers(model, name, tmp_path, monkeypatch):
    monkeypatch.setenv("EMULATED_GPU_PEAK", str(tmp_path / "peaks"))
    asked = request(*((60, 10) if REAL else (2, 5)))
    gpu, host, shares = smallest(model(name), 70)
    resident(model(name), *asked)
    (tmp_path / "peaks").unlink(missing_ok=True)
    from_disk, from_host = (check(model(name), asked, *budgets(gpu, size)) for size in (host, None))
    weights = shares["dense_bytes"] + shares["expert_bytes"]
    assert from_disk["decode_link_bytes"] > 0
    assert from_host["prefill_bytes_read"] + from_host["decode_bytes_read"] < 2 * weights
    assert from_host["decode_bytes_read"] <= from_disk["decode_bytes_read"]
    assert REAL or max(map(int, (tmp_path / "peaks").read_text().split())) <= gpu


@pytest.mark.usefixtures("neighbour")
def test_the_gpu_pays_for_the_page_tables_of_pinned_memory(tmp_path):
    """An H200 takes 2 MiB for each GiB that is pinned."""
    model = hollow_checkpoint(CONFIGS["moe-large"] | {"num_experts": 2048}, tmp_path / "model")
    small, large = (plan(model, *CUDA, *BASELINE, "--budget", host) for host in ("1G", "3G"))
    assert large["smallest_budget"] - small["smallest_budget"] == 4 << 20


SPILLED = [("qwen3", 4), ("minimax_m3", 16)]
if REAL:
    SPILLED = [("qwen3", 16), ("qwen3", 8), ("qwen3", 4), ("qwen4_exp", 8)]
    SPILLED += [(name, 16) for name in GIANTS | MLX_GIANTS]


@pytest.mark.parametrize(("name", "bits"), SPILLED)
def test_a_kv_cache_on_disk(model, name, bits):
    asked = (*request(600 if REAL else 200), "--kv-bits", bits)
    line = failure("generate", model(name), *asked, *CUDA, *BASELINE, "--kv-budget", "1K")
    metrics = check(model(name), asked, *BASELINE, "--kv-budget", line.split()[-1])
    assert metrics["decode_bytes_read"] > resident(model(name), *asked).metrics["decode_bytes_read"]


@pytest.mark.parametrize("sampling", [("--temperature", 0), (*SAMPLED, "--top-p", 0.9)])
def test_top_k_on_the_gpu_samples_as_the_whole_row_does(model, sampling):
    asked = (*request(5, 12), *sampling)
    whole = resident(model("qwen3"), *asked)
    assert harness.output("generate", model("qwen3"), *asked, *CUDA, *BASELINE) == whole.text


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text", "qwen3_5_text"] if REAL else ["qwen3"])
def test_a_batch_and_the_prefix_cache(model, name, tmp_path):
    prompts, count = [prompt_of(150 if REAL else 70), prompt_of(5), prompt_of(20)], 30 if REAL else 3
    replies = []
    for restarted in (False, True):
        with serve(model(name), *CUDA, "--cache-dir", tmp_path / "cache", program=PROGRAM) as server:
            if restarted:
                answers, cached = together(server, prompts, count)
            else:
                answers, cached = zip(*(complete(server, prompt, count) for prompt in prompts), strict=True)
        assert (cached[0] > 0) == restarted
        replies.append(answers)
    assert replies[0] == replies[1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--gpu-budget", "1M"), r"GPU budget of 1M is too small .* the smallest that works is \d"),
        (
            ("--budget", "100M"),
            r"too small to feed a GPU; use --device cpu, .* the smallest that works is \d",
        ),
        (("--kernels", "reference"), "--kernels is for the CPU"),
    ],
)
def test_refusals(tiny, flags, words):
    assert re.search(words, failure("generate", tiny, *request(), *CUDA, *flags))


def test_the_ceilings_are_the_gpu_s(tiny):
    metrics = generate(tiny, *request(2, 2), *CUDA, *BASELINE, ceilings=True).metrics
    assert metrics["link_ceiling_bytes_s"] > 0
    assert metrics["decode_link_share"] is not None


def test_without_a_driver(tiny, monkeypatch):
    monkeypatch.setattr(harness, "SLUICE", SLUICE)
    line = failure("generate", tiny, *request(), *CUDA, env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.search("driver is not installed|built without CUDA|there is no GPU", line)


@emulated_only
@pytest.mark.parametrize(
    ("environment", "words"),
    [
        ({"EMULATED_GPU_TAKEN_MIB": "1000"}, "the emulated GPU is out of memory; close other programs"),
        ({"EMULATED_GPU_MIB": "10"}, "its memory is full"),
        ({"EMULATED_GPU_LAUNCHES": "20"}, "the emulated GPU has failed: unspecified launch failure"),
    ],
)
def test_a_gpu_in_trouble(emulator, tiny, environment, words):
    assert words in failure("generate", tiny, *request(5), *CUDA, env=environment)


@emulated_only
def test_decoding_replays_graphs(emulator, model, tmp_path):
    counts = {"EMULATED_GPU_REPLAYS": str(tmp_path / "counts")}
    asked = (*request(2, 16), *CUDA, *BASELINE)
    generate(model("qwen3_moe"), *asked, env=counts)
    launched, replayed = map(int, (tmp_path / "counts").read_text().split())
    assert replayed > launched / 2


@emulated_only
def test_a_budget_beyond_what_is_free_is_lowered(emulator, tiny):
    result = generate(tiny, *request(2, 1), *CUDA, "--gpu-budget", "8G")
    assert "has only 1G free" in result.stderr
    assert result.metrics["gpu_budget_bytes"] == 1 << 30


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Plans read only headers, so its 5 GB of weights are a hole in the file."""
    path, weights = tmp_path_factory.mktemp("large") / "large.gguf", standin.weights("qwen3-8b")
    tensors = [dataclasses.replace(tensor, chunks=tuple) for tensor in weights.tensors()]
    with path.open("wb") as out:
        gguf_file.write_gguf(out, standin.metadata("qwen3-8b", weights), tensors)
        out.truncate(out.tell() + sum(tensor.size for tensor in tensors))
    return path


@emulated_only
class TestAuto:
    @pytest.fixture(autouse=True)
    def gpu(self, program, emulator, monkeypatch):
        monkeypatch.setenv("EMULATED_GPU_MIB", "8192")

    def test_it_takes_the_gpu_where_that_is_faster(self, tiny, large, monkeypatch):
        assert plan(tiny)["device"] == "cpu"
        assert plan(large)["device"] == "cuda"
        assert plan(large, "--kernels", "reference")["device"] == "cpu"
        monkeypatch.setenv("EMULATED_GPU_MIB", "64")
        assert plan(large)["device"] == "cpu"

    @pytest.mark.parametrize(
        ("flags", "environment"),
        [
            (("--budget", "600M"), {}),
            (("--gpu-budget", "300M", "--threads", 64), {}),
            (("--gpu-budget", "300M", "--kv-budget", "64M"), {"EMULATED_GPU_LINK": "1000000000"}),
            ((), {"EMULATED_GPU_HELD_MIB": "7800"}),
        ],
    )
    def test_no_budget_and_no_neighbour_changes_its_choice(self, large, monkeypatch, flags, environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        assert plan(large, *flags)["device"] == "cuda"

    def test_a_budget_too_small_for_its_choice_is_refused_with_one_that_works(self, large, tmp_path):
        line = failure("plan", large, "--budget", "200M", env={"EMULATED_GPU_PEAK": str(tmp_path / "peak")})
        assert "too small to feed a GPU; use --device cpu" in line
        assert (tmp_path / "peak").read_text().split() == ["0"]
        assert plan(large, "--budget", line.split()[-1])["device"] == "cuda"
        assert plan(large, "--budget", "200M", "--device", "cpu")["device"] == "cpu"
        line = failure("plan", large, "--gpu-budget", "20M")
        assert "use --device cpu" in line
        assert plan(large, "--gpu-budget", line.split()[-1])["device"] == "cuda"

    def test_a_full_gpu_is_an_error_and_one_that_can_never_run_is_not(self, large, monkeypatch):
        line = failure("plan", large, env={"EMULATED_GPU_HELD_MIB": "8190"})
        assert "its memory is full; close programs that use it, or use --device cpu" in line
        monkeypatch.setenv("EMULATED_GPU_CODE", "0")
        assert plan(large)["device"] == "cpu"


@emulated_only
class TestAnIntegratedGpu:
    @pytest.fixture(autouse=True)
    def gpu(self, program, emulator, monkeypatch):
        monkeypatch.setenv("EMULATED_GPU_MIB", "16384")
        monkeypatch.setenv("EMULATED_GPU_INTEGRATED", "1")
        # Its driver counts the page cache as taken.
        monkeypatch.setenv("EMULATED_GPU_HELD_MIB", "15500")

    def test_it_and_the_host_share_one_budget(self, large):
        shares = plan(large, "--budget", "2G")
        assert (shares["device"], shares["budget"] + shares["host_budget"]) == ("cuda", 2 << 30)
        assert shares["budget"] > 1 << 30
        shares = plan(large, "--budget", "2G", "--gpu-budget", "512M")
        assert (shares["budget"], shares["host_budget"]) == (512 << 20, 1536 << 20)

    def test_the_smallest_budget_counts_both(self, tiny):
        asked = request(2, 2)
        line = failure("generate", tiny, *asked, *CUDA, *BASELINE, "--budget", "300M")
        assert "since the emulated GPU shares it; use --device cpu" in line
        smallest = int(line.split()[-1].removesuffix("M"))
        metrics = check(tiny, asked, *BASELINE, "--budget", f"{smallest}M")
        assert metrics["budget_bytes"] + metrics["gpu_budget_bytes"] == smallest << 20
        assert "shares it" in failure(
            "generate", tiny, *asked, *CUDA, *BASELINE, "--budget", f"{smallest - 1}M"
        )
