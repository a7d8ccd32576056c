"""Naming a well-known model finds its head, against a mock hub."""

import json
import math
import re
import shutil

import pytest
import tiny_heads
from generation import generate, plan, smallest_budget
from harness import ROOT, failure, run
from mock_hub import files_in
from serving import COMPLETIONS, serve
from tiny_configs import CONFIGS

TARGET = "qwen3_5_text"  # has every layer that the head reads
DSPARK = "deepseek-ai/dspark_qwen3_8b_block7"
REQUEST = ("--raw", "--prompt", "the gate", "--max-tokens", 12, "--temperature", 0)
PINNED = ("--max-draft", 3, "--no-lookup-drafts")


def publish(hub, folder, config):
    tiny_heads.deepspec(config).save(folder)
    hub.repo, hub.files = DSPARK, {path.name: path.read_bytes() for path in folder.iterdir()}
    return hub


@pytest.fixture
def hub(empty_hub, tmp_path):
    return publish(empty_hub, tmp_path / "head", CONFIGS[TARGET])


@pytest.fixture
def model(saved, tmp_path):
    return shutil.copytree(saved(TARGET), tmp_path / "Qwen3-8B")


def test_auto_mentions_the_download_and_contacts_no_one(hub, model):
    assert re.search(rf"{DSPARK} .* --mode dspark downloads it", generate(model, *REQUEST).stderr)
    plan(model)
    with serve(model) as server:
        server.reply(COMPLETIONS, {"prompt": "the gate", "max_tokens": 2})
    assert not hub.requests


def test_a_model_in_the_cache_runs_without_contacting_the_hub(empty_hub, model):
    empty_hub.repo, empty_hub.files = "Qwen/Qwen3-8B", files_in(model)
    assert DSPARK in generate(empty_hub.repo, *REQUEST).stderr
    assert all(DSPARK not in request.path for request in empty_hub.requests)
    empty_hub.requests.clear()
    generate(empty_hub.repo, *REQUEST)
    assert not empty_hub.requests


def test_a_named_mode_downloads_and_then_auto_drafts(hub, model):
    plain = generate(model, *REQUEST, "--mode", "baseline")
    assert not hub.requests
    assert generate(model, *REQUEST, "--mode", "dspark", *PINNED).metrics["drafted_tokens"] > 0
    hub.requests.clear()
    later = generate(model, *REQUEST, *PINNED)
    assert later.metrics["drafted_tokens"] > 0
    assert later.logits.tobytes() == plain.logits.tobytes()
    with serve(model, *PINNED) as server:
        reply = server.reply(
            COMPLETIONS, {"prompt": "the gate", "max_tokens": 40, "temperature": 2, "seed": 3}
        )
        assert reply["x_sluice"]["tokens_per_pass"] > 1
    assert not hub.requests


def test_a_head_that_the_official_client_fetched(hub, model):
    assert run("pull", DSPARK).returncode == 0
    shutil.rmtree(next(hub.cache.glob("models--*")) / ".sluice")
    assert plan(model)["drafter_mode"] == "dspark"


def test_a_budget_too_small_for_the_head_does_without(hub, model):
    run("pull", DSPARK)
    flags = smallest_budget(model, 20)
    assert int(flags[-1][:-1]) < plan(model, "--mode", "dspark", "--tokens", 20)["smallest_budget"]
    assert len(generate(model, *REQUEST, *flags).tokens) == 12


def test_a_head_that_does_not_suit_is_no_failure_unless_asked_for(empty_hub, model, tmp_path):
    publish(empty_hub, tmp_path / "head", CONFIGS[TARGET] | {"hidden_size": 192})
    run("pull", DSPARK)
    assert "not drafting with" in generate(model, *REQUEST).stderr
    assert "192" in failure("plan", model, "--mode", "dspark")


def test_a_head_whose_weights_are_nonsense_changes_no_bit(empty_hub, model, tmp_path):
    head = tiny_heads.deepspec(CONFIGS[TARGET])
    head.tensors["fc.weight"] *= math.nan
    head.save(tmp_path / "head")
    empty_hub.repo, empty_hub.files = DSPARK, files_in(tmp_path / "head")
    run("pull", DSPARK)
    assert plan(model)["drafter_mode"] == "dspark"
    plain = generate(model, *REQUEST, "--mode", "baseline")
    assert generate(model, *REQUEST, *PINNED).logits.tobytes() == plain.logits.tobytes()


def test_a_mode_with_no_published_head(hub, model):
    assert "--drafter" in failure("plan", model, "--mode", "eagle")


def suggestion(saved, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(saved("qwen3"))
    result = run("plan", path, "--json", env={"HF_HUB_OFFLINE": "1"})
    assert json.loads(result.stdout)
    return next(iter(re.findall(r"(\S+) can draft", result.stderr.decode())), None)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("Qwen3-8B-Q4_K_M.gguf", DSPARK),
        ("Qwen_Qwen3-8B-IQ2_XXS.gguf", DSPARK),
        ("qwen3-8b.UD-Q4_K_XL-00001-of-00002.gguf", DSPARK),
        ("models--mlx-community--Qwen3-8B-4bit-DWQ/snapshots/0123", DSPARK),
        ("Qwen3-8B-FP8", DSPARK),
        ("Qwen3.8-27B-Q8_0.gguf", "incoai/Qwen3.8-27B-DFlash2"),
        ("google_gemma-4-12b-it-BF16.gguf", "deepseek-ai/dspark_gemma4_12b_block7"),
        ("Qwen3-8B-Base", None),
        ("Qwen3-4B-Instruct-2507-Q4_K_M.gguf", None),
        ("DeepSeek-R1-0528-Qwen3-8B", None),
        ("Qwen3-8B/my-tuning", None),
        ("gemma-4-12B", None),
    ],
)
def test_names(empty_hub, saved, tmp_path, name, head):
    assert suggestion(saved, tmp_path / name) == head


def test_every_target_finds_its_first_head(empty_hub, saved, tmp_path):
    rows = re.findall(r'^HEAD\("(.+)", ".+", "(.+)"\)', (ROOT / "src/hub/heads.def").read_text(), re.M)
    assert len(rows) >= 20
    for target, head in dict(reversed(rows)).items():
        assert suggestion(saved, tmp_path / target) == head
