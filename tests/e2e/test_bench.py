"""`sluice bench`, and the limits that `generate --metrics` reports."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest
from generation import SAMPLED, generate, sanitized, smallest_budget, started
from harness import failure, output, run
from tiny_tokenizer import prompt_of

CEILINGS = {
    "disk": "disk_ceiling_bytes_s",
    "memory": "memory_ceiling_bytes_s",
    "integer": "integer_ceiling_multiply_adds_s",
    "float": "float_ceiling_multiply_adds_s",
}
RAW = ("--raw", "--prompt", prompt_of(20), *SAMPLED, "--max-tokens", 9)


def bench(*arguments, **options):
    return json.loads(output("bench", "--quick", "--json", *arguments, **options))


@pytest.fixture
def prompt_file(tmp_path):
    path = tmp_path / "prompt.txt"
    path.write_text(prompt_of(20))
    return ("--raw", "--prompt-file", path)


def test_without_a_model_it_leaves_no_file(tmp_path):
    result = run(
        "bench", "--quick", "--json", "--threads", 1, "--io", "threads", env={"TMPDIR": str(tmp_path)}
    )
    if b"is in memory" in result.stderr:
        pytest.skip("the temporary folder is not on a disk")
    report = json.loads(result.stdout)
    assert (report["model"], report["runs"], report["threads"], report["io"]) == (None, [], 1, "threads")
    assert all(1e6 < report[key] < 1e14 for key in CEILINGS.values())
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(("folder", "cause"), [("/dev/shm", "in memory"), ("/absent", "No such file")])
def test_a_temporary_folder_that_is_not_on_a_disk_is_refused(folder, cause):
    assert re.search(f"{cause}.*TMPDIR", failure("bench", "--quick", env={"TMPDIR": folder}))


@pytest.mark.skipif(sanitized(), reason="sanitizers take memory of their own")
def test_the_smallest_budget_that_is_named_holds():
    budget = re.search(r"works is (\d+)M", failure("bench", "--budget", "1M"))[1]
    peak = 0
    with started("bench", "--quick", "--budget", f"{budget}M") as process:
        while found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = int(found[1])
            time.sleep(0.005)
        assert process.wait() == 0
    assert 0 < peak <= int(budget) << 10


def test_the_report_names_no_folder_and_escapes_the_model(saved, tmp_path):
    model = shutil.copytree(saved("qwen3_moe"), tmp_path / 'my|"model')
    text = output("bench", f"{model}/", "--quick")
    assert "### my??model\n" in text
    assert str(tmp_path) not in text
    rows = [line.split("|")[1:-1] for line in text.splitlines() if re.match(r"\| \w+ \| prefill", line)]
    assert [row[0].strip() for row in rows] == ["chat", "code", "maths"]
    assert all(len(row) == 9 and row[7].strip() in ("disk", "memory", "arithmetic") for row in rows)


def test_a_model_with_no_template_gets_raw_prompts(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "chat_template.jinja").unlink(missing_ok=True)
    settings = json.loads((model / "tokenizer_config.json").read_text())
    settings.pop("chat_template", None)
    (model / "tokenizer_config.json").write_text(json.dumps(settings))
    bare, raw = bench(model)["runs"], bench(tiny, "--raw")["runs"]
    assert [one["prompt_token_ids"] for one in bare] == [one["prompt_token_ids"] for one in raw]


def test_a_warm_up_loads_the_weights(tiny, prompt_file):
    [cold], [warm] = (bench(tiny, *prompt_file, *flags)["runs"] for flags in ([], ["--warm-up"]))
    assert warm["token_ids"] == cold["token_ids"]
    assert warm["prefill_bytes_read"] < cold["prefill_bytes_read"] / 2


def test_plain_decoding_is_not_compared_with_itself(tiny, prompt_file):
    [only] = bench(tiny, *prompt_file, "--drafter", tiny, "--mode", "baseline")["runs"]
    assert (only["identical"], only["speedup"]) == (None, None)


def test_a_reply_stops_on_time(tiny, prompt_file):
    [stopped] = bench(tiny, *prompt_file, "--max-seconds", "1e-7")["runs"]
    assert (stopped["finish_reason"], len(stopped["token_ids"])) == ("cancelled", 2)


def test_ctrl_c_prints_no_report():
    with started("bench") as process:
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30) == (b"", b"")
        assert process.returncode == -signal.SIGINT


def test_multiply_adds_and_bytes_follow_from_the_shapes(tiny):
    figures = generate(tiny, *RAW, "--mode", "baseline").metrics
    config = json.loads((tiny / "config.json").read_text())
    hidden_size, layers, heads = (
        config["hidden_size"],
        config["num_hidden_layers"],
        config["num_attention_heads"],
    )
    head_dim = config.get("head_dim") or hidden_size // heads
    layer = hidden_size * (
        2 * head_dim * (heads + config["num_key_value_heads"]) + 3 * config["intermediate_size"]
    )
    weights = layers * layer + hidden_size * config["vocab_size"]
    seen = sum(figures["prompt_tokens"] + step + 1 for step in range(8))
    assert figures["decode_integer_multiply_adds"] == 0
    attention = layers * seen * heads * head_dim * 2
    assert figures["decode_float_multiply_adds"] == 8 * weights + attention
    cache = layers * seen * config["num_key_value_heads"] * head_dim * 2 * 2
    assert figures["decode_memory_bytes"] == 8 * weights * 4 + cache


@pytest.mark.parametrize("stage", ["prefill", "decode"])
def test_the_binding_limit_follows_from_the_figures(tiny, stage):
    result = generate(tiny, *RAW, "--metrics", ceilings=True)
    figures = result.metrics
    seconds = figures["ttft_s"] if stage == "prefill" else 8 / figures["decode_tok_s"]
    shares = {
        "disk": figures[f"{stage}_bytes_read"] / figures[CEILINGS["disk"]] / seconds,
        "memory": figures[f"{stage}_memory_bytes"] / figures[CEILINGS["memory"]] / seconds,
        "arithmetic": figures[f"{stage}_float_multiply_adds"] / figures[CEILINGS["float"]] / seconds,
    }
    assert {limit: figures[f"{stage}_{limit}_share"] for limit in shares} == pytest.approx(shares, rel=1e-3)
    binding = max(shares, key=shares.get)
    assert figures[f"{stage}_limit"] == binding
    assert figures[f"{stage}_limit_share"] == figures[f"{stage}_{binding}_share"]
    assert re.search(rf"^{stage} .* \d+% of the {binding} limit$", result.stderr, re.M)


def test_the_ceilings_can_be_left_out(tiny):
    result = generate(tiny, *RAW, "--metrics")
    assert [result.metrics[key] for key in (*CEILINGS.values(), "decode_limit")] == [None] * 5
    assert "limit" not in result.stderr


def test_a_slow_disk_binds(tiny):
    figures = generate(tiny, *RAW, "--max-tokens", 1, "--read-limit", "4M", ceilings=True).metrics
    assert 1 << 20 < figures[CEILINGS["disk"]] <= (4 << 20) * 1.0001
    assert figures["prefill_limit"] == "disk"
    assert figures["prefill_limit_share"] > 0.5
    assert (figures["decode_limit"], figures["decode_limit_share"]) == (None, None)


def test_the_smallest_budget_still_reports_a_limit(tiny):
    result = generate(tiny, *RAW, *smallest_budget(tiny, 40), ceilings=True)
    assert (result.stderr, result.metrics["decode_limit_share"] > 0) == ("", True)
