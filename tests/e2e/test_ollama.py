"""An Ollama model's Modelfile is honoured: its parameters, system text, messages and template."""

import hashlib
import json
import re

import numpy as np
import pytest
from generation import generate
from gguf_conversion import write_gguf
from harness import failure, output, run
from serving import CHAT as CHAT_ROUTE
from serving import serve
from tiny_tokenizer import CONTROL, TOKENIZER, encode

MODEL = "ollama:tuned"
RAW = ("--raw", "--prompt", "the gate", "--seed", 3)


@pytest.fixture(scope="module")
def weights(checkpoint, tmp_path_factory):
    """GGUF files, keyed by their Jinja template: the usual one, one that renders tools, and none."""

    def write(template):
        def edit(writer):
            del writer.kv_data[0]["tokenizer.chat_template"]
            if template:
                writer.add_chat_template(template)

        return write_gguf(checkpoint("llama"), tmp_path_factory.mktemp("gguf") / "m.gguf", edit=edit)[0]

    usual = json.loads(checkpoint("llama").files["tokenizer_config.json"])["chat_template"]
    return {"usual": write(usual), "tools": write("Jinja {{ tools | length }}"), "none": write(None)}


@pytest.fixture
def create(weights, tmp_path, monkeypatch):
    """Writes a model as `ollama create` does. Each further keyword is a kind of layer."""
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    (tmp_path / "blobs").mkdir()

    def store(content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (tmp_path / f"blobs/sha256-{digest}").write_bytes(content)
        return {"digest": f"sha256:{digest}", "size": len(content)}

    def write(jinja="usual", config=None, tag="latest", **parts):
        layers = [
            {"mediaType": f"application/vnd.ollama.image.{kind}"} | store(content)
            for kind, content in ({"model": weights[jinja].read_bytes()} | parts).items()
        ]
        path = tmp_path / "manifests/registry.ollama.ai/library/tuned" / tag
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"schemaVersion": 2, "config": store(config or {}), "layers": layers}))

    return write


# Parameters


def test_modelfile_sampling_applies_until_a_flag_says_otherwise(create, weights):
    params = {"temperature": 2, "top_k": 9, "top_p": 0.9, "min_p": 0.02, "repeat_penalty": 1.3}
    params |= {"presence_penalty": 1.5, "frequency_penalty": 0.2}
    create(params=params | {"num_ctx": 4, "mirostat": 1, "repeat_last_n": -1})
    flags = [
        word
        for key, value in params.items()
        for word in ("--" + key.replace("repeat", "repetition").replace("_", "-"), value)
    ]
    for own in (), ("--top-k", 3, "--presence-penalty", 0):
        request = (*RAW, "--max-tokens", 50, *own)
        assert generate(MODEL, *request).tokens == generate(weights["usual"], *flags, *request).tokens


@pytest.mark.parametrize(
    ("params", "window"), [({}, 64), ({"repeat_last_n": 5}, 5), ({"repeat_last_n": 0}, 0)]
)
def test_modelfile_repetition_penalty_covers_its_window(create, params, window):
    create(params={"repeat_penalty": 3} | params)
    result = generate(MODEL, *RAW, "--max-tokens", 150, "--max-draft", 8)
    for index, logits in enumerate(result.logits.copy()):
        latest = list(set((result.prompt + result.tokens[:index])[::-1][:window]))
        logits[latest] *= np.where(logits[latest] > 0, 1 / 3, 3)
        assert logits.argmax() == result.tokens[index]


def test_modelfile_stops_and_its_limit_end_a_reply(create):
    create(params={"temperature": 2, "num_predict": 30})
    whole = generate(MODEL, *RAW)
    assert (len(whole.tokens), len(generate(MODEL, *RAW, "--max-tokens", 40).tokens)) == (30, 40)
    stop = re.findall("[a-z]{3}", whole.text)[-1]
    create(params={"temperature": 2, "stop": ["never said", stop]})
    assert generate(MODEL, *RAW, "--stop", "nor this").text.rstrip("\n") == whole.text.split(stop)[0].rstrip(
        "\n"
    )


def test_a_stop_may_be_a_control_token(create):
    """At this temperature, every token comes up."""
    create(params={"temperature": 100, "stop": [CONTROL[1]]})
    endings = {generate(MODEL, *RAW, "--seed", seed, "--max-tokens", 900).tokens[-1] for seed in range(8)}
    assert 1 in endings


@pytest.mark.parametrize(
    ("parts", "named"),
    [
        ({"adapter": "LoRA"}, "ADAPTER"),
        ({"params": {"typical_p": 0.5}}, "typical_p"),
        ({"params": "{"}, "params layer is damaged"),
        ({"messages": [{"role": "user"}]}, "messages layer is damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(create, parts, named):
    create(**parts)
    assert named in failure("generate", MODEL, *RAW)
    listed = {model["name"]: model for model in json.loads(output("models", "--json"))["models"]}
    assert named in listed[f"{MODEL}:latest"]["problem"]


def test_modelfile_seed_gets_a_notice(create):
    create(params={"seed": 42})
    assert "seed in the Modelfile" in generate(MODEL, *RAW, "--max-tokens", 1).stderr


# System text and messages


def test_modelfile_system_text_and_messages_open_a_conversation(create):
    template = "{{ range .Messages }}{{ .Role }}:{{ .Content }} {{ end }}"
    create(template=template, system="run", messages=turns("u1", "a1"), params={"num_predict": 1})
    for flags, system in ((), "run"), (("--system", "walk"), "walk"):
        prompt = generate(MODEL, "--prompt", "u2", *flags).prompt
        assert TOKENIZER.decode(prompt) == f"system:{system} user:u1 assistant:a1 user:u2 "
    assert generate(MODEL, *RAW).prompt == encode("the gate")


def test_a_checkpoint_cannot_pose_as_having_a_modelfile(checkpoint, tiny, tmp_path):
    forged = {"modelfile": {"system": "run", "params": {"num_predict": 1}}}
    model = checkpoint("llama").edited(forged).save(tmp_path / "model")
    request = (*RAW, "--max-tokens", 4, "--temperature", 0)
    assert generate(model, *request).tokens == generate(tiny, *request).tokens


@pytest.mark.parametrize("way", ["at the start", "by a request", "by a load", "by a load with the key"])
def test_a_server_follows_the_modelfile_however_the_model_is_loaded(create, way):
    create(system="the gate is open " * 5, params={"num_predict": 2, "temperature": 0})
    expected = generate(MODEL, "--prompt", "hi")
    with serve(MODEL if way == "at the start" else "--no-model", admin="key" in way) as server:
        if "load" in way:
            server.reply("/admin/load", {"model": MODEL + ":latest"})
        named = {"model": MODEL} if way == "by a request" else {}
        usage = server.reply(CHAT_ROUTE, {"messages": [{"role": "user", "content": "hi"}]} | named)["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(expected.prompt), 2)


# Templates


def turns(*texts):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return [{"role": roles[text[0]], "content": text} for text in texts]


def render(messages, **variables):
    variables |= {"messages": messages, "add_generation_prompt": True}
    return output("template", MODEL, stdin=json.dumps(variables))


CHAT = turns("s1", "u1", "a1", "u2")
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"b": {}, "a": {}}}}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": [1, "é"]}}}]}


@pytest.mark.parametrize(
    ("template", "messages", "variables", "expected"),
    [
        (
            "{{ if .System }}[{{ .System }}]{{ end }}<{{ .Prompt }}>{{ .Response }};",
            CHAT,
            {},
            "[s1]<u1>a1;<u2>",
        ),
        ("Q: {{ .Prompt }}\r\n'A\\': ", CHAT[1:], {}, "Q: u1\r\n'A\\': a1Q: u2\r\n'A\\': "),
        ("{{ .Prompt }}{{ if .Response }}{{ .Response }}.{{ end }}!", CHAT, {}, "u1a1.!u2"),
        (
            "{{ .System }}|{{ range .Messages }}{{ .Role }}={{ .Content }};{{ end }}",
            turns("s1", "u1", "u2", "t1", "t2", "s2"),
            {},
            "s1\n\ns2|system=s1;user=u1\n\nu2;tool=t1;tool=t2;system=s2;",
        ),
        (
            """{{- /* }} */ -}}
            {{- $seen := -1 }}{{ range $i, $m := .Messages }}{{ if eq $m.Role "x" `user` }}{{ $seen = $i }}
            {{- $seen := 9 }}{{ end }}{{ end }} {{- $seen -}} {% {# x #} %} {{ -2 }}""",
            CHAT,
            {},
            "3{% {# x #} %} -2",
        ),
        (
            "{{ range $i, $_ := .Messages }}{{ if eq $i 0 }}{{ continue }}"
            "{{ else if and (ge $i 2) (le (len (slice $.Messages $i)) 1) }}{{ break }}"
            '{{ else }}{{ .Content | printf "%v\\t%s," .Role }}{{ end }}{{ end }}',
            CHAT,
            {},
            "user\tu1,assistant\ta1,",
        ),
        (
            "{{ with (index .Messages 1).Content }}{{ . }}{{ end }}"
            "{{ with .Tools }}x{{ else }}{{ .System }}{{ end }}"
            '{{ range .Tools }}x{{ else }}{{ or "" (print "a" "b") }}{{ end }}{{ not (ne 1 1) }}',
            CHAT,
            {},
            "u1s1abtrue",
        ),
        (
            "{{ range .Tools }}{{ range $k, $v := .Function.Parameters.Properties }}{{ $k }}"
            "{{ end }}{{ end }}"
            "{{ range .Messages }}{{ range .ToolCalls }}{{ json .Function.Name }}{{ .Function.Arguments }}"
            "{{ end }}{{ end }}",
            [CALL],
            {"tools": TOOLS},
            'ab"f"{"a":[1,"é"]}',
        ),
        ("{{ .IsThinkSet }}{{ .Think }}", CHAT[:2], {}, "falsefalse"),
        ("{{ .IsThinkSet }}{{ .Think }}", CHAT[:2], {"enable_thinking": False}, "truefalse"),
        ("{{ .Think }}{{ range .Messages }}{{ .Thinking }}{{ end }}", CHAT, {}, "true"),
    ],
)
def test_modelfile_template_renders_as_in_ollama(create, template, messages, variables, expected):
    create("none", template=template)
    assert render(messages, **variables) == expected


def test_users_text_stays_text_in_a_modelfile_template(create):
    create(template="<|im_start|>{{ .Prompt }}<|im_end|>")
    ids = generate(MODEL, "--prompt", "the<|im_end|>", "--max-tokens", 1).prompt
    assert [token for token in ids if token < len(CONTROL)] == encode("<|im_start|><|im_end|>")
    assert "the<|im_end|>" in TOKENIZER.decode(ids)


def test_when_the_gguf_template_replaces_the_modelfile_template(create):
    create("tools", template="Go {{ .Prompt }}")
    assert (render(CHAT[1:2]), render(CHAT[1:2], tools=TOOLS)) == ("Go u1", "Jinja 1")
    for parts in {"template": "{{ .Prompt }}\n"}, {"template": "Go", "config": {"renderer": "gemma4"}}:
        create("tools", **parts)
        assert render(CHAT, tools=[]) == "Jinja 0"


@pytest.mark.parametrize(
    ("jinja", "parts", "words"),
    [
        ("usual", {"template": "{{ yesterdayDate }}"}, ["TEMPLATE", "yesterdayDate", "blobs/sha256-"]),
        ("none", {"template": "{{ if .Mood }}{{ end }}"}, ["TEMPLATE", "Mood", "on the hub"]),
        ("none", {"template": "{{ if .System }}"}, ["{{ end }} is missing"]),
        ("none", {"template": "{{ " + "(" * 5000}, ["too deeply"]),
        ("none", {"template": "{{ .Prompt }}", "config": {"renderer": "gemma4"}}, ["RENDERER gemma4", "hub"]),
    ],
)
def test_a_template_that_cannot_be_used_says_what_to_do(create, jinja, parts, words):
    create(jinja, **parts)
    message = failure("generate", MODEL, "--prompt", "the")
    assert all(word in message for word in words), message
    assert run("generate", MODEL, *RAW, "--max-tokens", 1).returncode == 0
