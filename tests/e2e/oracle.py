"""What the logits should be: transformers in float32."""

import inspect
import json

import numpy as np
import torch
from checkpoints import model_class
from transformers import AttentionInterface, AttentionMaskInterface

# Keys and values are cached in 16 bits, which moves a row by about a thousandth of its size.
FLOAT_TOLERANCE = 4e-3
# What is left when the oracle rounds them too.
HALF_CACHE_TOLERANCE = 5e-4
# Products with quantized weights also round activations to 8 bits. On these models llama.cpp is off by 4e-2.
QUANTIZED_TOLERANCE = 6e-2


def halves(*tensors):
    return [tensor.half().float() for tensor in tensors]


def attend_to_halves(module, query, key, value, *arguments, **options):
    rounded = (key, value) if hasattr(module, "expand_kv") else halves(key, value)
    return inspect.getmodule(module).eager_attention_forward(module, query, *rounded, *arguments, **options)


AttentionInterface.register("half_cache", attend_to_halves)
AttentionMaskInterface.register("half_cache", AttentionMaskInterface()["eager"])


def load(folder, half_cache=False):
    """With `half_cache`, keys and values are rounded to 16 bits, so near ties of experts fall alike."""
    config = json.loads((folder / "config.json").read_text())
    model, report = model_class(config).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="half_cache" if half_cache else "eager",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    # Latent attention caches what its keys and values are made from.
    for module in model.modules():
        if half_cache and hasattr(module, "expand_kv"):
            module.expand_kv = lambda *latents, expand=module.expand_kv: expand(*halves(*latents))
    return model


def expected_logits(model, prompt, tokens):
    """The row from which each of `tokens` was picked."""
    with torch.inference_mode():
        ids = torch.tensor([prompt + tokens[:-1]])
        return model(ids, use_cache=False, logits_to_keep=len(tokens)).logits[0].numpy()


def row_error(actual, expected, experts):
    """The worst row's error, as a share of that row's size.

    Where two experts nearly tie, rounding rightly picks either and the row jumps. So a model with experts is
    excused its worst quarter of rows.
    """
    assert actual.shape == expected.shape
    assert np.isfinite(actual).all()
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.quantile(errors, 0.75 if experts else 1))


def error(model, actual, expected):
    return row_error(actual, expected, any(name.endswith("experts") for name, _ in model.named_modules()))


def kl_divergences(expected, actual):
    p, q = (torch.tensor(rows, dtype=torch.float64).log_softmax(-1) for rows in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).numpy()
