"""A model that cannot run is refused before its weights download."""

import json
import signal
import threading

import pytest
import tiny_heads
from generation import generate, started
from gguf_conversion import write_gguf
from harness import failure, output, run
from mock_hub import OFFLINE, REPO, files_in
from tiny_configs import CONFIGS

# This model's weights are many times larger than the part that is fetched for the header.
LARGE = "dense-large"
UP = "model.layers.1.mlp.up_proj.weight"
REQUEST = ("--raw", "--prompt", "the", "--max-tokens", 2)


@pytest.fixture(scope="module")
def valid_files(saved):
    return files_in(saved(LARGE, "BF16"))


@pytest.fixture
def hub(empty_hub, valid_files):
    empty_hub.files = dict(valid_files)
    return empty_hub


@pytest.fixture
def unknown(hub):
    config = json.loads(hub.files["config.json"]) | {"model_type": "gpt2"}
    hub.files["config.json"] = json.dumps(config).encode()
    return hub


def assert_no_weights(hub):
    """Only the start of each weight file was requested, and nothing entered the cache."""
    assert hub.ranges() and all(span and int(span.split("-")[1]) < 1 << 18 for span in hub.ranges())
    assert not hub.cache.exists()


def assert_refusal(message, cause):
    assert cause in message and REPO in message and "snapshots" not in message, message


@pytest.mark.parametrize("command", ["pull", "plan", "generate", "chat", "batch", "pack", "drafter"])
def test_every_command_refuses_before_downloading(unknown, tiny, tmp_path, command):
    (tmp_path / "a.txt").write_text("the gate")
    arguments = {
        "generate": ("generate", REPO, *REQUEST),
        "batch": ("batch", REPO, tmp_path / "a.txt", "--out", tmp_path / "out"),
        "pack": ("pack", REPO, tmp_path / "a.gguf"),
        "drafter": ("generate", tiny, "--drafter", REPO, *REQUEST),
    }.get(command, (command, REPO))
    assert_refusal(failure(*arguments), "gpt2")
    assert_no_weights(unknown)


@pytest.mark.parametrize("fault", ["tensor", "tokenizer", "type", "pre-tokenizer"])
def test_every_cause_of_refusal_is_found_in_the_headers(empty_hub, checkpoint, tmp_path, fault):
    source, folder = checkpoint(LARGE), tmp_path / "model"
    if fault == "tensor":
        cause = UP
        source.edited(tensors={UP: None}).save(folder, "BF16")
    elif fault == "tokenizer":
        cause = "tokenizer.json"
        source.edited(files={cause: None}).save(folder, "BF16")
    else:
        folder.mkdir()
        cause, options = (
            ("TQ2_0", {"kinds": ["TQ2_0"]}) if fault == "type" else ("weir", {"pre_tokenizer": "weir"})
        )
        write_gguf(source, folder / "m.gguf", **options)
    empty_hub.files = files_in(folder)
    assert_refusal(failure("pull", REPO), cause)
    assert_no_weights(empty_hub)


def test_force_downloads_an_unsupported_model(unknown):
    output("pull", "--force", REPO)
    assert files_in(unknown.folder / "snapshots" / unknown.commit) == unknown.files
    assert_refusal(failure("plan", REPO), "gpt2")


def test_tokenize_and_template_need_no_weights(unknown, tiny):
    for command, text in ("tokenize", "the gate"), ("template", '{"messages": []}'):
        assert output(command, REPO, stdin=text) == output(command, tiny, stdin=text)
    assert_no_weights(unknown)


def test_an_update_that_cannot_run_leaves_the_old_copy_in_use(hub):
    old = output("pull", REPO)
    hub.requests.clear()
    assert output("pull", REPO) == old
    assert not hub.ranges()
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert_refusal(failure("pull", REPO), "gpt2")
    assert output("pull", REPO, env=OFFLINE) == old


def test_a_head_is_pulled_but_not_run_alone(empty_hub, tmp_path):
    tiny_heads.deepspec(CONFIGS["qwen3_5_text"]).save(tmp_path / "head")
    empty_hub.files = files_in(tmp_path / "head")
    assert_refusal(failure("generate", REPO, *REQUEST), "is a drafter")
    assert not empty_hub.cache.exists()
    output("pull", REPO)
    assert files_in(empty_hub.folder / "snapshots" / empty_hub.commit) == empty_hub.files


def test_a_header_that_was_corrupted_in_transit_is_fetched_again(hub):
    hub.faults = [lambda h, name: h.send_content(name, hub.files[name].replace(b"up_proj", b"up_prod"))]
    assert "up_pro" in failure("pull", REPO)
    assert len(generate(REPO, *REQUEST).tokens) == 2


def test_download_is_unchecked_if_the_headers_cannot_be_stored(hub, tmp_path):
    (tmp_path / "file").touch()
    result = run("pull", REPO, env={"HF_ASSETS_CACHE": str(tmp_path / "file")})
    assert (result.returncode, b"without checking" in result.stderr) == (0, True)


@pytest.mark.parametrize("command", [("pull", REPO), ("generate", REPO, *REQUEST)])
def test_ctrl_c_says_that_the_download_resumes(hub, command):
    stalled = threading.Event()

    def stall(handler, name):
        handler.send_content(name, cut=1000)
        stalled.set()
        hub.closing.wait()

    hub.faults = [lambda handler, name: handler.send_content(name), stall]
    with started(*command) as process:
        assert stalled.wait(60)
        process.send_signal(signal.SIGINT)
        assert b"run the same command to resume" in process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
