"""Tokenizers that are damaged, or need something that is not implemented, are refused in one line."""

import pytest
from harness import failure
from tokenizer_support import tokenize, write_checkpoint, write_gguf

MODEL = {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]}
GGUF = {
    "model": "gpt2",
    "pre": "gpt-2",
    "tokens": ["a", "b", "ab"],
    "token_type": [1, 1, 1],
    "merges": ["a b"],
}
BYTE_LEVEL = {"type": "ByteLevel"}


def split(pattern):
    return {"pre_tokenizer": {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}}


def model(**changes):
    return {"model": MODEL | changes}


def added(*pairs):
    return {"added_tokens": [{"id": number, "content": content} for number, content in pairs]}


def normalizers(step, count):
    return {"normalizer": {"type": "Sequence", "normalizers": [step] * count}}


JSON_CASES = [
    (model(type="Unigram"), "Unigram"),
    (model(dropout=0.1), "dropout"),
    (model(continuing_subword_prefix="##"), "continuing_subword_prefix"),
    (model(end_of_word_suffix="</w>"), "end_of_word_suffix"),
    ({"normalizer": {"type": "Precompiled"}}, "Precompiled"),
    ({"pre_tokenizer": {"type": "UnicodeScripts"}}, "UnicodeScripts"),
    ({"decoder": {"type": "WordPiece"}}, "WordPiece"),
    ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTE_LEVEL] * 2}}, "second ByteLevel"),
    ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits"}] * 99}}, "more than"),
    ({"pre_tokenizer": {"type": "Metaspace", "replacement": "ab"}}, "replacement"),
    (normalizers({"type": "NFC"}, 99), "more than"),
    (normalizers({"type": "Replace", "pattern": {"String": "a"}, "content": "a" * 99}, 9), "times as long"),
    (normalizers({"type": "Prepend", "prepend": "a" * 2000}, 1), "times as long"),
    (normalizers(None, 1), "type"),
    (split(r"[a&&b]"), "&&"),
    (split(r"\h"), r"\h"),
    (split(r"a{2}+"), "{2}+"),
    (split(r"(?i:ss)"), "ss"),
    (split(r"(?m:.)"), "(?m"),
    (split(r"(a"), "parenthesis"),
    (split(r"(a|aa)+(?!a)\d"), "too much time"),
    (model(merges=[["a", "c"]]), "missing"),
    (model(merges=[["b", "a"]]), "missing"),
    (model(merges=[["a"]]), "not a pair"),
    (model(merges=[["a", "b", "a"]]), "not a pair"),
    (model(merges=["ab"]), "not a pair"),
    (model(merges=[["a", "b"], *["a b"] * 9]), "not a pair"),
    (model(merges=[7]), "string"),
    (model(merges=None), "merges"),
    (model(vocab={"a": 0, "b": 0}), "two tokens have the id 0"),
    (model(vocab={"a": -1}), "out of range"),
    (model(vocab={"a": 2**31}), "out of range"),
    (model(vocab={"a": 2**70}), "out of range"),
    (model(vocab={"a" * 70000: 0}), "too long"),
    (model(vocab={}), "no tokens"),
    (model(vocab=[]), "vocab"),
    (model(unk_token="?"), "unk_token"),
    (added((1, "<x>")), "cannot have the id 1"),
    (added((3, "<x>"), (3, "<y>")), "cannot have the id 3"),
    (added((2**40, "<x>")), "cannot have the id"),
    (added((3, "x" * 2000)), "added token"),
    ({"added_tokens": [7]}, "added token"),
    ({"model": None}, "model"),
]
GGUF_CASES = [
    ({"pre": "qwen"}, '"qwen"'),
    ({"pre": None}, "tokenizer.ggml.pre"),
    ({"model": "t5"}, '"t5"'),
    ({"normalizer.lowercase": True}, "normalizer.lowercase"),
    ({"metaspace.prepend_scheme": "first"}, "prepend_scheme"),
    ({"model": "llama", "metaspace.prepend_scheme": "last"}, '"last"'),
    ({"model": None}, "no tokenizer"),
    ({"tokens": None}, "0 tokens"),
    ({"tokens": [1, 2, 3]}, "tokens"),
    ({"tokens": ["a", "b", "a"]}, "both"),
    ({"token_type": [1, 1]}, "2 token types for 3"),
    ({"token_type": [1, 1, 99]}, "unknown type"),
    ({"merges": ["a c"]}, "missing"),
    ({"merges": [""]}, "not a pair"),
    ({"merges": None}, "no merges"),
    ({"bos_token_id": 3}, "out of range"),
    ({"eos_token_id": -2}, "out of range"),
    ({"eos_token_id": "b"}, "not a number"),
    ({"model": "llama", "scores": [0.0]}, "1 scores for 3"),
    ({"model": "llama", "scores": [0.0, 0.0, float("nan")]}, "not a number"),
]


def refusal(path):
    """The error line without the path, where the test's own name could match."""
    return failure("tokenize", path, stdin="a" * 60).replace(str(path), "")


@pytest.mark.parametrize(("changes", "words"), JSON_CASES)
def test_tokenizer_json(changes, words, tmp_path):
    assert words in refusal(write_checkpoint(tmp_path, model() | changes))


@pytest.mark.parametrize(("changes", "words"), GGUF_CASES)
def test_gguf(changes, words, tmp_path):
    assert words in refusal(write_gguf(tmp_path, GGUF | changes))


def test_missing_tokenizer_json(tmp_path):
    (write_checkpoint(tmp_path, "") / "tokenizer.json").unlink()
    assert "no tokenizer.json" in refusal(tmp_path)


def test_a_merge_that_is_repeated_loads_in_linear_time(tmp_path):
    path = write_checkpoint(tmp_path, model(merges=["a b"] * 400_000))
    assert tokenize(path, "abb", timeout=20) == [2, 1]
