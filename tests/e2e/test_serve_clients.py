"""`sluice claude` and `sluice codex`, with the real clients where they are installed."""

import json
import re
import shutil
import subprocess
import tomllib

import agents
import pytest
from harness import SLUICE, failure, output
from serving import serve
from test_tokenizer_real import qwen  # noqa: F401, a fixture


@pytest.fixture(scope="module")
def guarded(scripted_model):
    with serve(scripted_model, "--api-key", "it's", "--model-name", 'a "b"', "--budget", "2G") as server:
        yield server


def flags_of(server):
    return "--port", str(server.port), "--api-key", "it's"


def test_printed_settings_are_what_the_clients_read(guarded):
    settings = json.loads(output("claude", *flags_of(guarded), "--print-settings"))["env"]
    assert (settings["ANTHROPIC_BASE_URL"], settings["ANTHROPIC_MODEL"]) == (guarded.url, 'a "b"')
    script = output("claude", *flags_of(guarded), "--print-env") + "env -0"
    assert {f"{name}={value}" for name, value in settings.items()} <= set(
        subprocess.check_output(["sh", "-c", script], text=True).split("\0")
    )

    config = tomllib.loads(
        output("codex", "--url", guarded.url + "/", "--print-settings", env={"SLUICE_API_KEY": "it's"})
    )
    assert (config["model"], config["model_context_window"]) == ('a "b"', 200_000)
    assert config["model_providers"][config["model_provider"]]["base_url"] == guarded.url + "/v1"


def test_the_client_gets_its_arguments(guarded, tmp_path):
    (tmp_path / "claude").write_text('#!/bin/sh\necho "$ANTHROPIC_AUTH_TOKEN|$ANTHROPIC_API_KEY|$#|$*"')
    (tmp_path / "claude").chmod(0o755)
    env = {"PATH": str(tmp_path), "ANTHROPIC_API_KEY": "the user's own"}
    assert output("claude", *flags_of(guarded), "--", "--help", "a b", env=env) == "it's||2|--help a b\n"
    assert "install it" in failure("codex", *flags_of(guarded), env=env)


def test_a_server_that_will_not_do(guarded):
    assert "--api-key" in failure("claude", "--port", guarded.port)
    with serve("--no-model") as empty:
        assert "no model" in failure("codex", "--port", empty.port)
    assert "sluice serve" in failure("codex", "--port", empty.port)


def test_a_window_that_cannot_work_is_refused(scripted_model):
    with serve(scripted_model, "--context-window", 16_000) as small:
        for client, least in ("claude", 32768), ("codex", 16384):
            said = failure(client, "--port", small.port, "--print-env")
            assert f"room for 16000 tokens, and this agent needs {least}" in said
            assert "--context-window" in said


@pytest.mark.parametrize(
    ("client", "arguments"),
    [
        ("codex", ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", "--json", "@exec"]),
        (
            "claude",
            ["--print", "@bash", "--allowedTools", "Bash", "--output-format", "stream-json", "--verbose"],
        ),
    ],
)
def test_a_real_client_runs_a_tool_and_ends_its_turn(guarded, tmp_path, client, arguments):
    if not shutil.which(client):
        pytest.skip(f"{client} is not installed")
    env = agents.private_home(tmp_path)
    command = [SLUICE, client, *flags_of(guarded), "--", *arguments]
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=env,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, (done.stdout, done.stderr, guarded.log())
    assert "sluice-42" in done.stdout
    assert "The tool has answered." in done.stdout


@pytest.fixture(scope="module")
def realistic(qwen, tmp_path_factory):  # noqa: F811
    return agents.write_model(tmp_path_factory.mktemp("agents") / "parrot", qwen)


@pytest.mark.parametrize("client", ["claude", "codex"])
def test_ten_turns_in_a_small_window_are_compacted_only_as_it_fills(client, request, tmp_path):
    """Each turn adds about 3,400 tokens, so the window fills once."""
    if not shutil.which(client):
        pytest.skip(f"{client} is not installed")
    (tmp_path / "notes.txt").write_text(
        "".join(f"The gate of lock {n} is open.\n" for n in range(1000, 1280))
    )
    session = {"claude": agents.claude_session, "codex": agents.codex_session}[client]
    with serve(request.getfixturevalue("realistic"), "--context-window", 40_960, "--budget", "1G") as server:
        answers, compactions = session(server, tmp_path, 10)
        longest = max(map(int, re.findall(r"(\d+) prompt tokens", server.log())))
    assert answers == [agents.SCRIPTS["done"]] * 10
    assert 1 <= compactions <= 2
    assert 27_000 < longest < 40_960 - 4096  # which leaves room for a summary
