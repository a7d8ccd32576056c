"""A model that says what a test needs. Each token alone decides the next, and a script is a chain of them.

The template ends the prompt with a cue for a script: the one that the user last named, as in "@weather",
or "done" after a tool's result.
"""

import itertools
import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

END = "<|im_end|>"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


HELLO = "Hello there, how are you?"
PATCH = "*** Begin Patch\n*** Add File: gate.txt\n+open\n*** End Patch\n"
LONG_TEXT = "".join(f"line {n}\n" for n in range(40))
SCRIPTS = {
    "hello": HELLO,
    "done": "The tool has answered.",
    "think": "<think>\nLet me ponder.\n</think>\n\nForty-two.",
    "weather": "<think>\nI should look.\n</think>\n\nLooking it up.\n"
    + call("weather", city="Paris", days=2),
    "both": call("weather", city="Rome") + "\n" + call("clock"),
    "long": call("write", text=LONG_TEXT),
    "broken": '<tool_call>\n{"name": "weather", "arguments": {"city": Paris!}}\n</tool_call> sorry',
    "spaced": call("files__read", path="a.txt"),
    "patch": call("apply_patch", input=PATCH),
    "exec": call("exec_command", cmd="echo sluice-$((6 * 7))"),
    "bash": call("Bash", command="echo sluice-$((6 * 7))"),
    "bytes": [b"caf\xc3", b"\xa9 \xf0\x9f", b"\x8c\x8a\xff!"],
    "forever": [b" again", b" and", b" again"],
}
# What follows the words that tool_choice puts in the model's mouth, and those of a request's own.
CONTINUATIONS = {
    ":": ' {"city": "Oslo"}}\n</tool_call>',
    '"': 'clock", "arguments": {}}\n</tool_call>',
    "{": '"ok": true}',
}

TEMPLATE = """
{%- set ns = namespace(cue='hello') %}
{%- if tools %}<|im_start|>tools{{ '\\n' ~ tools | tojson }}<|im_end|>{% endif %}
{%- for m in messages %}
    {%- for cue in CUES if m.role == 'user' and '@' ~ cue in m.content %}{% set ns.cue = cue %}{% endfor %}
    {%- if m.role == 'tool' %}{% set ns.cue = 'done' %}{% endif %}
    {{- '<|im_start|>' ~ m.role ~ '\\n' }}
    {%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}
    {{- m.content }}
    {%- for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is false %}<think></think>{% endif %}
    {%- if reasoning_effort %}({{ reasoning_effort }}){% endif %}
    {%- for cue in CUES if cue == ns.cue %}<|{{ cue }}|>{% endfor %}
{%- endif %}""".replace("CUES", repr(list(SCRIPTS)))

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
ALPHABET = {b: chr(b) for b in PRINTABLE} | {
    b: chr(256 + i) for i, b in enumerate(sorted(set(range(256)) - set(PRINTABLE)))
}


def spelled(piece):
    return piece if isinstance(piece, str) else "".join(ALPHABET[byte] for byte in piece)


def chopped(text, taken):
    """Short pieces, none of which is a token yet."""
    pieces, rest = [], text.encode()
    while rest:
        free = (
            n for n in range(3, len(rest) + 1) if spelled(rest[:n]) not in taken and rest[:n] not in pieces
        )
        if size := next(free, 0):
            pieces.append(rest[:size])
        else:
            pieces[-1] += rest
        rest = rest[size:] if size else b""
    return pieces


def write_model(folder, scripts, template, control=(), settings=None, width=256):
    """Each script is text, or a list of bytes and control tokens. It follows the token that is its key."""
    control = list(
        dict.fromkeys(["<|begin|>", "<|im_start|>", END, *control, *(cue for cue in scripts if len(cue) > 1)])
    )
    tokens, following = [*control, *ALPHABET.values()], {}
    for cue, script in scripts.items():
        chain = [
            spelled(piece) for piece in (chopped(script, set(tokens)) if isinstance(script, str) else script)
        ]
        tokens += [token for token in dict.fromkeys(chain) if token not in tokens]
        following = dict(zip([cue, *chain], [*chain, END], strict=True)) | following
        following |= dict(itertools.pairwise(chain))
    ids = {token: i for i, token in enumerate(tokens)}
    embeddings = np.random.default_rng(0).choice(np.float32([-1, 1]), (len(tokens), width))
    head = np.zeros_like(embeddings)
    for token, successor in following.items():
        head[ids[successor]] += embeddings[ids[token]] / 4
    head[ids[END]] *= 0.7  # it has many predecessors, and so the most noise

    layer = {f"self_attn.{name}_proj": (32, width) for name in "qkv"} | {"self_attn.o_proj": (width, 32)}
    layer |= {"mlp.gate_proj": (32, width), "mlp.up_proj": (32, width), "mlp.down_proj": (width, 32)}
    layer |= {"input_layernorm": width, "post_attention_layernorm": width}
    tensors = {f"model.layers.0.{name}.weight": np.zeros(shape, np.float32) for name, shape in layer.items()}
    tensors |= {
        "model.embed_tokens.weight": embeddings,
        "lm_head.weight": head,
        "model.norm.weight": np.ones(width, np.float32),
    }
    config = {
        "model_type": "llama",
        "hidden_size": width,
        "intermediate_size": 32,
        "head_dim": 32,
        "vocab_size": len(tokens),
    }
    config |= {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 200_000,
    }

    tokenizer = Tokenizer(models.BPE(ids, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(control)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": "<|begin|>", "eos_token": END} | (settings or {}))
    )
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def write_usual_model(folder):
    return write_model(
        folder, {f"<|{cue}|>": script for cue, script in SCRIPTS.items()} | CONTINUATIONS, TEMPLATE
    )
