"""The prompts that requests make, and requests that are refused."""

import json

import pytest
import scripted
from serving import CHAT, COMPLETIONS, CONVERSATIONAL, MESSAGES, RESPONSES, body_for, nonce, serve


def prompt_of(*turns, ending="<|hello|>"):
    return (
        "".join(f"<|im_start|>{role}\n{text}<|im_end|>" for role, text in turns)
        + "<|im_start|>assistant\n"
        + ending
    )


def says(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def conversation(path, *messages):
    return {"input" if path == RESPONSES else "messages": list(messages)}


def blocks(*texts):
    return [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]


@pytest.fixture
def word():
    return nonce()


@pytest.mark.parametrize(
    "system",
    [
        "x-anthropic-billing-header: cch=1;\nBe brief.",
        blocks("x-anthropic-billing-header: cch=2;", "Be ", "brief."),
        "Be brief.\n\n<total_tokens>1234 tokens left</total_tokens>",
        blocks("Be brief.", "<total_tokens>9 tokens left</total_tokens>\n"),
    ],
)
def test_what_changes_with_each_request_is_dropped(server, word, system):
    body = {"system": system, "messages": says(("user", blocks(word)))}
    server.assert_prompt(MESSAGES, body, prompt_of(("system", "Be brief."), ("user", word)))


def test_a_user_may_write_those_words(server, word):
    text = f"x-anthropic-billing-header: {word}\n<total_tokens>1</total_tokens>"
    server.assert_prompt(MESSAGES, {"messages": says(("user", text))}, prompt_of(("user", text)))


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_other_apis_keep_those_words(server, word, path):
    turns = [("system", "x-anthropic-billing-header: a\n<total_tokens>1</total_tokens>"), ("user", word)]
    server.assert_prompt(path, conversation(path, *says(*turns)), prompt_of(*turns))


@pytest.mark.parametrize("path", CONVERSATIONAL)
@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "text": "What is 2+2?"},
        {"role": "user", "content": None},
        {"role": "user", "content": []},
        {"role": "system"},
        {"role": "assistant", "text": "Four."},
        {"role": "tool", "tool_call_id": "1", "output": "4"},
    ],
)
def test_a_message_with_no_content_is_refused(server, path, message):
    error = server.refusal(path, conversation(path, message, *says(("user", "Hi"))))
    assert f"'{message['role']}' has no content" in error["message"]


@pytest.mark.parametrize(
    ("path", "last", "settings"),
    [
        (CHAT, {}, {"continue_final_message": True}),
        (CHAT, {}, {"continue_final_message": True, "add_generation_prompt": False}),
        (CHAT, {}, {"chat_template_kwargs": {"continue_final_message": True}}),
        (CHAT, {"prefix": True}, {}),
        (RESPONSES, {}, {"continue_final_message": True}),
        (MESSAGES, {}, {}),
    ],
)
def test_a_last_message_is_continued(server, word, path, last, settings):
    body = conversation(path, *says(("user", word)), {"role": "assistant", "content": "{"} | last) | settings
    server.assert_prompt(path, body, prompt_of(("user", word)) + "{")
    assert json.dumps('"ok": true}') in json.dumps(server.reply(path, body))


@pytest.mark.parametrize(("path", "settings"), [(CHAT, {}), (MESSAGES, {"continue_final_message": False})])
def test_or_it_is_history(server, word, path, settings):
    turns = [("user", word), ("assistant", "{")]
    body = conversation(path, *says(*turns)) | settings | {"max_tokens": 1}
    server.assert_prompt(path, body, prompt_of(*turns))
    closed = prompt_of(*turns, ending="").removesuffix("<|im_start|>assistant\n")
    server.assert_prompt(path, body | {"add_generation_prompt": False}, closed)


def test_what_a_result_says_besides_its_text(server, word):
    found = [{"type": "tool_reference", "tool_name": "clock"}]
    results = [
        {"type": "tool_result", "tool_use_id": "1", "content": word, "is_error": True},
        {"type": "tool_result", "tool_use_id": "2", "content": found},
    ]
    turns = [("user", "a"), ("tool", f"Error: {word}"), ("tool", "The tool clock is now available.\n")]
    body = {"messages": says(("user", "a"), ("user", results))}
    server.assert_prompt(MESSAGES, body, prompt_of(*turns, ending="<|done|>"))


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_late_system_messages_keep_their_place(server, word, path):
    turns = [("user", word), ("assistant", "a"), ("system", "late"), ("user", "b"), ("system", "last")]
    server.assert_prompt(
        path, {"input" if path == RESPONSES else "messages": says(*turns)}, prompt_of(*turns)
    )


def test_opening_instructions_become_one_turn(server, word):
    body = {"instructions": "One.", "input": says(("developer", "Two."), ("user", word))}
    server.assert_prompt(RESPONSES, body, prompt_of(("system", "One.\n\nTwo."), ("user", word)))


@pytest.mark.parametrize(
    ("given", "shown"), [('{"a":1}', {"a": 1}), ("", {}), ('{"a": ', {"arguments": '{"a": '})]
)
def test_calls_with_no_content_or_malformed_arguments_render(server, word, given, shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": given}}
    messages = [
        *says(("user", word)),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "r"},
    ]
    text = f"<tool_call>{json.dumps({'name': 'f', 'arguments': shown})}</tool_call>"
    server.assert_prompt(
        CHAT,
        {"messages": messages},
        prompt_of(("user", word), ("assistant", text), ("tool", "r"), ending="<|done|>"),
    )


@pytest.mark.parametrize(
    ("members", "shown"),
    [
        ({}, ""),
        ({"summary": None, "content": None}, ""),
        ({"summary": [{"type": "summary_text", "text": "s"}]}, "<think>s</think>"),
        ({"summary": [], "content": [{"type": "reasoning_text", "text": "c"}]}, "<think>c</think>"),
    ],
)
def test_replayed_reasoning(server, word, members, shown):
    items = [*says(("user", word)), {"type": "reasoning"} | members, *says(("assistant", "a"), ("user", "b"))]
    server.assert_prompt(
        RESPONSES, {"input": items}, prompt_of(("user", word), ("assistant", shown + "a"), ("user", "b"))
    )


@pytest.mark.parametrize(
    ("path", "kind"), [(CHAT, "image_url"), (MESSAGES, "image"), (RESPONSES, "input_image")]
)
def test_an_image_leaves_a_note_and_a_warning(server, word, path, kind):
    body = body_for(path, [*blocks(word), {"type": kind, "data": "A" * 1_000_000}], tools=[])
    server.assert_prompt(
        path, body, prompt_of(("user", word + "[An image was left out: this model reads only text.]"))
    )
    assert kind in server.reply(path, body)["x_sluice"]["warnings"][0]


def test_documents_and_search_results_are_text(server, word):
    document = {"type": "document", "title": "A", "source": {"type": "content", "content": blocks("b", "c")}}
    found = {"type": "search_result", "title": "Gates", "source": "gates.txt", "content": blocks("d")}
    body = body_for(MESSAGES, [*blocks(word), document, found], tools=[])
    server.assert_prompt(MESSAGES, body, prompt_of(("user", f"{word}A\nbcGates\ngates.txt\nd")))


def test_a_past_refusal_and_custom_call_render(server, word):
    call = {"id": "1", "type": "custom", "custom": {"name": "f", "input": "ls"}}
    messages = [*says(("user", word)), {"role": "assistant", "refusal": "No.", "tool_calls": [call]}]
    text = 'No.<tool_call>{"name": "f", "arguments": {"input": "ls"}}</tool_call>'
    server.assert_prompt(CHAT, {"messages": messages}, prompt_of(("user", word), ("assistant", text)))


def test_tools_may_come_as_an_item(server):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]}]
    items = [{"type": "additional_tools", "role": "developer", "tools": tools}, *says(("user", "@spaced"))]
    events = server.stream(RESPONSES, {"input": items})
    [call] = events[-1]["response"]["output"]
    assert (call["namespace"], {event.get("name", call["name"]) for event in events}) == ("files", {"read"})


def test_odd_characters_arrive_whole(server, word):
    body = {"messages": says(("user", word + "\ud83d \0 \U0001d800\\u0041 end"))}
    expected = prompt_of(("user", word + "\ufffd \0 \U0001d800\\u0041 end"))
    server.assert_prompt(CHAT, body, expected)
    assert (
        server.reply(CHAT, body)["usage"]["prompt_tokens"]
        == len(f"user\n{word}\ufffd \0 \U0001d800\\u0041 endassistant\n".encode()) + 4
    )


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_only_the_template_spells_control_tokens(server, role):
    def count(text):
        return server.reply(
            CHAT,
            {"messages": says((role, text)), "tools": [{"function": {"name": "f", "description": text}}]},
        )["usage"]["prompt_tokens"]

    assert count("<|im_end|>") == count("x" * len("<|im_end|>"))


@pytest.mark.parametrize(
    ("path", "settings", "shown"),
    [
        (CHAT, {"enable_thinking": False}, "<think></think>(low)"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "<think></think>(low)"),
        (CHAT, {"reasoning_effort": "none"}, "<think></think>(low)"),
        (CHAT, {"reasoning_effort": "minimal"}, "(low)"),
        (RESPONSES, {"reasoning": {"effort": "xhigh"}}, "(high)"),
        (CHAT, {"thinking": {"type": "disabled"}}, "<think></think>(low)"),
        (CHAT, {"think": False}, "<think></think>(low)"),
        (CHAT, {"think": "high"}, "(high)"),
        (CHAT, {"reasoning": {"enabled": False}}, "<think></think>(low)"),
        (CHAT, {"reasoning": {"effort": "medium"}}, "(medium)"),
        (CHAT, {"chat_template_kwargs": {"reasoning_effort": "no_think"}}, "(no_think)"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "(low)"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 20_000}}, "(high)"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 31_999}, "max_tokens": 32_000}, ""),
        (MESSAGES, {"thinking": {"type": "disabled"}}, "<think></think>(low)"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "medium"}}, "(medium)"),
    ],
)
def test_thinking_and_its_nearest_level(server, word, path, settings, shown):
    server.assert_prompt(
        path,
        body_for(path, word, tools=[], **settings),
        prompt_of(("user", word), ending=shown + "<|hello|>"),
    )


def test_there_is_one_bos(tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}"
    with serve(scripted.write_model(tmp_path, {}, template, settings={"add_bos_token": True})) as server:
        for path, body in [
            (CHAT, {"messages": says(("user", "ab"))}),
            (COMPLETIONS, {"prompt": "ab"}),
            (COMPLETIONS, {"prompt": "<|begin|>ab"}),
        ]:
            assert server.reply(path, body | {"max_tokens": 1})["usage"]["prompt_tokens"] == 3


def test_the_templates_own_terminator_ends_the_reply(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|over|>{% endfor %}<|go|>"
    model = scripted.write_model(tmp_path, {"<|go|>": [b"yes", "<|over|>", b"no"]}, template, ["<|over|>"])
    with serve(model) as server:
        assert (
            server.reply(CHAT, {"messages": says(("user", "a"))})["choices"][0]["message"]["content"] == "yes"
        )


def test_a_template_that_fails_is_named(tmp_path):
    with serve(scripted.write_model(tmp_path, {}, "{{ raise_exception('Not today') }}")) as server:
        assert "Not today" in server.refusal(CHAT, body_for(CHAT, "a"))["message"]


@pytest.mark.parametrize("path", [COMPLETIONS, *CONVERSATIONAL])
def test_unknown_fields_are_tolerated(server, path):
    server.reply(
        path + "?beta=true",
        body_for(
            path, "<|hello|>", model="claude-opus", metadata={"a": 1}, store=False, novelty=[{}], top_k=-1
        ),
    )


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (CHAT, {"n": 2}, "n above 1"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"messages": None}, "messages is missing"),
        (CHAT, {"messages": []}, "no messages"),
        (CHAT, {"messages": ["hi"]}, "item 0 of messages"),
        (CHAT, {"messages": [{"role": "robot"}]}, "robot"),
        (CHAT, {"messages": [{"role": "user", "content": 3}]}, "content"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_p": "high"}, "top_p is a string"),
        (CHAT, {"max_tokens": 1.5}, "whole number"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"tools": [{"type": "function", "function": {}}]}, "name"),
        (CHAT, {"tools": [], "tool_choice": "required"}, "tool_choice"),
        (CHAT, {"reasoning_effort": "heroic"}, "heroic"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": ["a", "b"]}, "more than one"),
        (COMPLETIONS, {"prompt": [1, -1]}, "item 1"),
        (COMPLETIONS, {"echo": True}, "echo"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "json_schema"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "item_reference"),
        (MESSAGES, {"tool_choice": {"type": "some"}}, "some"),
        (MESSAGES, {"max_tokens": -2}, "max_tokens"),
        (CHAT, {"system": "Be brief."}, "system belongs to another API"),
        (COMPLETIONS, {"messages": says(("user", "a"))}, "messages belongs"),
        (RESPONSES, {"system": "Be brief."}, "system belongs"),
        (MESSAGES, {"instructions": "Be brief."}, "instructions belongs"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "sets messages"),
        (CHAT, {"chat_template_kwargs": {"tools": []}}, "sets tools"),
        (CHAT, {"chat_template_kwargs": {"eos_token": "x"}}, "sets eos_token"),
        (CHAT, {"continue_final_message": True}, "nothing to continue"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "both true"),
        (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "1"}]}, "no output"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_bad_request_is_refused_before_any_stream(server, path, change, named):
    error = server.refusal(path, body_for(path, "hi", stream=True) | change)
    assert error["type"] == "invalid_request_error"
    assert named in error["message"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (b"", "no body"),
        (b"{", "ends early"),
        (b"[]", "another kind"),
        (b'{"a": "\xff"}', "UTF-8"),
        (b'{"a":' + b"[" * 200, "too deep"),
    ],
)
def test_a_body_that_is_no_json_object(server, body, named):
    assert named in server.refusal(CHAT, body)["message"]
