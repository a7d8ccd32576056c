"""Real models' chat templates against Jinja2, byte for byte."""

import itertools

import pytest
from harness import data
from jinja_oracle import FAILED, actual, expected

TEMPLATE_COUNT = 25
AWKWARD = " Héllo \"<b>\" & '😀'\n\\ <|im_end|> </think>\n"


def tool(name):
    properties = {
        "city": {"type": "string", "description": "Where, e.g. <Zürich>", "enum": ["a", "b"], "default": "a"},
        "days": {"type": "integer", "minimum": 0, "maximum": 2**64 - 1, "nullable": True},
        "scale": {"oneOf": [{"type": "number", "description": "x"}, {"type": "string"}], "default": "1.0"},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "Any"},
        "rows": {"type": "array", "items": {"type": "object", "properties": {"k": {"type": "boolean"}}}},
        "Opts": {"type": "object", "properties": {"deep": {"type": "number"}}, "required": ["deep"]},
    }
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "description": AWKWARD, "parameters": parameters}}


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call(number, arguments):
    function = {"name": "weather.get", "arguments": arguments}
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number):
    return says("tool", '{"t": "<21°>"}', tool_call_id=f"call{number:05}", name="weather.get")


ARGUMENTS = {
    "city": AWKWARD,
    "days": 3,
    "scale": 1.0,
    "tags": ["<a>", None],
    "Opts": {"deep": 1e-7},
    "on": True,
}
SYSTEM, USER = says("system", "Be brief. " + AWKWARD), says("user", AWKWARD)
THOUGHT = {"reasoning_content": "\nHmm.\n", "thinking": "Hmm."}
CALLING = says("assistant", "", tool_calls=[call(1, ARGUMENTS)], **THOUGHT)

# Every template must render these. It may refuse the others, if Jinja2 does.
PLAIN = {
    "one turn": [USER],
    "history": [USER, says("assistant", "Hi. "), USER],
    "reasoning": [
        USER,
        says("assistant", "A", **THOUGHT),
        USER,
        says("assistant", "<think>\nx\n</think>\n\nB"),
        USER,
    ],
}
CONVERSATIONS = PLAIN | {
    "system": [SYSTEM, USER, says("assistant", "Hi"), USER],
    "ends with the assistant": [USER, says("assistant", "A", **THOUGHT)],
    "tool call": [SYSTEM, USER, CALLING, result(1)],
    "tool calls, then more": [
        USER,
        says("assistant", "Let me see.", tool_calls=[call(1, ARGUMENTS), call(2, {})]),
        result(1),
        result(2),
        says("assistant", "Warm."),
        USER,
    ],
    "arguments as text": [USER, says("assistant", None, tool_calls=[call(1, '{"city": "Oslo"}')]), result(1)],
    "parts": [says("user", [{"type": "text", "text": AWKWARD}, {"type": "image"}])],
    "out of order": [USER, USER, SYSTEM],
    "empty": [],
}
TOOLS = [tool("weather.get"), tool("other")]
SETTINGS = {
    "defaults": {},
    "no thinking": {"tools": [], "enable_thinking": False, "thinking": False},
    "tools, thinking": {"tools": TOOLS, "enable_thinking": True, "thinking": True},
    "tools, no thinking": {"tools": TOOLS, "enable_thinking": False},
}


def variables(messages, **more):
    return {
        "messages": messages,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_generation_prompt": True,
    } | more


@pytest.fixture(params=range(TEMPLATE_COUNT))
def template(request):
    paths = sorted(data("chat-templates").glob("*.jinja"))
    assert len(paths) == TEMPLATE_COUNT
    return paths[request.param]


def test_conversations(template):
    source = template.read_text()
    for (name, messages), (setting, more) in itertools.product(CONVERSATIONS.items(), SETTINGS.items()):
        given = variables(messages, add_generation_prompt=name != "ends with the assistant", **more)
        wanted = expected(source, given)
        assert actual(template, given) == wanted, (name, setting)
        assert wanted != FAILED or name not in PLAIN, (name, setting)


def test_a_long_conversation_with_many_tools(template):
    source = template.read_text()
    turn = [USER, CALLING, result(1), says("assistant", "Warm. " * 100)]
    if expected(source, variables(turn)) == FAILED:
        turn = [USER, turn[-1]] * 2
    given = variables([*turn * 250, says("user", "And now?")], tools=[tool(f"f{i}") for i in range(200)])
    assert actual(template, given) == expected(source, given) != FAILED


def test_a_deeply_nested_schema(template):
    schema = {"type": "string"}
    for _ in range(20):
        schema = {"type": "object", "properties": {"inner": schema}}
    deep = tool("deep")
    deep["function"]["parameters"] = schema
    given = variables([USER], tools=[deep])
    assert actual(template, given) == expected(template.read_text(), given) != FAILED


def test_a_gguf_file_supplies_its_templates_and_special_tokens(checkpoint, tmp_path):
    from gguf_conversion import write_gguf

    def edit(writer):
        writer.add_pad_token_id(1)
        writer.add_string(
            "tokenizer.chat_template.tool_use", "{{ bos_token, eos_token, pad_token, unk_token }}"
        )

    path = tmp_path / "model.gguf"
    write_gguf(checkpoint("llama"), path, edit=edit)
    assert (
        actual(path, {"messages": [says("user", "Hi")], "tools": None}) == "<|im_start|>user\nHi<|im_end|>\n"
    )
    assert (
        actual(path, {"tools": [], "eos_token": "E"}) == "('<|endoftext|>', 'E', '<|im_start|>', Undefined)"
    )
