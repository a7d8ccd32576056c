"""In a memory cgroup: a budget above its limit, and a neighbour that grows into what the budget counts on."""

import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from generation import ONE_THREAD, SAMPLED, generate, sanitized
from harness import SLUICE
from serving import COMPLETIONS, eventually, serve
from terminal import at_terminal
from tiny_tokenizer import prompt_of

LIMIT, TAKEN, STEP = 120 << 20, 72 << 20, 4 << 20
NEIGHBOUR = f"""
import sys
held = []
while sys.stdin.readline():
    held.append(b"x" * {STEP})
    print(flush=True)
"""


class Group:
    def __init__(self, folder, launchers):
        self.folder, self.launchers = folder, launchers

    def inside(self, program):
        """A program that joins the group, and then becomes the given one."""
        path = self.launchers / Path(program).name
        path.write_text(f'#!/bin/sh\necho $$ >"{self.folder}/cgroup.procs" && exec "{program}" "$@"\n')
        path.chmod(0o755)
        return path

    def held(self):
        lines = (self.folder / "memory.stat").read_text().splitlines()
        return int(dict(map(str.split, lines))["total_rss"])

    def crowd(self, meanwhile=lambda: None):
        """A neighbour takes most of the memory, each step once there is room for it. It leaves after
        `meanwhile`, whose result is returned."""
        command = [self.inside(sys.executable), "-S", "-c", NEIGHBOUR]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as neighbour:
            for _ in range(TAKEN // STEP):
                eventually(lambda: self.held() + 2 * STEP < LIMIT)
                neighbour.stdin.write(b"\n")
                assert neighbour.stdout.readline()
            return meanwhile()


@pytest.fixture
def group(tmp_path):
    if sys.platform != "linux" or sanitized():
        pytest.skip("needs cgroups, and memory that is the program's own")
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, kinds, path in lines if "memory" in kinds.split(",")), None)
    parent = Path(f"/sys/fs/cgroup/memory{own}")
    if not os.access(parent, os.W_OK):
        pytest.skip("needs the right to make a version 1 memory cgroup")
    folder = parent / f"sluice-test.{uuid.uuid4().hex}"
    folder.mkdir()
    (folder / "memory.limit_in_bytes").write_text(str(LIMIT))
    (folder / "memory.swappiness").write_text("0")
    yield Group(folder, tmp_path)
    folder.rmdir()


@pytest.fixture(scope="module")
def large(saved):
    """It fills any budget that the group allows."""
    model = saved("dense-large")
    assert (model / "model.safetensors").stat().st_size > LIMIT * 2 / 3
    return model


@pytest.mark.parametrize(("budget", "lowered"), [("2G", True), (f"{LIMIT}B", False)])
def test_a_budget_above_the_limit_is_lowered(group, large, budget, lowered):
    flags = ["--raw", "--prompt", prompt_of(8), "--max-tokens", "2", "--budget", budget]
    result = subprocess.run([group.inside(SLUICE), "generate", large, *flags], capture_output=True, text=True)
    assert result.returncode == 0
    assert ("more than the 120M that this process can have" in result.stderr) == lowered
    assert "short of memory" not in result.stderr


def test_an_idle_server_gives_way_and_takes_its_memory_back(group, large):
    body = {"prompt": prompt_of(8), "max_tokens": 2, "temperature": 0}
    with serve(large, program=group.inside(SLUICE)) as server:
        first = server.reply(COMPLETIONS, body)
        assert group.held() > LIMIT - TAKEN
        group.crowd()
        eventually(lambda: not any("short of memory" in line for line in server.health()["warnings"]))
        assert server.reply(COMPLETIONS, body)["choices"] == first["choices"]
        assert group.held() > LIMIT - TAKEN


def test_a_chat_gives_way_while_it_waits_for_the_user(group, large):
    with at_terminal("chat", large, *ONE_THREAD, "--max-tokens", 2, program=group.inside(SLUICE)) as terminal:
        terminal.until(">>> ")
        terminal.type("the gate\n")
        terminal.until(">>> ")
        assert group.held() > LIMIT - TAKEN
        group.crowd()
        terminal.type("/bye\n")
        assert terminal.process.wait(60) == 0


def test_a_reply_goes_on_with_the_same_text(group, large):
    flags = ["--raw", "--prompt", prompt_of(8), *SAMPLED, "--mode", "baseline"]
    command = [*map(str, (group.inside(SLUICE), "generate", large, *ONE_THREAD, *flags))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        with contextlib.closing(process.stdout):
            text = process.stdout.read(1)
            assert group.held() > LIMIT - TAKEN
            # A shortage that ends within one pass gets no notice, so the neighbour waits for it.
            assert b"short of memory" in group.crowd(process.stderr.readline)
            text += process.stdout.read1() + process.stdout.read(8)
        process.kill()
    assert generate(large, *flags, "--max-tokens", len(text)).text.encode()[: len(text)] == text
