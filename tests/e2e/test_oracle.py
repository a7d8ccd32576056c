"""The model tests are only as good as their fixtures. These check the fixtures, without running Sluice."""

import json
import re

import gguf
import k_quants
import numpy as np
import oracle
import pytest
import steering
import torch
from harness import data
from tiny_configs import CONFIGS, VARIANTS
from tiny_tokenizer import encode, prompt_of

PROMPT, TOKENS = encode(prompt_of(180)), encode(prompt_of(24))
MARGIN = 3


def rows(model):
    return oracle.expected_logits(model, PROMPT, TOKENS)


def usual_error(actual, expected):
    """A mistake must show in many rows, and not only in the few where it tips a choice of experts."""
    return np.quantile(oracle.row_errors(actual, expected), 0.75)


@pytest.mark.parametrize("name", VARIANTS)
def test_losing_any_vector_would_fail(saved, name):
    model = oracle.load(saved(name))
    truth = rows(model)
    vectors = [(key, p) for key, p in model.get_decoder().named_parameters() if p.ndim == 1]
    # One of each role is enough, since layers share their code.
    for key, vector in {re.sub(r"\d+", "", key): (key, p) for key, p in vectors}.values():
        kept = vector.data
        vector.data = torch.full_like(kept, round(kept.mean().item()))
        assert usual_error(rows(model), truth) > MARGIN * oracle.FLOAT_TOLERANCE, key
        vector.data = kept


def scaling(name, **changes):
    return {"rope_scaling": VARIANTS[name]["rope_scaling"] | changes}


MISTAKES = [
    ("llama", {"rope_theta": 510.0}),
    ("llama", {"rms_norm_eps": 1e-6}),
    ("llama-rope3", {"rope_scaling": None}),
    ("llama-rope3", scaling("llama-rope3", high_freq_factor=3.5)),
    ("mistral-window", {"sliding_window": 71}),
    ("qwen2", {"use_sliding_window": True}),
    ("qwen3-yarn", scaling("qwen3-yarn", attention_factor=1.0)),
    ("qwen3-yarn", scaling("qwen3-yarn", truncate=False)),
    ("qwen3_moe", {"norm_topk_prob": False}),
    ("qwen3_moe", {"num_experts_per_tok": 4}),
    ("granitemoe", {"attention_multiplier": 32**-0.5}),
    ("granitemoe", {"embedding_multiplier": 1.0}),
    ("granitemoe", {"residual_multiplier": 1.0}),
    ("granitemoe", {"logits_scaling": 1.0}),
    ("gemma3_text", {"sliding_window": 38}),
    ("gemma3_text", {"sliding_window_pattern": 6}),
    ("gemma3_text", {"rope_scaling": None}),
    ("gemma3_text", {"rope_local_base_freq": 3000}),
    ("gemma3_text", {"query_pre_attn_scalar": 64}),
    ("gemma3_text", {"hidden_activation": "silu"}),
    ("qwen3_5_text", {"rope_parameters": VARIANTS["qwen3_5_text"]["rope_parameters"] | {"rope_theta": 1e4}}),
]


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_misreading_a_setting_would_fail(checkpoint, saved, tmp_path, name, mistake):
    model = oracle.load(saved(name))
    wrong = oracle.load(checkpoint(name).edited(mistake).save(tmp_path / "model"))
    assert usual_error(rows(wrong), rows(model)) > MARGIN * oracle.FLOAT_TOLERANCE


def test_a_single_wrong_choice_of_experts_would_fail(saved):
    model = oracle.load(saved("qwen3_moe"))

    def error_after_swap(choose_row):
        choices = steering.WithSwaps(set())
        with steering.in_torch(choices):
            oracle.expected_logits(model, PROMPT[:1], [*PROMPT[1:], 0])
        with steering.in_torch(steering.WithSwaps({(0, int(choose_row(choices.gaps[0])))})):
            logits = oracle.expected_logits(model, PROMPT[:1], [*PROMPT[1:], 0])
        return oracle.peer_error(model, PROMPT, logits)

    assert error_after_swap(np.argmin) == 0
    assert error_after_swap(np.argmax) > MARGIN * oracle.FLOAT_TOLERANCE


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("llama-rope3", "Llama-3.3-70B-Instruct"),
        ("qwen2", "Qwen2.5-32B"),
        ("qwen3", "Qwen3-8B"),
        ("qwen3_moe", "Qwen3-30B-A3B"),
        ("gemma3_text", "gemma-3-1b-it"),
        ("qwen3_5_text", "Qwen3.5-27B"),
    ],
)
def test_configs_use_published_keys(name, published):
    real = json.loads(data(f"configs/{published}.json").read_text())
    real |= real.get("text_config", {})
    assert set(CONFIGS[name]) - set(real) <= {"bos_token_id"}


@pytest.mark.parametrize(("name", "most"), [("Q4_K", 0.09), ("Q5_K", 0.045), ("Q6_K", 0.02)])
def test_k_quants_decode_to_nearly_their_input(name, most):
    kind = gguf.GGMLQuantizationType[name]
    values = np.random.default_rng(0).standard_normal((8, 512), dtype=np.float32)
    assert (gguf.quants.dequantize(k_quants.quantize(values, kind), kind) - values).std() < most
