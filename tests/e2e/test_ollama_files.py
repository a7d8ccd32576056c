"""A GGUF file in Ollama's conventions gives the same results as one in llama.cpp's.

The differences are those that Ollama's own loader undoes, in llama/compat/llama-ollama-compat.cpp.
"""

import numpy as np
import pytest
from checkpoints import random_checkpoint
from generation import SAMPLED, generate
from gguf_edits import edited_gguf, logits_of
from test_pack_tokenizers import MARKS, sentencepiece
from test_tokenizer_presets import PRESETS
from tiny_configs import CONFIGS
from tokenizer_support import (
    assert_agrees,
    gguf_fields,
    isolate,
    random_text,
    small,
    tokenize,
    write_gguf,
)

PRE = "tokenizer.ggml.pre"
TOWERS = {
    name: [1, 2] for name in ("v.blk.0.attn_q.weight", "mm.input_projection.weight", "a.conv1d.0.weight")
}
UNSCALED = {".rope.scaling.type": None, ".rope.scaling.factor": None}
LATENT_NAMES = {"ffn_latent_down": "ffn_latent_in", "ffn_latent_up": "ffn_latent_out"}
QWEN3_5 = {
    "renames": {r"ssm_dt\.bias": "ssm_dt"},
    "tensors": TOWERS | {"mtp.layers.0.attn_q.weight": [1]},
}
QWEN3_5_KEYS = {
    ".attention.head_count_kv": [0, 0, 0, 2],
    ".rope.dimension_sections": [3, 3, 2],
    ".ssm.v_head_reordered": True,
}

# The model, its keys in llama.cpp's form, and the edits that give Ollama's.
FORMS = {
    "gemma3:4b": (
        "gemma3-1b",
        {},
        {"keys": UNSCALED | {".context_length": 131072}, "tensors": TOWERS},
    ),
    "gemma3:1b": (
        "gemma3-1b",
        UNSCALED,
        {
            "keys": UNSCALED
            | {".rope.freq_base": None, ".rope.global.freq_base": 3000.0, ".final_logit_softcapping": 30.0}
            | {".rope.freq_base_swa": None, ".rope.local.freq_base": 200.0}
        },
    ),
    "gemma4:26b": (
        "gemma4",
        {},
        {"renames": {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"}, "tensors": TOWERS},
    ),
    "qwen3.5:9b": ("qwen3_5-square", {}, QWEN3_5 | {"keys": QWEN3_5_KEYS}),
    "qwen3.5:35b": ("qwen3_5_moe", {}, QWEN3_5 | {"keys": QWEN3_5_KEYS | {".feed_forward_length": 0}}),
    "qwen3:30b": (
        "qwen3_moe",
        {".expert_weights_norm": False},
        {"keys": {".expert_weights_norm": None, ".norm_top_k_prob": False}},
    ),
    "nemotron-3-super": (
        "nemotron_h-latent",
        {},
        {"keys": {".moe_latent_size": None}, "renames": LATENT_NAMES},
    ),
    "nemotron3": ("nemotron_h-moe", {}, {"architecture": "nemotron_h_omni", "tensors": TOWERS}),
    "lfm2": (
        "lfm2",
        {PRE: "lfm2", ".feed_forward_length": 160},
        {
            "keys": {PRE: "default", ".feed_forward_length": 200},
            "renames": {"token_embd_norm": "output_norm"},
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        {PRE: "gpt-4o"},
        {
            "architecture": "gptoss",
            "keys": {PRE: "default", ".rope.scaling.type": None, ".expert_feed_forward_length": None},
            "renames": {
                "attn_output": "attn_out",
                r"sinks\.weight": "sinks",
                "post_attention_norm": "ffn_norm",
            },
        },
    ),
    "glm-4.7-flash": (
        "glm4_moe_lite",
        {PRE: "glm4"},
        {
            "architecture": "glm4moelite",
            "keys": {
                ".attention.head_count_kv": 4,
                ".attention.key_length": 48,
                ".attention.value_length": 64,
            }
            | {".attention.key_length_mla": 80, ".attention.value_length_mla": 64},
        },
    ),
}


@pytest.mark.parametrize("tag", FORMS)
def test_logits_and_tokens_match_the_llama_cpp_form(checkpoint, tmp_path, tag):
    name, usual_keys, edits = FORMS[tag]
    usual = edited_gguf(checkpoint(name), tmp_path / "usual.gguf", usual_keys)
    theirs = edited_gguf(checkpoint(name), tmp_path / "theirs.gguf", **edits)
    assert np.array_equal(logits_of(theirs), logits_of(usual))
    text = "It's 1234567 o'clock,\n\nthe gateKeeper's"
    assert tokenize(theirs, text) == tokenize(usual, text)


def test_an_early_gemma_3_is_recognized_by_its_layer_count(tmp_path):
    source = random_checkpoint(CONFIGS["gemma3-1b"] | {"hidden_size": 32, "num_hidden_layers": 34})
    theirs = edited_gguf(source, tmp_path / "theirs.gguf", UNSCALED, TOWERS)
    assert np.array_equal(logits_of(theirs), logits_of(edited_gguf(source, tmp_path / "usual.gguf")))


def test_gemma_3_in_llama_cpps_form_is_not_translated(checkpoint, tmp_path):
    def logits(name, keys):
        return logits_of(edited_gguf(checkpoint("gemma3-1b"), tmp_path / f"{name}.gguf", UNSCALED | keys))

    plain = logits("plain", {})
    assert np.array_equal(logits("long", {".context_length": 131072}), plain)
    np.testing.assert_allclose(
        logits("capped", {".final_logit_softcapping": 30.0}), 30 * np.tanh(plain / 30), 1e-4, 1e-5
    )


def test_value_heads_that_were_not_reordered(checkpoint, saved, tmp_path, monkeypatch):
    monkeypatch.setattr("gguf_families._tiled", lambda config, name, tensor: tensor)
    path = edited_gguf(checkpoint("qwen3_5-square"), tmp_path / "a.gguf", {".ssm.v_head_reordered": False})
    np.testing.assert_allclose(logits_of(path), logits_of(saved("qwen3_5-square")), atol=2e-3)


def test_every_listed_eos_token_stops_a_reply(checkpoint, tmp_path):
    flags = ("--raw", "--prompt", "the gate", "--max-tokens", 6, *SAMPLED)
    tokens = generate(edited_gguf(checkpoint("llama"), tmp_path / "a.gguf"), *flags).tokens
    keys = {"tokenizer.ggml.eos_token_ids": [2, -1, 10**6, tokens[3]]}
    result = generate(edited_gguf(checkpoint("llama"), tmp_path / "b.gguf", keys), *flags)
    assert result.metrics["finish_reason"] == "end_of_text"
    assert result.tokens == tokens[: tokens.index(tokens[3]) + 1]


@pytest.mark.parametrize("architecture", ["gemma3", "gemma4"])
def test_gemma_gets_no_space_before_its_text(tmp_path, architecture):
    """Gemma 4's scores are the token ids, by which "ba" would merge before "ab"."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "ab", "ba"]
    oracle = sentencepiece({token: i for i, token in enumerate(tokens)}, [("a", "b"), ("b", "a")], MARKS)
    order = 1 if architecture == "gemma4" else -1
    scores = [float(order * token) for token in range(oracle.get_vocab_size())]
    fields = gguf_fields(oracle, model="llama", pre="gemma4" if architecture == "gemma4" else "default")
    path = write_gguf(tmp_path, fields | {"scores": scores, "bos_token_id": 1}, architecture)
    assert_agrees(path, oracle, ["aba b<s>a ba</s>\nab"])


@pytest.mark.parametrize("named", [{}, {"pre": "default"}])
def test_llama_3_with_no_name_for_its_pre_tokenizer(tmp_path, named):
    oracle = small(pre_tokenizer=isolate(*PRESETS["llama-bpe"]))
    oracle.model.ignore_merges = True
    fields = gguf_fields(oracle, **named)
    padding = [f"[PAD{i}]" for i in range(len(fields["tokens"]), 128001)]
    fields |= {"tokens": fields["tokens"] + padding, "token_type": fields["token_type"] + [5] * len(padding)}
    path, text = write_gguf(tmp_path, fields | {"bos_token_id": 128000}, "llama"), random_text(0, 2000)
    assert tokenize(path, text) == oracle.encode(text).ids
