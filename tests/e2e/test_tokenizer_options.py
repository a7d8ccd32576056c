"""Each option of tokenizer.json on a small tokenizer, against the tokenizers package."""

import itertools
import json

import pytest
from tokenizer_support import (
    assert_agrees,
    describe,
    gguf_fields,
    isolate,
    random_text,
    sample_texts,
    small,
    tokenize,
    write_checkpoint,
    write_gguf,
)
from tokenizers import AddedToken, Regex, Tokenizer, models
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
FORMS = [norm.NFC, norm.NFD, norm.NFKC, norm.NFKD]
LLAMA_2 = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])

NORMALIZERS = [
    *(form() for form in FORMS),
    norm.Sequence([]),
    norm.Prepend("ab"),
    norm.Replace("a", ""),
    norm.Replace(Regex(r" {2,}"), "▁"),
    norm.Strip(),
    norm.Strip(left=False),
    norm.Sequence([norm.NFKC(), norm.Sequence([norm.Strip(right=False), LLAMA_2])]),
]
PRE_TOKENIZERS = [
    *(pre.Split(Regex(p), b, i) for p in (r"[ab ]|\d+", "a*") for b in BEHAVIORS for i in (False, True)),
    pre.Split(".", "merged_with_previous"),
    *(pre.Punctuation(behavior) for behavior in BEHAVIORS),
    pre.Digits(True),
    pre.Digits(False),
    pre.Whitespace(),
    pre.WhitespaceSplit(),
    pre.CharDelimiterSplit("é"),
]
PATTERNS = [
    r"\s+$",
    r"^.",
    r"\w+|\W",
    r"[\w']+",
    r"\b",
    r"a{,2}b|{",
    r"\u00e9|\x{4e2d}|\x41\v",
    r"\p{Han}+|\p{^L}\P{Greek}",
    r"\A..|.\z",
    r"(?=(\d{3})+(?!\d))",
    r"[]a[b-e]]+",
]
ADDED = ["<a>", "<a>b", "ab", "  ", "\n", "e\u0301", "the quick", "中"]


def check(tmp_path, oracle, extra=()):
    assert_agrees(write_checkpoint(tmp_path, oracle), oracle, sample_texts(extra))


def with_model(oracle, byte_tokens=(), **options):
    description = describe(oracle)
    vocab = description["model"]["vocab"]
    vocab |= {f"<0x{byte:02X}>": len(vocab) + i for i, byte in enumerate(byte_tokens)}
    description["model"] |= options
    return Tokenizer.from_str(json.dumps(description))


@pytest.mark.parametrize("normalizer", NORMALIZERS, ids=str)
def test_normalizer(normalizer, tmp_path):
    check(tmp_path, small(normalizer=normalizer))


@pytest.mark.parametrize("step", PRE_TOKENIZERS)
def test_pre_tokenizer(step, tmp_path):
    check(tmp_path, small(pre_tokenizer=pre.Sequence([step, isolate()])))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_pattern_syntax(pattern, tmp_path):
    check(tmp_path, small(pre_tokenizer=isolate(pattern)), ["{", "]", "A\v"])


@pytest.mark.parametrize(("prefix", "regex"), list(itertools.product([False, True], repeat=2)))
def test_byte_level_between_other_steps(prefix, regex, tmp_path):
    steps = [pre.Punctuation("contiguous"), pre.ByteLevel(prefix, use_regex=regex), pre.Digits()]
    check(tmp_path, small(pre_tokenizer=pre.Sequence(steps)))


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_metaspace(scheme, split, tmp_path):
    metaspace = pre.Metaspace(prepend_scheme=scheme, split=split)
    check(tmp_path, small(False, pre_tokenizer=metaspace), ["<unk>"])
    late = pre.Sequence([pre.Digits(), metaspace])
    oracle = small(False, pre_tokenizer=late, normalizer=norm.Sequence([norm.Strip(), norm.NFKC()]))
    assert_agrees(write_checkpoint(tmp_path, oracle), oracle, ["a1b", " a", "<unk>a", "½a", "\u0307\u0323a"])


@pytest.mark.parametrize("byte_tokens", [range(0), range(0xE0), range(256)], ids=str)
@pytest.mark.parametrize(
    "unknown", [{}, {"unk_token": "<unk>"}, {"unk_token": "<unk>", "fuse_unk": True}], ids=str
)
def test_unknown_characters(unknown, byte_tokens, tmp_path):
    oracle = small(False, pre_tokenizer=None, normalizer=LLAMA_2)
    check(tmp_path, with_model(oracle, byte_tokens, byte_fallback=bool(byte_tokens), **unknown))


def test_gemma(tmp_path):
    oracle = small(
        False, pre_tokenizer=pre.Split(" ", "merged_with_previous"), normalizer=norm.Replace(" ", "▁")
    )
    oracle = with_model(oracle, range(256), byte_fallback=True, unk_token="<unk>", fuse_unk=True)
    added = ["\n", "\n\n", "▁▁", "<table>"]
    oracle.add_tokens([AddedToken(content, normalized=False) for content in added])
    check(tmp_path, oracle, added)
    assert_agrees(write_gguf(tmp_path, gguf_fields(oracle, model="gemma4")), oracle, sample_texts(added))


def test_scores_without_a_space_prefix(tmp_path):
    """The best score merges first, the leftmost among equals, and user-defined pieces stay whole."""
    scores = {"<unk>": 0, "▁": -9, "a": -9, "b": -9, "ab": -2, "ba": -1, "aa": -3, "▁b": 1, "▁▁": -99}
    fields = {
        "model": "llama",
        "add_space_prefix": False,
        "tokens": list(scores),
        "scores": [float(score) for score in scores.values()],
        "token_type": [2, 1, 1, 1, 1, 1, 1, 1, 4],
    }
    tokens = tokenize(write_gguf(tmp_path, fields), "aba aaa ba  b??")
    assert [list(scores)[token] for token in tokens] == [
        "a",
        "ba",
        "▁",
        "aa",
        "a",
        "▁b",
        "a",
        "▁▁",
        "b",
        "<unk>",
    ]


@pytest.mark.parametrize("ignore", [False, True])
def test_ignore_merges(ignore, tmp_path):
    oracle = small(pre_tokenizer=pre.ByteLevel(False))
    check(tmp_path, with_model(oracle, ignore_merges=ignore, merges=describe(oracle)["model"]["merges"][:50]))


def test_merges_as_lines_with_repeats(tmp_path):
    description = describe(small())
    lines = [" ".join(pair) for pair in description["model"]["merges"]]
    description["model"]["merges"] = ["#version: 0.2", *lines, *lines[:300], *lines[:100]]
    oracle = Tokenizer.from_str(json.dumps(description))
    assert_agrees(write_checkpoint(tmp_path, description), oracle, sample_texts())


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)), ids=str)
def test_added_tokens(flags, tmp_path):
    options = dict(zip(["single_word", "lstrip", "rstrip", "normalized"], flags, strict=True))
    oracle = small(normalizer=norm.Sequence([norm.NFC(), norm.Prepend("a")]))
    # The tokenizers package panics on white space that strips both ways.
    contents = [c for c in ADDED if c.strip() or not (options["lstrip"] and options["rstrip"])]
    oracle.add_tokens([AddedToken(content, **options) for content in contents])
    oracle.add_special_tokens(["<b>"])
    check(tmp_path, oracle, [*ADDED, "<b>", "a"])


@pytest.mark.parametrize("form", ["json", "gguf"])
def test_literal_text_spells_only_ordinary_tokens(form, tmp_path):
    ordinary, markup = (
        ["   ", "quick brown", "<td>"],
        ["<think>", "</think>", "<tool_call>", "[INST]", "｜DSML｜"],
    )
    oracle, full = (small(pre_tokenizer=pre.ByteLevel(False)) for _ in range(2))
    oracle.add_tokens(ordinary)
    full.add_tokens(ordinary + markup)
    full.add_special_tokens(["<|im_end|>", "/nothink"])
    model = (
        write_checkpoint(tmp_path, full)
        if form == "json"
        else write_gguf(tmp_path, gguf_fields(full, pre="gpt-2"))
    )
    text = random_text(0, 2000, [*ordinary, *markup, "<|im_end|>", "/nothink"])
    assert tokenize(model, text) == oracle.encode(text).ids
    assert_agrees(model, full, [text])


@pytest.fixture(scope="module")
def every_character():
    """The assigned parts of every Unicode plane."""
    codes = [
        *range(0xD800),
        *range(0xF900, 0x20100),
        *range(0x2A600, 0x2EF00),
        *range(0x2F800, 0x33500),
        *range(0xE0000, 0xE0200),
    ]
    return [chr(code) for code in codes]


def bytes_only(**parts):
    oracle = Tokenizer(models.BPE({c: i for i, c in enumerate(pre.ByteLevel.alphabet())}, []))
    oracle.pre_tokenizer = isolate()
    for name, part in parts.items():
        setattr(oracle, name, part)
    return oracle


def test_every_character_has_its_category(every_character, tmp_path):
    """A normalizer replaces each character with a control code that names its class."""
    classes = [
        r"\s",
        *(rf"\p{{{name}}}" for name in ["Han", "Lu", "Ll", "Lt", "Lm", "Lo", "Mn", "M", "Nd", "N", "P", "S"]),
    ]
    steps = [norm.Replace(Regex(pattern), chr(0xE + i)) for i, pattern in enumerate(classes)]
    oracle = bytes_only(normalizer=norm.Sequence(steps))
    assert_agrees(write_checkpoint(tmp_path, oracle), oracle, ["".join(every_character)])


@pytest.mark.parametrize("step", [pre.Punctuation(), pre.Digits(True), pre.Whitespace()], ids=str)
def test_every_character_splits_alike(step, every_character, tmp_path):
    """ByteLevel puts a space before each word, which makes the splits visible."""
    oracle = bytes_only(pre_tokenizer=pre.Sequence([step, pre.ByteLevel(True, use_regex=False)]))
    assert_agrees(
        write_checkpoint(tmp_path, oracle), oracle, ["a".join(c for c in every_character if c < "\U00020000")]
    )


@pytest.mark.parametrize("form", [norm.NFC, norm.NFKD])
def test_every_character_normalizes_alike(form, every_character, tmp_path):
    """An accent follows each character, and is reordered if the character has a combining class."""
    oracle = bytes_only(normalizer=form())
    assert_agrees(
        write_checkpoint(tmp_path, oracle), oracle, ["\u0334".join(every_character) + "\U00011935\U00011930"]
    )
