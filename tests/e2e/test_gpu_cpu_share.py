"""Beside a GPU, the logits have the same bits whatever share of the experts the CPU runs.

tests/unit/operations/experts.c compares the two devices on every weight type. These run whole models, whose
experts are too many for the smallest GPU budget.
"""

import functools

import pytest
import quantized_checkpoints
from checkpoints import random_checkpoint
from generation import plan
from gguf_conversion import QUANTIZED, write_gguf
from harness import failure
from test_gpu import (  # noqa: F401
    BASELINE,
    CUDA,
    REAL,
    check,
    emulated_only,
    emulator,
    model,
    neighbour,
    program,
    pytestmark,
    request,
    smallest,
)
from test_weight_types import MIXTURES
from tiny_configs import CONFIGS

# Each expert takes at least a disk block for each matrix.
MANY = 512
# More rows than take the GPU's table of experts, and then single ones.
ASKED = request(*((150, 24) if REAL else (36, 3)))


def widened(name, **changes):
    config = CONFIGS[name]
    if "text_config" in config:
        return random_checkpoint(config | {"text_config": config["text_config"] | changes})
    return random_checkpoint(config | changes)


def in_gguf(name, kinds, **changes):
    return lambda folder: write_gguf(widened(name, **changes), folder / "model.gguf", kinds)[0]


def in_safetensors(quantize, name, **changes):
    return lambda folder: quantized_checkpoints.save(quantize(widened(name, **changes))[0], folder / "model")


FP8 = functools.partial(quantized_checkpoints.in_fp8, block=(32, 32))
MODELS = {
    "k-quants": in_gguf("qwen3_moe-blocks", QUANTIZED, num_experts=96),
    "biases": in_safetensors(quantized_checkpoints.in_mxfp4, "gpt_oss", num_local_experts=MANY),
    "latent": in_gguf("nemotron_h-latent", QUANTIZED[:3], n_routed_experts=MANY),
}
if REAL:
    MODELS |= {kinds[0]: in_gguf("qwen3_moe-blocks", kinds, num_experts=192) for kinds in MIXTURES}
    MODELS |= {
        "fp8": in_safetensors(FP8, "qwen3_moe", num_experts=MANY),
        "own-norms": in_gguf("gemma4", QUANTIZED[:3], num_experts=MANY),
        "groups": in_gguf("deepseek_v3", QUANTIZED[:3], n_routed_experts=MANY),
    }


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """crowded(name): a model, and the flags that leave the GPU no room for most of its experts."""

    @functools.cache
    def make(name):
        path = MODELS[name](tmp_path_factory.mktemp(name))
        gpu, _, _ = smallest(path, 200)
        return path, ("--gpu-budget", f"{gpu + (2 << 20)}B", "--threads", 3)

    return make


def cpu_experts(metrics):
    return metrics["prefill_cpu_experts"], metrics["decode_cpu_experts"]


@pytest.mark.usefixtures("neighbour")
@pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in MODELS])
def test_from_none_to_all(crowded, name):
    path, flags = crowded(name)
    shares = (0, 40, 100, "auto") if REAL or name == "latent" else (100,)
    ran = {
        share: cpu_experts(check(path, ASKED, *BASELINE, *flags, "--cpu-share", share)) for share in shares
    }
    assert min(ran[100]) > 0
    if 0 in ran:
        assert ran[0] == (0, 0)
        assert 0 < sum(ran[40]) < sum(ran[100])


@pytest.mark.usefixtures("neighbour")
@pytest.mark.xdist_group("latent")
class TestOneModel:
    def test_experts_from_the_disk_join_either_side(self, crowded):
        path, flags = crowded("latent")
        host = int(failure("generate", path, *ASKED, *CUDA, *flags, "--budget", "1M").split()[-1][:-1])
        metrics = check(path, ASKED, *BASELINE, *flags, "--budget", f"{host + 8}M", "--cpu-share", 50)
        assert min(*cpu_experts(metrics), metrics["decode_link_bytes"], metrics["decode_bytes_read"]) > 0

    def test_drafts_take_the_same_path(self, crowded, model):  # noqa: F811
        path, _ = crowded("latent")
        drafts = ("--mode", "draft", "--drafter", model("qwen3"), "--tree", 5)
        gpu = plan(path, *CUDA, *drafts, "--tokens", 200)["smallest_budget"]
        metrics = check(path, ASKED, *drafts, "--gpu-budget", f"{gpu + (2 << 20)}B", "--cpu-share", 100)
        assert metrics["drafted_tokens"] > 0
        assert metrics["decode_cpu_experts"] > 0

    def test_a_slow_link_leaves_the_misses_to_the_cpu(self, crowded):
        path, flags = crowded("latent")
        metrics = check(path, ASKED, *BASELINE, *flags, "--link-limit", "20M")
        assert metrics["decode_cpu_experts"] > 0
        assert metrics["prefill_link_bytes"] <= metrics["ttft_s"] * (20 << 20) * 1.5

    @emulated_only
    def test_a_pass_runs_again_if_the_gpu_gives_up_waiting(self, emulator, crowded, monkeypatch):  # noqa: F811
        monkeypatch.setenv("EMULATED_GPU_FLAG_SECONDS", "0")
        path, flags = crowded("latent")
        assert min(cpu_experts(check(path, ASKED, *BASELINE, *flags, "--cpu-share", 100))) > 0

    @emulated_only
    @pytest.mark.parametrize("answers", [1, 70, 150, 400])
    def test_a_gpu_that_stops_answering_gives_an_error(self, emulator, crowded, answers):  # noqa: F811
        path, flags = crowded("latent")
        hangs = {"EMULATED_GPU_HANGS": str(answers)}
        line = failure("generate", path, *ASKED, *CUDA, *BASELINE, *flags, "--cpu-share", 50, env=hangs)
        assert "it has stopped answering" in line
