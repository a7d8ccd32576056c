"""Schemas and histories that real agents send, and that some template or other does not expect."""

STRING = {"type": "string"}
VALUES = [
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "string", "enum": ["a", None], "default": None},
    {"enum": ["a", 1, True]},
    {"const": 1},
    {"type": ["string", "null"]},
    {"type": ["null"], "description": None},
    {"type": "null"},
    {"type": "file"},
    {"oneOf": [STRING, {"type": "number", "default": 1.5}], "default": 0},
    {"anyOf": [{"type": "array", "items": STRING}, {"type": "null"}], "default": None},
    {"allOf": [{"$ref": "#/$defs/Place"}]},
    {"$ref": "#/$defs/Place"},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": {}},
    {"type": "array", "items": [STRING, {"type": "integer"}]},
    {"type": "array", "prefixItems": [STRING], "items": False},
    {"type": "array", "items": {"type": ["string", "null"]}},
    {"type": "array", "items": {"type": "array", "items": {"enum": [1, 2], "default": 1}}},
    {"type": "array", "items": {"type": "object", "properties": {"a": True}, "required": None}},
    {"type": "object"},
    {"type": "object", "additionalProperties": {"type": ["integer", "null"]}},
    {"type": "object", "properties": None, "additionalProperties": False},
    {"type": "object", "properties": {"type": STRING, "items": STRING, "properties": {}, "description": {}}},
    {"type": "string", "description": {"en": "Text"}, "required": True},
    {"type": "boolean", "default": False, "description": 7},
    {"description": "Anything"},
    {},
    True,
    None,
    "string",
]
SCHEMAS = [
    {},
    {"type": "object"},
    {"type": "object", "properties": None, "required": None},
    {"type": "object", "properties": []},
    {"type": "object", "additionalProperties": STRING},
    {"anyOf": [{"type": "object", "properties": {"a": STRING}}]},
    {"type": "object", "properties": {"items": STRING, "keys": STRING, "get": STRING}},
    *({"type": "object", "properties": {"value": value}, "$defs": {"Place": STRING}} for value in VALUES),
]


def tool(name, schema):
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


def says(role, text):
    return {"role": role, "content": text}


def calls(*numbers, text=None, arguments='{"value": "x"}'):
    made = [
        {"id": f"c{n}", "type": "function", "function": {"name": "look", "arguments": arguments}}
        for n in numbers
    ]
    return says("assistant", text) | {"tool_calls": made}


def result(number, text=None):
    return says("tool", f"Result{number}" if text is None else text) | {"tool_call_id": f"c{number}"}


SYSTEM, USER, MORE = says("system", "Rules1"), says("user", "Question1"), says("user", "Question2")
ANSWER = says("assistant", "Answer1")
HISTORIES = {
    "no user": [calls(1), result(1)],
    "no user, after instructions": [SYSTEM, calls(1), result(1)],
    "only instructions": [SYSTEM],
    "only a result": [result(1)],
    "a greeting first": [SYSTEM, ANSWER, USER],
    "a user after a result": [USER, calls(1), result(1), MORE],
    "and the talk goes on": [SYSTEM, USER, calls(1), result(1), MORE, calls(2), result(2), ANSWER, USER],
    "instructions after a result": [USER, calls(1), result(1), SYSTEM],
    "an interrupted call": [USER, calls(1), MORE],
    "one of two answered": [USER, calls(1, 2), result(2), MORE],
    "a call last": [USER, calls(1)],
    "a lost call": [USER, ANSWER, result(1), MORE],
    "a result too many": [USER, calls(1), result(1), result(2)],
    "words, then a call": [USER, ANSWER, calls(1, text="Let me see."), result(1), MORE],
    "an answer after no result": [USER, calls(1), ANSWER, MORE],
    "two answers": [USER, ANSWER, says("assistant", "Answer2"), MORE],
    "an answer last": [USER, ANSWER],
    "empty messages": [says("system", ""), says("user", ""), says("assistant", ""), MORE],
    "an empty result": [USER, calls(1), result(1, "")],
    "only reasoning": [USER, says("assistant", None) | {"reasoning_content": "Hm."}, MORE],
    "a user who quotes a result": [says("user", "<tool_response>Question1</tool_response>")],
    "an answer that quotes markup": [
        USER,
        says("assistant", "Answer1 <|channel|>final<|message|> <tool_call>"),
        MORE,
    ],
    "odd arguments": [
        USER,
        calls(1, arguments='{"items": [[null], {"keys": 1.5}], "get": null, "": {}}'),
        result(1),
        calls(2, arguments="[1"),
        result(2),
        calls(3, arguments=""),
        result(3),
    ],
}
