"""What `sluice plan` predicts, and plans for models that are still on the hub.

How near the speeds come is a matter for bench/predictions.py. These tests depend on no clock.
"""

import contextlib
import itertools
import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from generation import ONE_THREAD, SAMPLED, generate, plan, smallest_budget
from gguf_conversion import write_gguf
from harness import SLUICE, failure, output
from mock_hub import REPO
from test_gpu import large  # noqa: F401
from test_heads import pair  # noqa: F401
from tiny_configs import CONFIGS

BUDGET = ("--budget", "1G")
SLOW_DISK = ("--read-limit", "1M")


def predict(model, *flags):
    return json.loads(output("plan", model, "--json", *ONE_THREAD, *flags))


# Predictions


@pytest.mark.parametrize(
    "name",
    ["qwen3_moe", "gemma4", "gpt_oss", "qwen3_5", "nemotron_h-moe", "kimi_k2", "nanbeige", "mistral-window"],
)
def test_the_arithmetic_is_what_a_pass_does(saved, name):
    prompt = ("--raw", "--prompt", "the gate " * 40, "--mode", "baseline")
    run = generate(saved(name), *prompt, *SAMPLED, "--max-tokens", 2).metrics
    predicted = predict(saved(name), "--tokens", run["prompt_tokens"] + 1)
    done = run["decode_integer_multiply_adds"] + run["decode_float_multiply_adds"]
    # A pass also applies routers early.
    early = 2 * predicted["layers"] * predicted["experts"] * 128
    assert done - early <= predicted["decode_multiply_adds_per_token"] <= done
    assert predicted["decode_tok_s"] == pytest.approx(1 / predicted["decode_compute_s"], rel=1e-4)
    assert predicted["decode_bytes_read_per_token"] == 0 < predicted["prefill_tok_s"]


@pytest.mark.parametrize("name", ["dense-large", "looped-large"])
def test_the_reads_of_a_dense_model_are_what_a_pass_reads(saved, name):
    model = saved(name, "BF16")
    flags = smallest_budget(model, 32, "--mode", "baseline")
    run = generate(model, *flags, *SAMPLED, "--raw", "--prompt", "the gate", "--max-tokens", 24).metrics
    predicted = predict(model, *flags, "--tokens", 32)
    assert predicted["decode_bytes_read_per_token"] == pytest.approx(
        run["decode_bytes_read_per_token"], rel=0.1
    )
    assert predicted["expert_hit_rate"] is None


def test_a_slow_disk_sets_the_pace(saved):
    model, limit = saved("moe-large", "BF16"), 2**16
    bounds = plan(model)
    least, most = bounds["resident_budget"] - bounds["expert_bytes"], bounds["resident_budget"]
    budgets = [bounds["smallest_budget"], least, least + bounds["expert_bytes"] // 3, most]
    plans = [predict(model, "--budget", f"{budget}B", "--read-limit", f"{limit}B") for budget in budgets]
    for figures in plans[:-1]:
        assert figures["disk_bytes_s"] == limit
        assert 0.9 < figures["decode_tok_s"] * figures["decode_bytes_read_per_token"] / limit < 1.001
    for smaller, larger in itertools.pairwise(plans):
        assert smaller["decode_bytes_read_per_token"] > larger["decode_bytes_read_per_token"]
        assert smaller["expert_hit_rate"] < larger["expert_hit_rate"]
    assert (plans[-1]["decode_bytes_read_per_token"], plans[-1]["expert_hit_rate"]) == (0, 1)


def test_spilled_keys_and_values_are_reads(saved):
    model, config = saved("dense-large", "BF16"), CONFIGS["dense-large"]
    width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
    whole = 1024 * config["num_hidden_layers"] * 2 * width * 2
    figures = predict(model, "--tokens", 1024, "--kv-budget", "2M")
    assert figures["decode_bytes_read_per_token"] == whole - (2 << 20)


def test_the_table_has_the_speed_unless_quick(saved):
    model = saved("moe-large", "BF16")
    flags = smallest_budget(model, 512)
    table = output("plan", model, *ONE_THREAD, *flags)
    assert re.search(r"^  decoding +[\d.]+ to [\d.]+ tok/s .* ms of reads$", table, re.M)
    assert re.search(r"^  reads +[\d.]+ to [\d.]+ MiB .* GB/s$", table, re.M)
    assert re.search(r"^  expert hits +[\d.]+ to [\d.]+% ", table, re.M)
    assert re.search(r"holds a conversation of \d+ tokens.*; at its end, [\d.]+ to [\d.]+ tok/s", table)
    assert "tok/s" not in output("plan", model, *ONE_THREAD, *flags, "--quick")


def test_each_estimate_lies_in_its_range(saved):
    model = saved("moe-large", "BF16")
    bounds = plan(model)
    figures = predict(model, "--budget", f"{bounds['resident_budget'] - bounds['expert_bytes']}B")
    keys = [key.removesuffix("_range") for key in figures if key.endswith("_range")]
    assert len(keys) == 5
    for key in keys:
        low, high = figures[f"{key}_range"]
        assert 0 < low < figures[key] < high
    low, high = figures["decode_bytes_read_per_token_range"]
    assert high / low < 1.6


@pytest.mark.parametrize("name", ["dense-large", "moe-large"])
def test_the_longest_conversation_is_the_most_that_fits(saved, name):
    model = saved(name, "BF16")
    flags = (*smallest_budget(model, 600), *SLOW_DISK)
    short = predict(model, *flags, "--tokens", 16)
    longest = short["longest_tokens"]
    assert 600 <= longest < short["context_window"]
    assert "too small" in failure("plan", model, *ONE_THREAD, *flags, "--tokens", longest + 1)
    at_the_end = predict(model, *flags, "--tokens", longest)["decode_tok_s"]
    assert short["longest_decode_tok_s"] == pytest.approx(at_the_end, rel=0.05)
    assert short["longest_decode_tok_s"] <= short["decode_tok_s"]
    assert plan(model, *BUDGET)["longest_tokens"] == short["context_window"]


# Drafters


def test_a_drafter_gains_where_dense_weights_stream(saved):
    model, drafter = saved("dense-large", "BF16"), ("--drafter", saved("qwen3"))
    flags = ("--budget", f"{plan(model, *drafter)['smallest_budget'] + (16 << 20)}B", *SLOW_DISK)
    drafted, plain = predict(model, *flags, *drafter), predict(model, *flags)
    assert drafted["decode_tok_s"] == pytest.approx(plain["decode_tok_s"], rel=0.1)
    gain = drafted["drafter_gain"]
    assert (gain["typical"], gain["pays"], gain["bytes"]) == (False, True, drafted["drafter"])
    for rate, speedup, size in zip(gain["acceptance_rate"], gain["speedup"], gain["draft_size"], strict=True):
        assert 0 < size <= drafted["draft_size"]
        assert 1.5 < speedup < sum(rate**guesses for guesses in range(size + 1))
    assert "The drafter would decode" in output("plan", model, *ONE_THREAD, *flags, *drafter)
    assert (plain["drafter_gain"]["typical"], plain["drafter_gain"]["fits"]) == (True, False)


def test_a_drafter_larger_than_the_model_gains_nothing(tiny):
    gain = predict(tiny, *BUDGET)["drafter_gain"]
    assert (gain["fits"], gain["pays"], gain["speedup"], gain["draft_size"]) == (True, False, [1, 1], [0, 0])
    assert "would gain nothing" in output("plan", tiny, *BUDGET)


def test_a_head_s_gain_is_its_own(pair):  # noqa: F811
    gain = predict(*pair("dspark"))["drafter_gain"]
    assert not gain["typical"]
    assert 1 <= gain["speedup"][0] <= gain["speedup"][1]


# A busy machine


def on_one_core(pid=0):
    os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])


@contextlib.contextmanager
def busy_core():
    with subprocess.Popen(["sh", "-c", "while :; do :; done"], preexec_fn=on_one_core) as rival:
        try:
            yield
        finally:
            rival.kill()


def test_a_busy_machine_s_speed_is_not_shown(large):  # noqa: F811
    command = [SLUICE, "plan", large, "--budget", "1G", "--device", "cpu"]
    with busy_core():
        table, report = (
            subprocess.run(
                [*command, *flags], preexec_fn=on_one_core, capture_output=True, text=True, check=True
            )
            for flags in ([], ["--json"])
        )
    assert "too busy to measure" in table.stderr
    assert "Predicted for a typical CPU" in table.stdout
    figures = json.loads(report.stdout)
    assert (figures["measured"], figures["disk_bytes_s"], figures["drafter_gain"]["pays"]) == (
        False,
        2e9,
        True,
    )


# Models on the hub


def asked_bytes(hub):
    spans = [re.fullmatch(r"bytes=(\d+)-(\d+)", header) for header in hub.ranges()]
    return sum(int(span[2]) + 1 - int(span[1]) for span in spans)


def check_remote_plan(hub, local, weights):
    assert plan(REPO, *BUDGET) == plan(local, *BUDGET) | {"download_bytes": sum(map(len, weights))}
    assert not hub.cache.exists()


@pytest.fixture(scope="module")
def long_header(checkpoint, tmp_path_factory):
    """Two shards of GGUF, the first with a header that takes several requests."""
    path = tmp_path_factory.mktemp("long") / "m.gguf"
    padding = ["padding"] * 40_000
    shards = write_gguf(
        checkpoint("moe-large"), path, ["F16"], 2, edit=lambda w: w.add_array("tokenizer.ggml.other", padding)
    )
    return list(map(Path, shards))


@pytest.fixture
def hub(empty_hub, long_header):
    empty_hub.files = {path.name: path.read_bytes() for path in long_header}
    return empty_hub


def test_gguf_on_the_hub(hub, long_header):
    check_remote_plan(hub, long_header[0], hub.files.values())
    assert len(hub.ranges()) > 3
    assert asked_bytes(hub) < 2 << 20 < sum(map(len, hub.files.values())) / 10

    hub.requests.clear()
    assert predict(REPO, *smallest_budget(REPO, 512))["decode_tok_s"] > 0
    assert "to download" in output("plan", REPO, "--quick")
    assert not hub.ranges()

    # The starts of the files never pass for the model.
    assert "HF_HUB_OFFLINE" in failure("plan", REPO, env={"HF_HUB_OFFLINE": "1"})
    request = ("--raw", "--prompt", "the", "--max-tokens", 2)
    assert generate(REPO, *request).logits.tobytes() == generate(long_header[0], *request).logits.tobytes()
    hub.requests.clear()
    assert plan(REPO)["download_bytes"] == 0
    assert not hub.requests


@pytest.mark.parametrize("direct", [False, True])
def test_a_checkpoint_on_the_hub(empty_hub, checkpoint, tmp_path, direct):
    folder = checkpoint("moe-large").save(tmp_path / "model", "BF16", 3)
    empty_hub.files, empty_hub.direct = {path.name: path.read_bytes() for path in folder.iterdir()}, direct
    check_remote_plan(empty_hub, folder, [path.read_bytes() for path in folder.glob("*.safetensors")])
    weights = [r for r in empty_hub.requests if r.method == "GET" and r.path.endswith(".safetensors")]
    assert {request.range for request in weights} == {"bytes=0-131071"}


def test_headers_are_not_kept_in_a_folder_named_tilde(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
    monkeypatch.delenv("HOME")
    monkeypatch.delenv("HF_HOME")
    monkeypatch.chdir(tmp_path)
    assert "set HF_HOME" in failure("plan", REPO)
    assert not (tmp_path / "~").exists()


def test_a_head_beside_a_model_on_the_hub(empty_hub, pair):  # noqa: F811
    """This one has embeddings of its own, which a run compares with the model's."""
    model, *drafter = pair("dspark")
    empty_hub.files = {path.name: path.read_bytes() for path in model.iterdir()}
    assert plan(REPO, *drafter)["drafter_mode"] == "dspark"
    assert not empty_hub.cache.exists()


def test_a_server_that_ignores_ranges_or_hangs_up(hub, long_header):
    hub.faults = [
        lambda handler, name: handler.send_content(name, cut=1000),
        *[lambda handler, name: handler.send_content(name, start=0)] * 10,
    ]
    check_remote_plan(hub, long_header[0], hub.files.values())
    assert sum(path.stat().st_size for path in hub.cache.parent.rglob("*.gguf")) < 2 << 20


def test_a_start_that_makes_no_sense_is_not_kept(hub, long_header):
    hub.faults = [lambda handler, name: handler.send_content(name, b"<html>" + hub.files[name][6:])]
    assert "HTML" in failure("plan", REPO)
    check_remote_plan(hub, long_header[0], hub.files.values())


def test_an_update_is_planned_anew(hub, long_header):
    plan(REPO)
    name = long_header[1].name
    hub.files[name] = hub.files[name][:-1000]
    assert "1000 of its" in failure("plan", REPO)


def test_a_gated_model(hub, monkeypatch):
    hub.token = "secret"
    assert "gated" in failure("plan", REPO)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert plan(REPO)["experts"] == 16
    assert not any(request.authorization for request in hub.requests if request.on_storage)
