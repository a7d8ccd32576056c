"""Budget, threads, chunking, kernels and I/O change only speed. Logits are compared as bytes."""

import ctypes
import functools
import os
import re
from pathlib import Path

import pytest
from generation import SAMPLED, generate, in_mid_run, plan, sanitized, smallest_budget
from gguf_conversion import QUANTIZED, write_gguf
from serving import COMPLETIONS, serve
from tiny_configs import LARGE_VARIANTS, ONE_OF_EACH
from tiny_tokenizer import prompt_of

LARGE = [*LARGE_VARIANTS, "moe-large.gguf"]
NEW_TOKENS = 10
CPU_FEATURES = {"reference": [], "avx2": ["avx2", "fma", "f16c"], "avx512": ["avx512bw", "avx512_vnni"]}


class Subject:
    """A model, a prompt whose answer crosses into a new KV page, and the bits of a resident run."""

    def __init__(self, path, prompt_tokens):
        self.path, self.prompt_tokens = path, prompt_tokens
        self.resident = self.run("--budget", "2G", "--threads", 1)

    def run(self, *flags):
        prompt = ("--raw", "--prompt", prompt_of(self.prompt_tokens), "--max-tokens", NEW_TOKENS)
        return generate(self.path, *prompt, *SAMPLED, "--mode", "baseline", *flags)

    def smallest(self, *flags):
        return smallest_budget(self.path, self.prompt_tokens + NEW_TOKENS, *flags)

    def check(self, *flags):
        result = self.run(*flags)
        assert len(result.tokens) == NEW_TOKENS
        assert result.logits.tobytes() == self.resident.logits.tobytes()
        assert (result.tokens, result.text) == (self.resident.tokens, self.resident.text)
        assert sanitized() or result.metrics["peak_rss_bytes"] <= result.metrics["budget_bytes"]
        return result.metrics


@pytest.fixture(scope="module")
def subject(checkpoint, saved, tmp_path_factory):
    @functools.cache
    def make(name, short=False):
        if name.endswith(".gguf"):
            source = checkpoint(name.removesuffix(".gguf"))
            kinds = QUANTIZED if re.search("blocks|large", name) else QUANTIZED[:3]
            path = write_gguf(source, tmp_path_factory.mktemp("gguf") / name, kinds, shards=2)[0]
        else:
            path = saved(name, "F16" if name == "qwen2" else "BF16")
        return Subject(path, 60 if short or name in LARGE else 188)

    return make


def has_io_uring():
    io_uring_setup = 425
    ring = ctypes.CDLL(None).syscall(io_uring_setup, 1, ctypes.create_string_buffer(120))
    if ring >= 0:
        os.close(ring)
    return ring >= 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_threads(subject, name):
    assert subject(name).check("--threads", 3)["threads"] == 3


@pytest.mark.parametrize("chunk", [1, 7, 100])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_prefill_chunk(subject, name, chunk):
    subject(name).check("--prefill-chunk", chunk)


@pytest.mark.parametrize("kernels", CPU_FEATURES)
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_kernels(subject, name, kernels):
    if not set(CPU_FEATURES[kernels]) <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this CPU does not run {kernels}")
    assert subject(name, short=True).check("--kernels", kernels)["kernels"] == kernels


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_smallest_budget(subject, name):
    subject(name).check(*subject(name).smallest())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_tree_of_drafts(subject, near_copy, name):
    drafter = near_copy(name.removesuffix(".gguf"))
    metrics = subject(name).check("--mode", "draft", "--drafter", drafter, "--tree", 12)
    assert metrics["tokens_per_pass"] > 1


def served_once(model, cache, *flags):
    """A new server's reply, and how many of the prompt's tokens it found on disk."""
    with serve(model, "--cache-dir", cache, *flags) as server:
        request = {"prompt": prompt_of(100), "max_tokens": 8, "temperature": 0, "logprobs": 2}
        reply = server.reply(COMPLETIONS, request)
    return reply["choices"], reply["x_sluice"]["cached_tokens"]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_prefix_cache_after_a_restart(subject, tmp_path, name):
    (first, none), (second, cached) = (served_once(subject(name).path, tmp_path / "cache") for _ in range(2))
    assert first == second
    assert none == 0 < cached


def test_keys_of_the_long_rope_are_not_reused_for_the_short(saved, tmp_path):
    windows = [("--context-window", tokens) for tokens in (256, 128, 512)]
    found = [served_once(saved("phi3"), tmp_path / "cache", *window)[1] > 0 for window in windows]
    assert found == [False, False, True]


@pytest.mark.parametrize("io", ["uring", "threads", "uring-buffered", "threads-buffered"])
@pytest.mark.parametrize("name", LARGE)
def test_streaming(subject, name, io):
    if io.startswith("uring") and not has_io_uring():
        pytest.skip("io_uring is not allowed here")
    model = subject(name)
    metrics = model.check(*model.smallest("--io", io, "--threads", 3))
    assert metrics["io"] == io
    # More than all the weights, so some were evicted and read again.
    weights = plan(model.path)
    assert metrics["decode_bytes_read"] > weights["dense_bytes"] + weights["expert_bytes"]


@pytest.mark.parametrize("name", LARGE)
def test_more_budget_reads_less(subject, name):
    model = subject(name)
    bounds = plan(model.path, "--tokens", model.prompt_tokens + NEW_TOKENS)
    low, high = bounds["smallest_budget"], bounds["resident_budget"]
    runs = [model.check("--budget", f"{budget}B") for budget in (low, (low + high) // 2, high)]
    reads = [run["prefill_bytes_read"] + run["decode_bytes_read"] for run in runs]
    assert reads[0] > reads[1] > reads[2]
    # Reads round outward to the disk's alignment, hence the allowance.
    assert reads[2] < 1.1 * (bounds["dense_bytes"] + bounds["expert_bytes"] + bounds["embedding_bytes"])


@pytest.mark.parametrize("name", ["dense-large", "moe-large"])
def test_the_kernel_agrees_that_the_budget_holds(saved, name):
    if sanitized():
        pytest.skip("sanitizers take memory of their own")
    model = saved(name, "BF16")
    flags = smallest_budget(model, 910)
    with in_mid_run(model, *flags) as process:
        for _ in range(4):
            assert process.stdout.read(4096)
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    assert int(peak[1]) * 1024 <= int(flags[-1].removesuffix("B"))


def test_a_seed_decides_the_text(subject):
    model = subject("qwen2")
    assert model.run().tokens == model.resident.tokens
    assert model.run("--seed", 8).tokens != model.resident.tokens
