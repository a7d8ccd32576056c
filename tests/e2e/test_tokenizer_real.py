"""Real vocabularies, against published vectors and the tokenizers package."""

import base64
import json

import gguf
import pytest
from harness import data, hub_model
from test_tokenizer_presets import QWEN2
from tokenizer_support import (
    assert_agrees,
    gguf_fields,
    isolate,
    random_text,
    sample_texts,
    tokenize,
    write_checkpoint,
    write_gguf,
)
from tokenizers import Tokenizer, models, normalizers

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("llama", "smollm"),
    "ibm-granite/granite-3.1-1b-a400m-instruct": ("granitemoe", "refact"),
    "openai-community/gpt2": ("gpt2", "gpt-2"),
}


def vectors(name):
    path = data(f"tokenizers/ggml-vocab-{name}.gguf")
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(texts) == 46
    return [(text, [int(word) for word in line.split()]) for text, line in zip(texts, lines, strict=True)]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_vectors(name):
    for text, expected in vectors(name):
        assert tokenize(data(f"tokenizers/ggml-vocab-{name}.gguf"), text) == expected, text


@pytest.fixture(scope="module")
def qwen():
    """Qwen's tokenizer from its ranks: every way to make a token from two others is a merge."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    alphabet = {byte: 256 + i for i, byte in enumerate(sorted(set(range(256)) - set(visible)))}
    lines = data("tokenizers/qwen.tiktoken").read_bytes().splitlines()
    tokens = [base64.b64decode(line.split()[0]).decode("latin-1").translate(alphabet) for line in lines]
    vocab = {token: rank for rank, token in enumerate(tokens)}
    merges = []
    for token in tokens:
        pairs = [
            (token[:i], token[i:]) for i in range(1, len(token)) if token[:i] in vocab and token[i:] in vocab
        ]
        merges += sorted(pairs, key=lambda pair: (vocab[pair[0]], vocab[pair[1]]))
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = isolate(QWEN2)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    return tokenizer


@pytest.mark.parametrize("form", ["json", "gguf"])
def test_qwen_vectors(qwen, form, tmp_path):
    model = (
        write_checkpoint(tmp_path, qwen)
        if form == "json"
        else write_gguf(tmp_path, gguf_fields(qwen, pre="qwen2"))
    )
    texts, expected = zip(*vectors("qwen2"), strict=True)
    separated = [token for ids in expected for token in [*ids, qwen.token_to_id("<|endoftext|>")]]
    assert tokenize(model, "<|endoftext|>".join(texts), "--control") == separated[:-1]
    assert_agrees(model, qwen, [random_text(1, 20000)])


@pytest.mark.parametrize("form", ["json", "gguf"])
@pytest.mark.parametrize("repo", MODELS)
def test_real_tokenizer(repo, form, tmp_path):
    source = hub_model(repo, ["tokenizer.json"]) / "tokenizer.json"
    oracle = Tokenizer.from_file(str(source))
    architecture, pre = MODELS[repo]
    if form == "json":
        model = write_checkpoint(tmp_path, source.read_text(encoding="utf-8"))
    else:
        model = write_gguf(tmp_path, gguf_fields(oracle, pre=pre), architecture)
    specials = [token.content for token in oracle.get_added_tokens_decoder().values()]
    assert_agrees(model, oracle, [random_text(1, 40000), *sample_texts(specials)])

    text = random_text(2, 2000, specials)
    oracle.encode_special_tokens = True
    assert tokenize(model, text) == oracle.encode(text, add_special_tokens=False).ids


def test_llama_2_as_tokenizer_json(tmp_path):
    """Scores become merges as in transformers' conversion, and the vectors still hold."""
    path = data("tokenizers/ggml-vocab-llama-spm.gguf")
    fields = gguf.GGUFReader(path).fields
    tokens, scores = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "scores"))
    vocab = {token: i for i, token in enumerate(tokens)}
    pairs = [(t[:i], t[i:]) for t in tokens for i in range(1, len(t)) if t[:i] in vocab and t[i:] in vocab]
    pairs.sort(key=lambda pair: -scores[vocab["".join(pair)]])
    oracle = Tokenizer(models.BPE(vocab, pairs, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    oracle.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    oracle.add_special_tokens(["<unk>", "<s>", "</s>"])
    model = write_checkpoint(tmp_path, json.loads(oracle.to_str()))

    texts, expected = zip(*vectors("llama-spm"), strict=True)
    assert tokenize(model, "</s>".join(texts), "--control") == [t for ids in expected for t in [*ids, 2]][:-1]
    for form in (model, path):
        assert_agrees(form, oracle, sample_texts(["<s>", "</s>", "<0x41>"]))


def test_phi_3_strips_after_its_tokens():
    model = data("tokenizers/ggml-vocab-phi-3.gguf")
    assert tokenize(model, "<|user|>\n hi", "--control", "--bos") == [1, 32010, *tokenize(model, "hi")]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm"])
@pytest.mark.parametrize("unit", ["a", " ", "7"])
def test_a_megabyte_of_one_character(name, unit):
    """A long run repeats the tokens of a short one, and does not take quadratic time."""
    model = data(f"tokenizers/ggml-vocab-{name}.gguf")
    short, double, long = (tokenize(model, unit * length, timeout=30) for length in (256, 512, 1 << 20))
    assert set(long) == set(short)
    assert len(long) == len(short) + (len(double) - len(short)) * 4095
