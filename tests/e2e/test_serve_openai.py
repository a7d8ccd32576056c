"""The official openai package against the server."""

import json
import math

import numpy as np
import openai
import pytest
from generation import generate
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter
from scripted import HELLO, LONG_TEXT, PATCH
from serving import CHAT, RESPONSES, TOOLS, body_for, nonce, serve

CHAT_TOOLS, RESPONSES_TOOLS = (body_for(path, "")["tools"] for path in (CHAT, RESPONSES))


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as opened:
        yield opened


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    def complete(messages, **more):
        if request.param == "whole":
            return client.chat.completions.create(model="any", messages=messages, **more)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        more |= {"stream": True, "stream_options": {"include_usage": True}}
        for chunk in client.chat.completions.create(model="any", messages=messages, **more):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return complete


@pytest.fixture(params=["whole", "streamed"])
def respond(request, client):
    def create(given, **more):
        if request.param == "whole":
            return client.responses.create(model="any", input=given, **more)
        with client.responses.stream(model="any", input=given, **more) as stream:
            return list(stream)[-1].response

    return create


def calls_of(choice):
    return [
        (call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or []
    ]


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.context_length) == ("parrot", 20_000)
    assert client.models.retrieve("parrot").id == "parrot"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


class TestChat:
    def test_text_and_usage(self, chat):
        messages = user(nonce())
        first, second = chat(messages), chat(messages)
        assert (second.choices[0].message.content, second.choices[0].finish_reason) == (HELLO, "stop")
        usage = second.usage
        assert (
            usage.prompt_tokens == first.usage.prompt_tokens == usage.prompt_tokens_details.cached_tokens + 1
        )
        assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens

    def test_the_reply_is_valid_and_has_its_statistics(self, server):
        reply = server.reply(CHAT, body_for(CHAT, "@weather"))
        ChatCompletion.model_validate(reply)
        figures = reply["x_sluice"]
        assert min(figures[key] for key in ("ttft_s", "prefill_tok_s", "decode_tok_s", "tokens_per_pass")) > 0
        assert {"cached_tokens", "prefill_bytes_read", "decode_bytes_read"} <= set(figures)

    def test_the_stream_helper(self, client):
        with client.chat.completions.stream(model="any", messages=user("hi")) as stream:
            deltas = [event.delta for event in stream if event.type == "content.delta"]
            assert "".join(deltas) == stream.get_final_completion().choices[0].message.content == HELLO

    def test_a_tool_round_trip(self, chat):
        choice = chat(user("@weather"), tools=CHAT_TOOLS).choices[0]
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "I should look.",
            "Looking it up.",
            "tool_calls",
        )
        assert calls_of(choice) == [("weather", {"city": "Paris", "days": 2})]
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "sunny"}
        assert (
            chat([*user("@weather"), message, result], tools=CHAT_TOOLS).choices[0].message.content
            == "The tool has answered."
        )

    def test_parallel_calls_are_distinct(self, chat):
        choice = chat(user("@both"), tools=CHAT_TOOLS).choices[0]
        assert calls_of(choice) == [("weather", {"city": "Rome"}), ("clock", {})]
        assert len({call.id for call in choice.message.tool_calls}) == 2
        choice = chat(user("@both"), tools=CHAT_TOOLS, parallel_tool_calls=False).choices[0]
        assert (calls_of(choice), choice.finish_reason) == ([("weather", {"city": "Rome"})], "tool_calls")

    def test_tool_choice(self, chat):
        named = {"type": "function", "function": {"name": "weather"}}
        assert calls_of(chat(user("hi"), tools=CHAT_TOOLS, tool_choice=named).choices[0]) == [
            ("weather", {"city": "Oslo"})
        ]
        assert calls_of(chat(user("hi"), tools=CHAT_TOOLS, tool_choice="required").choices[0]) == [
            ("clock", {})
        ]
        assert calls_of(chat(user("@both"), tools=CHAT_TOOLS, tool_choice="none").choices[0]) == []
        with pytest.raises(openai.BadRequestError, match="not in tools"):
            chat(user("hi"), tools=CHAT_TOOLS[1:], tool_choice=named)

    def test_a_limit_in_mid_call_is_no_call(self, client, chat):
        request = {"tools": CHAT_TOOLS, "max_completion_tokens": 30}
        assert chat(user("@long"), **request).choices[0].finish_reason == "length"
        assert (
            not client.chat.completions.create(model="any", messages=user("@long"), **request)
            .choices[0]
            .message.tool_calls
        )

    def test_a_call_that_makes_no_sense_is_shown(self, chat):
        choice = chat(user("@broken"), tools=CHAT_TOOLS).choices[0]
        assert choice.finish_reason == "stop"
        assert "Paris!" in choice.message.content

    def test_custom_tools(self, server, client):
        tools = [{"type": "custom", "custom": {"name": "apply_patch"}}]
        reply = client.chat.completions.create(model="any", messages=user("@patch"), tools=tools)
        [call] = reply.choices[0].message.tool_calls
        assert (call.type, call.custom.name, call.custom.input) == ("custom", "apply_patch", PATCH)
        chunks = server.stream(CHAT, {"messages": user("@patch"), "tools": tools})[:-1]
        pieces = [call for chunk in chunks for call in chunk["choices"][0]["delta"].get("tool_calls", [])]
        assert "".join(piece["custom"]["input"] for piece in pieces) == PATCH

    def test_stop_strings_span_tokens(self, chat):
        assert chat(user("hi"), stop=["there, h"]).choices[0].message.content == "Hello "
        assert chat(user("hi"), stop="you? No").choices[0].message.content == HELLO

    def test_characters_come_whole(self, chat):
        assert chat(user("@bytes")).choices[0].message.content == "café 🌊\ufffd!"

    def test_logprobs_spell_the_text(self, chat):
        entries = chat(user("@bytes"), logprobs=True, top_logprobs=2).choices[0].logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in entries) == "café 🌊".encode() + b"\xff!"
        assert all(
            len(entry.top_logprobs) == 2 and entry.top_logprobs[0].bytes == entry.bytes for entry in entries
        )

    @pytest.mark.parametrize("usage", [False, True])
    def test_a_stream_ends_with_a_reason_and_done(self, server, usage):
        *chunks, done = server.stream(CHAT, body_for(CHAT, "hi", stream_options={"include_usage": usage}))
        assert done == "[DONE]"
        if usage:
            assert chunks.pop()["choices"] == []
        assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [
            "stop"
        ]
        assert not any("usage" in chunk for chunk in chunks)

    def test_a_long_prompt_is_refused_in_the_words_that_clients_know(self, chat):
        with pytest.raises(openai.BadRequestError, match="exceeds the context window") as caught:
            chat(user("x" * 20_000))
        assert caught.value.code == "context_length_exceeded"

    def test_a_limit_beyond_the_context_is_clamped(self, chat):
        reply = chat(user("@forever" + "x" * 19_950), max_tokens=32_000)
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 20_000)

    def test_x_sluice_tells_why_a_reply_ended(self, server):
        def finish(text, tokens, **more):
            body = body_for(CHAT, text, tokens, tools=[], **more)
            whole, streamed = server.reply(CHAT, body), server.stream(CHAT, body)[-2]
            assert whole["x_sluice"]["finish"] == streamed["x_sluice"]["finish"]
            return whole["x_sluice"]["finish"]

        assert finish("hi", 100) == "end_of_text"
        assert finish("@forever", 100, stop=["again"]) == "stop_string"
        assert finish("@forever", 3) == "max_tokens"
        assert finish("@forever" + "x" * 19_950, 32_000) == "context_full"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("streamed", [False, True])
def test_completions_sample_as_generate_does(tiny, streamed):
    settings = {
        "temperature": 1.2,
        "top_p": 0.9,
        "seed": 5,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.2,
        "max_tokens": 30,
    }
    extra = {"top_k": 30, "min_p": 0.02, "repetition_penalty": 1.2}
    flags = [
        word for key, value in (settings | extra).items() for word in ("--" + key.replace("_", "-"), value)
    ]
    expected = generate(tiny, "--raw", "--prompt", " the gate", *flags)
    with serve(tiny) as server, client_of(server) as client:
        for prompt in (" the gate", [" the gate"], expected.prompt):
            reply = client.completions.create(
                model="any", prompt=prompt, logprobs=1, stream=streamed, extra_body=extra, **settings
            )
            choices = [chunk.choices[0] for chunk in (reply if streamed else [reply])]
            assert "".join(choice.text for choice in choices).rstrip("\n") == expected.text.rstrip("\n")
    logits = expected.logits.astype(np.float64)
    wanted = [
        row[token] - math.log(np.exp(row).sum()) for row, token in zip(logits, expected.tokens, strict=True)
    ]
    assert [value for choice in choices for value in choice.logprobs.token_logprobs] == pytest.approx(
        wanted, abs=1e-4
    )


class TestResponses:
    def test_text_and_usage(self, respond):
        text = nonce()
        first, second = respond(text), respond(text)
        assert (second.output_text, second.status) == (HELLO, "completed")
        assert (
            second.usage.input_tokens
            == first.usage.input_tokens
            == second.usage.input_tokens_details.cached_tokens + 1
        )
        assert second.usage.total_tokens == second.usage.input_tokens + second.usage.output_tokens

    def test_a_tool_round_trip(self, respond):
        reasoning, message, call = output = respond("@weather", tools=RESPONSES_TOOLS).output
        assert (reasoning.content[0].text, message.content[0].text) == ("I should look.", "Looking it up.")
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris", "days": 2})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"}
        assert (
            respond([*user("@weather"), *output, result], tools=RESPONSES_TOOLS).output_text
            == "The tool has answered."
        )

    def test_events_are_valid_and_in_order(self, server):
        events = server.stream(
            RESPONSES,
            body_for(RESPONSES, "@weather", tools=[{"type": "function", "strict": False} | TOOLS[0]]),
        )
        for event in events:
            TypeAdapter(ResponseStreamEvent).validate_python(event)
        Response.model_validate(events[-1]["response"])
        assert [event["sequence_number"] for event in events] == list(range(len(events)))
        types = [event["type"].removeprefix("response.") for event in events]
        content = "output_item.added content_part.added {0}.delta {0}.done content_part.done output_item.done"
        call = "output_item.added function_call_arguments.delta function_call_arguments.done output_item.done"
        contents = " ".join(map(content.format, ["reasoning_text", "output_text"]))
        expected = f"created in_progress {contents} {call} completed"
        assert [
            kind for kind, before in zip(types, [None, *types], strict=False) if kind != before
        ] == expected.split()
        assert (events[2]["item"]["summary"], events[2]["item"]["content"]) == ([], [])
        assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == events[-1][
            "response"
        ]["output"]

    def test_long_arguments(self, respond):
        assert json.loads(respond("@long", tools=RESPONSES_TOOLS).output[0].arguments) == {"text": LONG_TEXT}

    def test_a_call_that_is_cut_is_never_done(self, server):
        events = server.stream(RESPONSES, body_for(RESPONSES, "@long", 30))
        assert not [event for event in events if event["type"].endswith(".done")]
        last = events[-1]
        assert (last["type"], last["response"]["output"]) == ("response.incomplete", [])
        assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}

    def test_namespaces(self, respond):
        tools = [
            {
                "type": "namespace",
                "name": "files",
                "description": "",
                "tools": [{"type": "function", "name": "read"}],
            }
        ]
        [call] = respond("@spaced", tools=tools).output
        assert (call.namespace, call.name) == ("files", "read")

    def test_custom_tools(self, respond):
        tools = [
            {
                "type": "custom",
                "name": "apply_patch",
                "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
            }
        ]
        [call] = respond("@patch", tools=tools).output
        assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
        assert respond([*user("@patch"), call, result], tools=tools).output_text == "The tool has answered."

    def test_hosted_tools_are_skipped_and_logged(self, server, respond):
        reply = respond("hi", tools=[{"type": "web_search"}, {"type": "image_generation"}])
        assert (reply.output_text, len(reply.x_sluice["warnings"])) == (HELLO, 2)
        assert "'web_search'" in server.log()

    def test_logprobs(self, respond):
        [message] = respond("hi", include=["message.output_text.logprobs"], top_logprobs=1).output
        assert "".join(entry.token for entry in message.content[0].logprobs) == HELLO

    def test_a_long_prompt_fails_inside_a_stream(self, server):
        body = body_for(RESPONSES, "x" * 20_000)
        last = server.stream(RESPONSES, body)[-1]
        assert (last["type"], last["response"]["error"]["code"]) == (
            "response.failed",
            "context_length_exceeded",
        )
        assert server.refusal(RESPONSES, body)["code"] == "context_length_exceeded"
