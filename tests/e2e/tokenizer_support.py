"""What the tokenizer tests share: texts, small tokenizers, and writing them in both formats."""

import functools
import json
import random

import gguf
import pytest
from harness import output
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

FRAGMENTS = [
    *["the", " the", "The", " quick", "HELLO", "camelCase", "ab", "aaa", "a", "b", "ing", "x_y", "-", "/"],
    *["'s", "'S", "'ſ", "'ll", "'RE", "'d", "’s", "'", "ß", "İ", "ǅ", "ʰ", "K"],
    *[" ", " ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", " \n ", "\v", "\f", "\x1c", "\0", "\x04"],
    *["\x85", "\xa0", "\xad", "\u180e", "\u200b", "\u200d", "\u2028", "\u3000", "\ufeff", "\ufffd", "▁"],
    *[
        "1",
        "23",
        "456",
        "78901",
        "٣",
        "²",
        "½",
        "Ⅷ",
        "３",
        ".",
        ",",
        "...",
        "!?",
        "$",
        "<",
        ">",
        "`",
        "(",
        "|",
    ],
    *["é", "e\u0301", "\u0323\u0307", "\u0307\u0323", "\u0338", "\u212b", "ﬁ", "ﷺ", "Ⓐ", "\u0958", "\u0344"],
    *[
        "한글",
        "\u1112\u1161",
        "\u11ab",
        "가\u11a7",
        "\u0b47\u0b3e",
        "中文",
        "々",
        "かな",
        "ｶﾞ",
        "。",
        "，",
        "…",
    ],
    *["привет", "Ωμέγα", "עברית", "नमस्ते", "ไทย", "🦙", "👩‍👩‍👧", "\U0001fae9", "\U00031350", "\U00010d40"],
]


def random_text(seed, count, extra=()):
    """Fragments that patterns and normal forms care about, among characters from all over Unicode."""
    rng = random.Random(seed)

    def fragment():
        draw = rng.random()
        if extra and draw < 0.2:
            return rng.choice(extra)
        if draw < 0.85:
            return rng.choice(FRAGMENTS)
        code = rng.randrange(rng.choice([0x80, 0x800, 0x3400, 0x10000, 0x20000, 0x110000]))
        return "" if 0xD800 <= code < 0xE000 else chr(code)

    return "".join(fragment() for _ in range(count))


def sample_texts(extra=()):
    """One long text, and short ones for what happens only at a text's edges."""
    return [random_text(0, 6000, extra), " a b ", "ab", *(random_text(s, 4, extra) for s in range(1, 4))]


def tokenize(model, text, *flags, **options):
    return [int(word) for word in output("tokenize", model, *flags, stdin=text, **options).split()]


def assert_agrees(model, oracle, texts):
    for text in texts:
        expected = oracle.encode(text, add_special_tokens=False).ids
        actual = tokenize(model, text, "--control")
        if actual != expected:
            pairs = enumerate(zip([*actual, -1], [*expected, -1], strict=False))
            at = next(i for i, (a, b) in pairs if a != b)
            ours, theirs = (
                [oracle.id_to_token(i) for i in ids[max(at - 4, 0) : at + 6]] for ids in (actual, expected)
            )
            pytest.fail(f"token {at} of {text[:40]!a} differs: {ours!a} against {theirs!a}")


def isolate(*patterns):
    """The pre-tokenizer of a byte-level model with these patterns."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])


@functools.cache
def trained(byte_level):
    """A small model whose merges cross every kind of boundary, so that a misplaced split shows."""
    tokenizer = Tokenizer(models.BPE())
    texts = [random_text(seed, 6) for seed in range(6000)]
    if byte_level:
        tokenizer.pre_tokenizer = isolate()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
        texts += texts[:1000]
        options = {"limit_alphabet": 150, "initial_alphabet": [" "], "special_tokens": ["<unk>"]}
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=3000, show_progress=False, **options))
    return tokenizer.to_str()


def small(byte_level=True, **parts):
    tokenizer = Tokenizer.from_str(trained(byte_level))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return tokenizer


def describe(tokenizer):
    return json.loads(tokenizer.to_str())


def write_checkpoint(folder, description, **files):
    """A checkpoint with one tensor, from a tokenizer, its JSON as a dictionary, or that as text."""
    if isinstance(description, Tokenizer):
        description = description.to_str()
    if not isinstance(description, str):
        description = json.dumps(description)
    (folder / "tokenizer.json").write_text(description, encoding="utf-8")
    for name, content in ({"config": {"model_type": "llama"}} | files).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    header = b'{"w":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'.ljust(56)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    return folder


def gguf_fields(tokenizer, **fields):
    """The "tokenizer.ggml." metadata that a converter writes for a tokenizer with merges."""
    tokens = [tokenizer.id_to_token(i) for i in range(tokenizer.get_vocab_size())]
    types = [gguf.TokenType.NORMAL.value] * len(tokens)
    for i, added in tokenizer.get_added_tokens_decoder().items():
        types[i] = (gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED).value
    merges = [" ".join(pair) for pair in describe(tokenizer)["model"]["merges"]]
    return {"model": "gpt2", "tokens": tokens, "token_type": types, "merges": merges} | fields


def write_gguf(folder, fields, architecture="llama"):
    writer = gguf.GGUFWriter(folder / "vocab.gguf", architecture)
    for name, value in fields.items():
        if value is not None:
            writer.add_key_value(f"tokenizer.ggml.{name}", value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return folder / "vocab.gguf"
