"""No line of a stream is longer than readers take, and the official clients still get the whole reply."""

import json

import anthropic
import openai
import pytest
import scripted
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter
from serving import CHAT, COMPLETIONS, CONVERSATIONAL, MESSAGES, RESPONSES, body_for, serve

LINE_LIMIT = 64 * 1024
ITEMS = [f"item {n:05}" for n in range(16_000)]
ARGUMENTS = {"items": ITEMS}
THOUGHT = " ".join(f'{n} is "é🌊",\tor\x01' for n in range(12_000))
REPLIES = {
    "array": f"<tool_call>\n<function=keep>\n<parameter=items>\n{json.dumps(ITEMS)}\n"
    "</parameter>\n</function>\n</tool_call>",
    "late": "<tool_call>\n" + json.dumps({"arguments": ARGUMENTS, "name": "keep"}) + "\n</tool_call>",
    "thought": "<think>\n" + THOUGHT,
}
KEEP = {
    "name": "keep",
    "parameters": {"properties": {"items": {"type": "array", "items": {"type": "string"}}}},
}
TEMPLATE = """{{ tools | tojson }}<function= <parameter= <tool_call>
{%- for m in messages %}{{ m.content }}{{ m.tool_calls | default([]) | tojson }}{% endfor %}
{%- for cue in CUES if cue == messages[-1].content %}<|{{ cue }}|>{% endfor %}""".replace(
    "CUES", repr(list(REPLIES))
)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """Each reply is cut at another size, so that no two share a token."""
    scripts = {
        f"<|{cue}|>": [text.encode()[at : at + size] for at in range(0, len(text.encode()), size)]
        for size, (cue, text) in enumerate(REPLIES.items(), 2000)
    }
    with serve(
        scripted.write_model(tmp_path_factory.mktemp("talker"), scripts, TEMPLATE), "--budget", "2G"
    ) as server:
        yield server


def read_stream(server, path, body):
    """The events, each with the length of its longest line."""
    with server.open(path, body | {"stream": True}) as response:
        blocks = response.read().split(b"\n\n")
    lines = [[line[6:] for line in block.split(b"\n") if line.startswith(b"data: ")] for block in blocks]
    return [
        (json.loads(b"\n".join(data)), max(map(len, data))) for data in lines if data not in ([], [b"[DONE]"])
    ]


def through_client(server, path, body):
    """The reasoning and the arguments of each call, as the official client puts them together."""
    if path == MESSAGES:
        with (
            anthropic.Anthropic(base_url=server.url, api_key="none") as client,
            client.messages.stream(model="any", max_tokens=1000, **body) as stream,
        ):
            blocks = stream.get_final_message().content
        thoughts = [block.thinking for block in blocks if block.type == "thinking"]
        return "".join(thoughts), [block.input for block in blocks if block.type == "tool_use"]
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none") as client:
        if path == CHAT:
            chunks = client.chat.completions.create(model="any", stream=True, **body)
            deltas = [chunk.choices[0].delta for chunk in chunks]
            arguments = "".join(
                call.function.arguments for delta in deltas for call in delta.tool_calls or []
            )
            thought = "".join(getattr(delta, "reasoning_content", "") for delta in deltas)
            return thought, [json.loads(arguments)] if arguments else []
        with client.responses.stream(model="any", **body) as stream:
            items = stream.get_final_response().output
    thought = "".join(part.text for item in items if item.type == "reasoning" for part in item.content)
    return thought, [json.loads(item.arguments) for item in items if item.type == "function_call"]


@pytest.mark.parametrize("path", CONVERSATIONAL)
@pytest.mark.parametrize("cue", REPLIES)
def test_a_huge_part(talker, path, cue):
    body = body_for(path, cue, offered=[KEEP])
    assert through_client(talker, path, body) == ((THOUGHT, []) if cue == "thought" else ("", [ARGUMENTS]))
    long = [event["type"] for event, width in read_stream(talker, path, body) if width > LINE_LIMIT]
    # These must hold a call's arguments as one JSON string, which cannot span lines.
    whole = ["response.function_call_arguments.done", "response.output_item.done", "response.completed"]
    assert long == (whole if path == RESPONSES and cue != "thought" else [])


def test_each_content_of_a_long_item_agrees_with_its_deltas(talker):
    events = [
        event for event, _ in read_stream(talker, RESPONSES, body_for(RESPONSES, "thought", offered=[]))
    ]
    adapter, texts = TypeAdapter(ResponseStreamEvent), {}
    for event in events:
        adapter.validate_python(event)
        place = (event.get("output_index"), event.get("content_index"))
        if event["type"] == "response.content_part.added":
            texts[place] = event["part"]["text"]
        elif event["type"].endswith("_text.delta"):
            texts[place] += event["delta"]
        elif event["type"].endswith(("_text.done", "_part.done")):
            assert event.get("part", event)["text"] == texts[place]
    output = events[-1]["response"]["output"]
    assert texts == {
        (i, k): part["text"] for i, item in enumerate(output) for k, part in enumerate(item["content"])
    }
    assert len(output[0]["content"]) > 1


@pytest.mark.parametrize(
    ("path", "settings"),
    [
        (CHAT, {"logprobs": True, "top_logprobs": 20}),
        (COMPLETIONS, {"logprobs": 20, "max_tokens": -1}),
        (RESPONSES, {"include": ["message.output_text.logprobs"], "top_logprobs": 20}),
    ],
)
def test_log_probabilities_of_text_that_is_held_back(server, path, settings):
    almost = scripted.SCRIPTS["long"][:-1] + "!"
    body = body_for(path, "<|long|>" if path == COMPLETIONS else "@long", offered=[], stop=almost) | settings
    events = read_stream(server, path, body)
    assert max(width for _, width in events) < LINE_LIMIT
    if path == RESPONSES:
        tokens = [
            entry["token"] for entry in events[-1][0]["response"]["output"][0]["content"][0]["logprobs"]
        ]
    else:
        given = [event["choices"][0]["logprobs"] or {} for event, _ in events]
        tokens = [
            t for each in given for t in each.get("tokens", [e["token"] for e in each.get("content", [])])
        ]
    assert "".join(tokens) == scripted.SCRIPTS["long"]
