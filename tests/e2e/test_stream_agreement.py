"""What the official clients make of a stream is the whole reply, also where the model's calls are faulty."""

import json

import anthropic
import openai
import pytest
import scripted
from serving import CHAT, MESSAGES, RESPONSES, body_for, serve

CLOCK = scripted.call("clock")
UNDECLARED = scripted.call("example", a=1)
BROKEN = '<tool_call>\n{"name": "weather", "arguments": {"city": Paris!}}\n</tool_call> sorry'
BROKEN_LATE = scripted.call("write", text=scripted.LONG_TEXT).partition("line 39")[0]
WITHDRAWN = {"text": None, "error": "the call was malformed, so its arguments were dropped"}

# What the model says, and the text and calls that a client should get.
CASES = {
    "hello": (UNDECLARED, UNDECLARED, []),
    "broken": (BROKEN, BROKEN, []),
    "long": (BROKEN_LATE, BROKEN_LATE, [("write", WITHDRAWN)]),
    "both": (f"```\n{CLOCK}\n```\nShall I?", f"```\n{CLOCK}\n```\nShall I?", []),
    "think": (f"<think>Maybe {CLOCK}</think>No.", "No.", []),
    "weather": (f"<think>Hm.\n{CLOCK}", "", [("clock", {})]),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    scripts = {f"<|{cue}|>": said for cue, (said, _, _) in CASES.items()}
    with serve(scripted.write_model(tmp_path_factory.mktemp("model"), scripts, scripted.TEMPLATE)) as running:
        yield running


def chat(server, body, streamed):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        reply = client.chat.completions.create(**body, stream=streamed)
        if streamed:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in reply:
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
    message = reply.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    return message.content or "", calls


def responses(server, body, streamed):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0) as client:
        if not streamed:
            reply = client.responses.create(**body)
            calls = [item for item in reply.output if item.type == "function_call"]
            return reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
        events = list(client.responses.create(**body, stream=True))

    def joined(kind, index=None):
        return "".join(e.delta for e in events if e.type == kind and index in (None, e.output_index))

    added = [e for e in events if e.type == "response.output_item.added" and e.item.type == "function_call"]
    return joined("response.output_text.delta"), [
        (e.item.name, json.loads(joined("response.function_call_arguments.delta", e.output_index)))
        for e in added
    ]


def messages(server, body, streamed):
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        if streamed:
            with client.messages.stream(**body) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**body)
    calls = [(block.name, block.input) for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    return "".join(block.text for block in reply.content if block.type == "text"), calls


@pytest.mark.parametrize(("path", "ask"), [(CHAT, chat), (RESPONSES, responses), (MESSAGES, messages)])
@pytest.mark.parametrize("cue", CASES)
def test_streamed_and_whole_replies_agree(server, path, ask, cue):
    body = {"model": "any"} | body_for(path, f"@{cue}", 1000)
    assert ask(server, body, streamed=True) == ask(server, body, streamed=False) == CASES[cue][1:]
