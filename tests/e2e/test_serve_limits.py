"""Each limit that docs/reference/server.md states: a request within it is served, and one beyond refused."""

import contextlib
import json
import os
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from generation import sanitized
from mock_hub import REPO, files_in
from serving import (
    CHAT,
    CONVERSATIONAL,
    HEALTH,
    MESSAGES,
    RESPONSES,
    agent_body,
    body_for,
    connect,
    eventually,
    head,
    own_home,
    serve,
    status_of,
)

HI = body_for(CHAT, "hi", 3)


@pytest.fixture(scope="module")
def roomy(scripted_model):
    with serve(scripted_model, "--budget", "4G", "--context-window", 1000) as server:
        yield server


def test_bodies(server):
    assert "32M" in server.refusal(CHAT, bytes(33 << 20), status=413)["message"]
    chunks = iter([json.dumps(HI).encode()[:9], json.dumps(HI).encode()[9:]])
    assert server.reply(CHAT, chunks)["usage"]["completion_tokens"] == 3
    for announcement in head(65 << 20), head(33 << 20, "Expect: 100-continue\r\n"):
        with connect(server) as connection:
            connection.sendall(announcement)
            assert status_of(connection) == 413
    with pytest.raises(ConnectionError):
        server.ask(CHAT, iter([bytes(1 << 20)] * 100))


def test_headers(server):
    server.reply(CHAT, HI, {"Cookie": "x" * 16_000})
    with server.open("/health", headers={"Cookie": "x" * 33_000}) as response:
        assert response.status == 431
    with server.open("/health?" + "x" * 33_000) as response:
        assert response.status == 414


def test_depth(server):
    def nested(depth):
        return json.dumps(HI)[:-1] + ', "a": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    server.reply(CHAT, nested(128))
    assert "deep" in server.refusal(CHAT, nested(129))["message"]


def calling(*arguments, name="f"):
    calls = [{"id": "1", "function": {"name": name, "arguments": text}} for text in arguments]
    return {"messages": [*HI["messages"], {"role": "assistant", "tool_calls": calls}]}


def offering(count, kind="function"):
    return {"input": "hi", "tools": [{"type": kind, "name": f"t{n}"} for n in range(count)]}


@pytest.mark.parametrize(
    ("path", "make", "limit", "named"),
    [
        (CHAT, lambda count: HI | {"stop": ["x"] * count}, 64, "64 strings"),
        (CHAT, lambda count: HI | {"stop": "x" * count}, 1024, "1024 bytes"),
        (CHAT, lambda count: calling(*["{}"] * count), 1024, "1024 tool calls"),
        (RESPONSES, offering, 4096, "4096 tools"),
    ],
    ids=["stop strings", "a stop string", "calls", "tools"],
)
def test_counts(roomy, path, make, limit, named):
    status, reply = roomy.ask(path, make(limit))
    assert status == 200 or reply["error"]["code"] == "context_length_exceeded", reply
    assert named in roomy.refusal(path, make(limit + 1))["message"]


def peak_mib(process):
    return int(re.search(r"VmHWM:\s*(\d+)", (process / "status").read_text())[1]) / 1024


def cpu_seconds(pid):
    return time.clock_gettime(~pid << 3 | 2)  # the id that clock_getcpuclockid gives


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_long_conversations_take_memory_in_proportion(scripted_model, path):
    """They are read, rendered and tokenized, and then are too long to run. With -s, it shows the CPU time."""

    def memory_for(messages, tools, budget):
        with serve(scripted_model, "--budget", budget, "--context-window", 1000) as server:
            server.reply(CHAT, HI)
            process = Path(f"/proc/{server.process.pid}")
            (process / "clear_refs").write_text("5")  # forgets the peak
            before, start = peak_mib(process), cpu_seconds(server.process.pid)
            message = server.refusal(path, agent_body(path, messages, tools))["message"]
            assert "exceeds the context window" in message or "prompt is too long" in message
            mib, seconds = peak_mib(process) - before, cpu_seconds(server.process.pid) - start
        print(f"{path}, {messages} messages, {tools} tools: {seconds * 1000:.0f} ms, {mib:.1f} MiB")
        return mib

    if sys.platform != "linux" or sanitized():
        pytest.skip("needs /proc, and memory that is the program's own")
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30:
        pytest.skip("the budget would be lowered, and the request memory with it")
    assert memory_for(10_000, 2000, "20G") < 15 * memory_for(1000, 200, "2G") < 15 * 32


NAMESPACE = {"type": "namespace", "name": "n" * 100_000, "tools": offering(2000)["tools"]}
GREEDY = {
    "objects": (CHAT, {"a": [{}] * 100_000}),
    "text": (CHAT, body_for(CHAT, "x" * 1_000_000)),
    "objects in arguments": (CHAT, calling(json.dumps({"a": [{}] * 50_000}))),
    "a call's name": (CHAT, calling("{}", name="f" * 1_000_000)),
    "an opening": (MESSAGES, {"messages": [*HI["messages"], {"role": "assistant", "content": "x" * 10**6}]}),
    "tools": (RESPONSES, offering(4000, "custom")),
    "a namespace": (RESPONSES, {"input": "hi", "tools": [NAMESPACE]}),
}


def test_no_request_takes_more_than_the_request_memory(scripted_model):
    with serve(scripted_model, "--budget", "256M") as server:
        server.reply(CHAT, HI)
        before = server.metric("peak_rss_bytes")
        for name, (path, body) in GREEDY.items():
            assert "11M of the budget" in server.refusal(path, body, status=413)["message"], name
            assert sanitized() or server.metric("peak_rss_bytes") - before < 11 << 20, name
        server.reply(CHAT, HI)


def test_request_memory_that_others_hold_is_busy_until_they_leave(server):
    large = HI | {"padding": "x" * 1_000_000}

    def is_busy_beside_uploads():
        """An upload that the request overtakes is the one to be refused, and then holds nothing."""
        with connect(server) as one, connect(server) as other:
            for upload in one, other:
                upload.sendall(head(2_200_000) + bytes(2_000_000))
            return any(server.ask(CHAT, large)[0] == 429 for _ in range(10))

    eventually(is_busy_beside_uploads)
    eventually(lambda: server.ask(CHAT, large)[0] == 200)


@pytest.mark.parametrize(
    ("objects", "stream", "end"),
    [(4000, False, b"usage"), (4000, True, b"[DONE]"), (9000, False, b"11M of the budget")],
    ids=["a reply", "a stream", "a refusal"],
)
def test_a_request_that_is_answered_is_not_in_the_way_of_the_next(scripted_model, objects, stream, end):
    """The next lacks only its last byte, and needs most of the request memory to prove too large."""

    def padded(objects):
        body = json.dumps(HI | {"stream": stream, "padding": [{}] * objects}).encode()
        return head(len(body)) + body

    first, second = padded(objects), padded(9000)
    with serve(scripted_model, "--budget", "256M") as server:
        for _ in range(20):
            with connect(server) as one, connect(server) as other:
                other.sendall(second[:-1])
                one.sendall(first)
                answer = b""
                while end not in answer:
                    answer += (piece := one.recv(1 << 16))
                    assert piece and b"try again" not in answer, answer
                other.sendall(second[-1:])
                assert status_of(other) == 413


def test_a_request_that_trickles_is_cut_and_one_that_keeps_coming_is_not(scripted_model):
    def send_slowly(start, pieces):
        with connect(server) as connection, contextlib.suppress(ConnectionError):
            connection.sendall(start)
            for piece in pieces:
                time.sleep(0.2)
                connection.sendall(piece)
            return status_of(connection)

    body, padding = json.dumps(HI).encode(), [b" " * 100_000] * 20
    cases = [
        (b"GET /health?", [b"a"] * 150 + [HEALTH[11:]]),
        (HEALTH[:-2] + b"A: ", [b"a"] * 150 + [b"\r\n\r\n"]),
        (HEALTH + HEALTH[:-2] + b"A: ", [b"a"] * 150 + [b"\r\n\r\n"]),
        (head(150), [b" "] * 150),
        (head(len(body) + 2_000_000) + body, padding),
    ]
    with serve(scripted_model, "--idle-timeout", 2) as server, ThreadPoolExecutor(len(cases)) as pool:
        assert list(pool.map(lambda case: send_slowly(*case), cases)) == [None] * 4 + [200]


def test_a_download_takes_its_memory_from_the_weights(scripted_model, empty_hub, tmp_path):
    def other():
        return server.reply("/engine")["memory"]["other"]

    def send_headers_only(handler, name):
        if not re.fullmatch(r"bytes=\d+-\d+", handler.headers.get("Range", "")):
            may_go_on.wait(60)
        handler.send_content(name)

    may_go_on = threading.Event()
    empty_hub.files = files_in(scripted_model)
    empty_hub.faults = [send_headers_only] * 10
    home = own_home(tmp_path, empty_hub)
    with (
        serve(scripted_model, "--budget", "256M", env=home, admin=True) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        before = other()
        pull = pool.submit(server.reply, "/admin/pull", {"model": REPO})
        eventually(lambda: other() == before + (16 << 20))
        may_go_on.set()
        assert pull.result()["state"] == "ready"
        eventually(lambda: other() == before)


def test_admin_memory_leaves_room_for_requests(scripted_model, empty_hub, tmp_path):
    """A plan takes all the admin memory that it can, and here keeps it while it waits for the hub."""
    asked, may_go_on = threading.Event(), threading.Event()
    empty_hub.files = {"m.gguf": b"weights"}
    empty_hub.faults = [lambda handler, _: (asked.set(), may_go_on.wait(60), handler.answer(404))]
    home = own_home(tmp_path, empty_hub)
    with (
        serve(scripted_model, "--budget", "64M", env=home, admin=True) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        plan = pool.submit(server.refusal, "/admin/plan", {"model": REPO}, status=404)
        assert asked.wait(60)
        try:
            assert server.reply(CHAT, body_for(CHAT, "@forever", 500))["usage"]["completion_tokens"] == 500
        finally:
            may_go_on.set()
        plan.result()
