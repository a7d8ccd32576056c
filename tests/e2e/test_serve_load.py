"""2,000 mixed requests from 32 clients, a third of them malformed or dropped, plain and under sanitizers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import ROOT, SLUICE
from scripted import HELLO, SCRIPTS, TEMPLATE, write_model
from serving import (
    COMPLETIONS,
    CONVERSATIONAL,
    MESSAGES,
    RESPONSES,
    TOOLS,
    body_for,
    eventually,
    own_home,
    serve,
)

REQUESTS, CLIENTS, BUDGET = 2000, 32, 64 << 20
SAID = {"hello": HELLO, "think": "Forty-two.", "weather": "Looking it up.", "bytes": "café 🌊\ufffd!"}
# Under a sanitizer the model's arithmetic is most of the time, so the model is narrow and the prompts, at a
# token a byte, span only a few pages.
ONE_TOOL = [{"name": "weather"}]
ODD_VALUES = [None, True, -1, 1e300, "", "\0", [], [[]], [None], {}, {"type": 3}, [{"type": "tool_result"}]]


def text_of(path, reply):
    if path == RESPONSES:
        return "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "message")
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in reply["content"])
    return reply["choices"][0]["message"]["content"]


def streamed_text_of(path, events):
    if path == RESPONSES:
        return text_of(path, events[-1]["response"])
    if path == MESSAGES:
        assert events[-1]["type"] == "message_stop"
        return "".join(event.get("delta", {}).get("text", "") for event in events)
    assert events.pop() == "[DONE]"
    return "".join(event["choices"][0]["delta"].get("content", "") for event in events)


def mangled(value, rng):
    """With one of its values, at any depth, replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODD_VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = value.copy()
    value[key] = mangled(value[key], rng)
    return value


def visit(server, number):
    rng = random.Random(number)
    path, cue = rng.choice(CONVERSATIONAL), rng.choice(list(SAID))
    text = f"{rng.randrange(8)} " * rng.randrange(150) + "@" + cue
    body = body_for(path, text, 200, TOOLS if number % 12 < 2 else ONE_TOOL, seed=number)
    body["x_sluice"] = {"speculation": number % 5 > 0, "logits_hash": True, "progress": number % 7 == 0}
    match number % 12:
        case 0:
            whole = json.dumps(body).encode()
            assert server.ask(path, whole[: rng.randrange(len(whole))])[0] == 400
        case 1:
            with server.open(path, json.dumps(mangled(body, rng))) as response:
                assert response.status in (200, 400), response.read()
        case 2:
            with server.open(path, body_for(path, "@forever", 5000, ONE_TOOL, stream=True)) as response:
                assert response.read(rng.randrange(1, 3000))
        case 3:
            server.send(path, body_for(path, "@forever", 5000, ONE_TOOL)).close()
        case 4:
            assert (
                server.reply(COMPLETIONS, {"prompt": f"{number}<|{cue}|>", "max_tokens": 200, "logprobs": 3})[
                    "choices"
                ][0]["text"].count(SAID[cue])
                == 1
            )
        case 5 | 6 | 7 | 8:
            assert streamed_text_of(path, server.stream(path, body)) == SAID[cue]
        case _:
            assert text_of(path, server.reply(path, body)) == SAID[cue]
    if number % 50 == 0:
        assert server.health()["state"] == "ready"
        assert sum(server.reply("/engine")["memory"].values()) == BUDGET
    if number % 200 == 0:
        assert [model["family"] for model in server.reply("/admin/models")["models"]] == ["llama"]


@pytest.mark.parametrize("build", ["plain", "build-sanitized", "build-threads"])
def test_every_valid_request_is_answered(tmp_path, build):
    program = SLUICE if build == "plain" else ROOT / build / "sluice"
    if not program.exists():
        pytest.skip(f"there is no {build}; make test builds it")
    flags = (
        "--budget",
        f"{BUDGET}B",
        "--max-batch",
        8,
        "--max-queue",
        64,
        "--cache-dir",
        tmp_path / "cache",
        "--cache-size",
        "1M",
    )
    home = own_home(tmp_path)
    scripts = {f"<|{cue}|>": SCRIPTS[cue] for cue in (*SAID, "forever")}
    model = write_model(tmp_path / "models/parrot", scripts, TEMPLATE, width=64)
    with serve(model, *flags, "--drafter", model, program=program, env=home) as server:
        with ThreadPoolExecutor(CLIENTS) as pool:
            assert len(list(pool.map(lambda number: visit(server, number), range(REQUESTS)))) == REQUESTS
        eventually(lambda: server.metric("requests_running") + server.metric("requests_waiting") == 0)
        assert build != "plain" or server.metric("peak_rss_bytes") <= BUDGET
        server.stop()
        assert "Sanitizer" not in server.log()
