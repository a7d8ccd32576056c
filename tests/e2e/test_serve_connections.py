"""What a connection may take, and what its client is told when there is no room."""

import contextlib
import json
import sys
from pathlib import Path

import pytest
from serving import CHAT, COMPLETIONS, HEALTH, body_for, connect, eventually, head, serve, status_of

LIMIT = 58


def answer_on(connection):
    with contextlib.suppress(ConnectionError):
        connection.sendall(HEALTH)
    return status_of(connection)


def start_upload(connection, length):
    connection.sendall(head(length, "Expect: 100-continue\r\n"))
    assert status_of(connection) == 100


def test_idle_connections_make_way_and_busy_ones_do_not():
    with serve("--no-model", "--budget", "256M") as server, contextlib.ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(LIMIT)]
        newer = []
        for older in idle:
            newer.append(stack.enter_context(connect(server)))
            start_upload(newer[-1], 2)
            assert status_of(older) is None
        assert "away" not in server.log()

        for _ in range(3):
            assert answer_on(stack.enter_context(connect(server))) is None
        eventually(lambda: "turning connections away" in server.log())
        assert server.log().count(f"all {LIMIT} have a request under way") == 1
        newer[0].sendall(b"{}")
        assert status_of(newer[0]) == 503  # for it has no model


def test_a_body_that_can_never_fit_is_told_so_whoever_else_is_running(server):
    def chunked(size):
        return iter([bytes(size // 10)] * 10)

    with connect(server) as one, connect(server) as other:
        for upload in one, other:
            upload.sendall(head(2_200_000) + bytes(2_100_000))
        for size in 2_400_000, 6_000_000, 30_000_000:
            with connect(server) as connection:
                connection.sendall(head(size))
                assert status_of(connection) == 413
            for body in bytes(size), chunked(size):
                assert "11M of the budget" in server.refusal(CHAT, body, status=413)["message"]
    server.reply(CHAT, body_for(CHAT, "hi", 1))


def queued_bytes(server, connection):
    """What the server's end of the connection has yet to send, and to read."""
    ports = [f"{port:04X}" for port in (server.port, connection.getsockname()[1])]
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    [queues] = {row[4] for row in rows if [row[1][-4:], row[2][-4:]] == ports}
    return [int(count, 16) for count in queues.split(":")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_client_that_does_not_read_leaves_little_in_the_kernel(server):
    """Its stream is over a megabyte long, and it sends more behind its request."""
    order = {"prompt": "<|forever|>", "max_tokens": 1100, "logprobs": 20, "stream": True}
    body, before = json.dumps(order).encode(), server.metric("generated_tokens_total")
    with connect(server) as connection:
        connection.sendall(head(len(body)).replace(CHAT.encode(), COMPLETIONS.encode()) + body)
        connection.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                connection.send(HEALTH * 1000)
        eventually(lambda: server.metric("generated_tokens_total") > before)
        unsent, unread = eventually(lambda: all(queues := queued_bytes(server, connection)) and queues)
    assert unsent + unread <= 96 << 10
