"""Requests that take a while: heartbeats, leaving, the queue, failures and the end of the server."""

import contextlib
import shutil
import signal
import socket

import pytest
from generation import plan
from serving import (
    CHAT,
    COMPLETIONS,
    CONVERSATIONAL,
    MESSAGES,
    RESPONSES,
    body_for,
    events_of,
    eventually,
    serve,
)
from tiny_tokenizer import prompt_of

ENDLESS = {"temperature": 1.5, "top_k": 40, "seed": 7, "max_tokens": 900}


@pytest.fixture(scope="module")
def large(saved):
    return saved("dense-large", "BF16")


def streamed(model, rate="400M"):
    """Flags with which every pass reads most of the model, in a tenth of a second at the usual rate."""
    budget = plan(model, "--tokens", 1024)["smallest_budget"] + (30 << 20)
    return model, "--budget", f"{budget}B", "--read-limit", rate, "--mode", "baseline", "--prefill-chunk", 64


@pytest.fixture(scope="module")
def slow(large):
    with serve(*streamed(large), "--max-batch", 1, "--max-queue", 1, "--heartbeat", 0.05) as server:
        yield server


def wait_for(server, **counts):
    eventually(lambda: counts.items() <= server.health().items())


@contextlib.contextmanager
def occupied(server):
    with server.open(COMPLETIONS, {"prompt": " the", "stream": True} | ENDLESS) as response:
        wait_for(server, running=1)
        yield events_of(response)
    wait_for(server, running=0, waiting=0)


@pytest.mark.parametrize(
    ("path", "opening", "beat"),
    [
        (CHAT, None, None),
        (RESPONSES, "response.created", "response.in_progress"),
        (MESSAGES, "message_start", "ping"),
    ],
)
def test_a_request_in_the_queue_gets_its_opening_and_real_heartbeats(slow, path, opening, beat):
    with occupied(slow), slow.open(path, body_for(path, "hi", stream=True, tools=[])) as response:
        events = events_of(response)
        assert [next(events).get("type") for _ in range(5)] == [opening, *[beat] * 4]
        assert slow.health()["waiting"] == 1


def test_text_that_is_held_back_has_heartbeats(scripted_model):
    with serve(scripted_model, "--heartbeat", 0.01, "--read-limit", "4M") as server:
        body = body_for(CHAT, "@forever", stream=True, stop=" again and" * 100 + "!", tools=[])
        with server.open(CHAT, body) as response:
            events = events_of(response)
            assert [next(events)["choices"][0]["delta"] for _ in range(3)][1:] == [{}, {}]


def test_a_full_queue_says_so_and_counting_goes_on(slow):
    with occupied(slow), contextlib.closing(slow.send(CHAT, body_for(CHAT, "hi", tools=[]))):
        wait_for(slow, waiting=1)
        assert slow.refusal(CHAT, body_for(CHAT, "hi", tools=[]), status=429)["code"] == "rate_limit_exceeded"
        assert (
            slow.refusal(MESSAGES, body_for(MESSAGES, "hi", tools=[]), status=529)["type"]
            == "overloaded_error"
        )
        assert slow.reply(MESSAGES + "/count_tokens", body_for(MESSAGES, "hi", tools=[]))["input_tokens"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_queue_or_its_reply_is_cancelled(slow, stream):
    before = slow.metric("generated_tokens_total")
    with contextlib.closing(slow.send(COMPLETIONS, {"prompt": " the", "stream": stream} | ENDLESS)):
        wait_for(slow, running=1)
        with contextlib.closing(slow.send(COMPLETIONS, {"prompt": " gate", "stream": stream} | ENDLESS)):
            wait_for(slow, waiting=1)
        wait_for(slow, running=1, waiting=0)
    wait_for(slow, running=0)
    assert slow.metric("generated_tokens_total") - before < 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_that_was_left_half_read_is_kept_for_the_retry(slow, stream):
    body, before = {"prompt": prompt_of(1000 + stream), "max_tokens": 1}, slow.metric("passes_total")
    with contextlib.closing(slow.send(COMPLETIONS, body | {"stream": stream})):
        eventually(lambda: slow.metric("passes_total") >= before + 2)
    wait_for(slow, running=0, waiting=0)
    assert 120 <= slow.reply(COMPLETIONS, body)["x_sluice"]["cached_tokens"] < 900


def test_a_long_prompt_does_not_freeze_the_others(large):
    with (
        serve(*streamed(large)) as server,
        contextlib.closing(server.send(COMPLETIONS, {"prompt": prompt_of(900), "max_tokens": 1})),
    ):
        wait_for(server, running=1)
        assert (
            server.reply(COMPLETIONS, {"prompt": " the", "max_tokens": 3})["usage"]["completion_tokens"] == 3
        )
        assert server.health()["running"] == 1


def test_health_shows_a_stall(scripted_model):
    with (
        serve(scripted_model, "--read-limit", "1M", "--heartbeat", 0.01) as server,
        contextlib.closing(server.send(CHAT, body_for(CHAT, "hi"))),
    ):
        wait_for(server, state="stalled")
        wait_for(server, state="ready")


@pytest.mark.parametrize("path", [COMPLETIONS, *CONVERSATIONAL])
def test_a_failure_in_mid_stream_is_the_apis_own_error(large, tmp_path, path):
    model = shutil.copytree(large, tmp_path / "model")
    weights = model / "model.safetensors"
    content = weights.read_bytes()
    with serve(*streamed(model, "2G"), admin=True) as server:
        with server.open(path, body_for(path, " the", stream=True, tools=[], **ENDLESS)) as response:
            events = events_of(response)
            next(events)
            weights.write_bytes(content[:100_000])
            last = list(events)[-1]
        error = last["response"]["error"] if path == RESPONSES else last["error"]
        assert "model.safetensors" in error["message"]
        assert error.get("type", error.get("code")) == ("api_error" if path == MESSAGES else "server_error")
        weights.write_bytes(content)
        short = {"prompt": " the", "max_tokens": 2}
        assert "load the model again" in server.refusal(COMPLETIONS, short, status=500)["message"]
        server.reply("/admin/load", {"model": str(model)})
        assert server.reply(COMPLETIONS, short)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("signals", [1, 2])
def test_the_first_signal_drains_and_the_second_cancels(large, signals):
    body = {"prompt": " the", "stream": True} | ENDLESS | {"max_tokens": 15 if signals == 1 else 900}
    with serve(*streamed(large)) as server, server.open(COMPLETIONS, body) as response:
        server.process.send_signal(signal.SIGTERM)
        wait_for(server, state="draining")
        assert "shutting down" in server.refusal(COMPLETIONS, body, status=503)["message"]
        if signals == 2:
            server.process.send_signal(signal.SIGINT)
        last = list(events_of(response))[-1]
        assert last == "[DONE]" if signals == 1 else "shut down" in last["error"]["message"]
        assert server.process.wait(30) == 0


def test_an_idle_connection_is_closed_and_one_that_waits_is_not(large):
    with (
        serve(*streamed(large), "--idle-timeout", 1) as server,
        socket.create_connection(("127.0.0.1", server.port), 30) as idle,
    ):
        assert (
            server.reply(COMPLETIONS, {"prompt": " the"} | ENDLESS | {"max_tokens": 30})["x_sluice"][
                "decode_tok_s"
            ]
            < 20
        )
        assert idle.recv(1) == b""


def test_memory_goes_back_to_a_system_that_is_short_of_it(large):
    body = {"prompt": prompt_of(200), "max_tokens": 2, "temperature": 0}
    with serve(large, "--keep-free", "1000T") as server:
        first = server.reply(COMPLETIONS, body)
        eventually(lambda: server.metric("kv_bytes") == 0)
        assert "short of memory" in server.health()["warnings"][0]
        second = server.reply(COMPLETIONS, body)
        assert second["choices"] == first["choices"]
        assert second["x_sluice"]["prefill_bytes_read"] > plan(large)["dense_bytes"] / 2
