"""The official anthropic package against the server."""

import anthropic
import pytest
from anthropic.types import Message, ModelInfo
from scripted import HELLO, LONG_TEXT
from serving import MESSAGES, body_for, nonce, serve

TOOLS = body_for(MESSAGES, "")["tools"]


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as opened:
        yield opened


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def message(messages, **more):
        more = {"model": "claude-any", "messages": messages, "max_tokens": 500} | more
        if request.param == "whole":
            return client.messages.create(**more)
        with client.messages.stream(**more) as stream:
            return stream.get_final_message()

    return message


def user(text):
    return [{"role": "user", "content": text}]


def test_input_tokens_leave_out_those_from_the_cache(create):
    messages = user(nonce())
    first, second = create(messages).usage, create(messages)
    assert (second.content[0].text, second.stop_reason) == (HELLO, "end_turn")
    assert (second.usage.input_tokens, second.usage.cache_read_input_tokens) == (
        1,
        first.input_tokens + first.cache_read_input_tokens - 1,
    )


def test_a_tool_round_trip(create):
    reply = create(user("@weather"), tools=TOOLS)
    thinking, text, call = reply.content
    assert (thinking.thinking, text.text, reply.stop_reason) == (
        "I should look.",
        "Looking it up.",
        "tool_use",
    )
    assert thinking.signature
    assert (call.name, call.input) == ("weather", {"city": "Paris", "days": 2})
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "sunny"}]}]
    history = [*user("@weather"), {"role": "assistant", "content": reply.content}, *user(result)]
    assert create(history, tools=TOOLS).content[0].text == "The tool has answered."


def test_events_are_in_order(server):
    events = server.stream(MESSAGES, body_for(MESSAGES, "@weather"))
    steps = [(event["type"].removeprefix("content_block_"), event.get("index")) for event in events]
    blocks = [(kind, index) for index in range(3) for kind in ("start", "delta", "stop")]
    merged = [
        step
        for step, before in zip(steps, [None, *steps], strict=False)
        if step != before or step[0] != "delta"
    ]
    assert merged == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    Message.model_validate(events[0]["message"])


def test_long_arguments(create):
    assert create(user("@long"), tools=TOOLS).content[0].input == {"text": LONG_TEXT}
    assert create(user("@long"), tools=TOOLS, max_tokens=30).stop_reason == "max_tokens"


def test_tool_choice(create):
    def calls(text, **choice):
        return [
            block.name
            for block in create(user(text), tools=TOOLS, tool_choice=choice).content
            if block.type == "tool_use"
        ]

    assert calls("hi", type="tool", name="weather") == ["weather"]
    assert calls("hi", type="any") == ["clock"]
    assert calls("@both", type="none") == []
    assert calls("@both", type="auto") == ["weather", "clock"]
    assert calls("@both", type="auto", disable_parallel_tool_use=True) == ["weather"]


def test_the_stop_sequence_is_named(create):
    reply = create(user("hi"), stop_sequences=["never", ", how"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "Hello there",
        "stop_sequence",
        ", how",
    )


def test_the_reply_goes_on_from_a_last_message_of_the_assistant(create):
    assert create([*user("hi"), {"role": "assistant", "content": "{"}]).content[0].text == '"ok": true}'


def test_counting_is_exact(client, create):
    request = {"messages": user(nonce()), "system": "Be brief.", "tools": TOOLS}
    usage = create(**request).usage
    assert (
        client.messages.count_tokens(model="any", **request).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )
    assert client.messages.count_tokens(model="any", messages=user("x" * 30_000)).input_tokens > 30_000


def test_the_beta_route_is_the_same(client):
    assert (
        client.beta.messages.create(model="any", messages=user("hi"), max_tokens=50).content[0].text == HELLO
    )


def test_a_limit_of_zero_only_fills_the_cache(create):
    messages = user(nonce())
    reply = create(messages, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert create(messages).usage.input_tokens == 1


def test_a_full_context_is_told_from_the_limit(scripted_model):
    with serve(scripted_model, "--context-window", 100) as small:
        replies = (small.reply(MESSAGES, body_for(MESSAGES, "@forever", n, tools=[])) for n in (10, 500))
        assert [reply["stop_reason"] for reply in replies] == ["max_tokens", "model_context_window_exceeded"]


def test_models(client, server):
    assert ModelInfo.model_validate(server.reply("/v1/models/parrot")).max_input_tokens == 19_999
    assert [model.display_name for model in client.models.list()] == ["parrot"]


def test_a_long_prompt_is_refused_in_the_words_that_clients_know(create):
    with pytest.raises(anthropic.BadRequestError) as caught:
        create(user("x" * 20_000))
    error = caught.value.body["error"]
    assert error == {
        "type": "invalid_request_error",
        "message": "prompt is too long: 20019 tokens > 19999 maximum",
    }
