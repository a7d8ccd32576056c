#!/usr/bin/env python3
"""Time transformers' eager loop in bf16 on the stand-ins' shapes, all on the GPU, as a baseline."""

import time
from typing import Any

import torch
import transformers
from standin import SHAPES


def random_model(name: str) -> Any:
    shape = SHAPES[name][1]
    settings = {
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden_size,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
    }
    if shape.experts:
        config = transformers.Qwen3MoeConfig(
            **settings,
            moe_intermediate_size=shape.intermediate_size,
            num_experts=shape.experts,
            num_experts_per_tok=shape.active,
        )
    else:
        config = transformers.Qwen3Config(**settings, intermediate_size=shape.intermediate_size)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def rates(model: Any, words: int, tokens: int) -> tuple[float, float]:
    """Returns the tokens a second of the prefill and of greedy decoding."""
    ids, cache, times = torch.arange(words, device="cuda")[None], None, [time.perf_counter()]
    for _ in range(1 + tokens):
        result = model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1)
        ids, cache = result.logits.argmax(-1), result.past_key_values
        ids.item()
        times.append(time.perf_counter())
    return words / (times[1] - times[0]), tokens / (times[-1] - times[1])


def main() -> None:
    for name, words in (("qwen3-30b-a3b", 512), ("qwen3-32b", 16)):
        model = random_model(name)
        with torch.inference_mode():
            # Each is timed twice, and the second, warm run counts.
            decode = [rates(model, words, 32)[1] for _ in range(2)][1]
            prefill = [rates(model, 4096, 1)[0] for _ in range(2)][1]
        held = torch.cuda.memory_allocated() / 2**30
        print(f"PyTorch, {name}, {held:.0f} GiB: decode {decode:.3g}, prefill of 4,096 {prefill:.0f} tok/s")
        del model
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
