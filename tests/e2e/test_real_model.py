"""Pretrained models, streamed under a budget smaller than they are, against transformers in float32.

SLUICE_TEST_FULL=1 runs every shared prompt, and two larger models too.
"""

import os

import numpy as np
import oracle
import pytest
from generation import generate, sanitized, shared_prompts
from harness import hub_model
from serving import CHAT, serve
from transformers import PreTrainedTokenizerFast

FULL = os.environ.get("SLUICE_TEST_FULL") == "1"
ONLY_IN_FULL = pytest.mark.skipif(not FULL, reason="SLUICE_TEST_FULL is not 1")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_a_sensible_answer():
    flags = ("--budget", "200M", "--temperature", 0, "--max-tokens", 40)
    result = generate(hub_model(SMOLLM2), "--prompt", "What is the capital of France?", *flags)
    assert "Paris" in result.text
    assert result.metrics["finish_reason"] == "end_of_text"


def test_a_served_conversation_resumes_after_its_reply():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(hub_model(SMOLLM2), "--budget", "200M") as server:
        first = server.reply(CHAT, {"messages": messages, "temperature": 0})
        messages += [first["choices"][0]["message"], {"role": "user", "content": "And of Italy?"}]
        second = server.reply(CHAT, {"messages": messages, "temperature": 0, "max_tokens": 20})
        assert sanitized() or server.metric("peak_rss_bytes") <= 200 << 20
    assert "Rome" in second["choices"][0]["message"]["content"]
    assert second["x_sluice"]["cached_tokens"] == first["usage"]["total_tokens"] - 1


@pytest.mark.parametrize(
    ("repo", "budget"),
    [
        (SMOLLM2, "200M"),
        pytest.param(GRANITE, "1G", marks=ONLY_IN_FULL),
        pytest.param(OLMO2, "2G", marks=ONLY_IN_FULL),
    ],
)
def test_logits_match_transformers(repo, budget, capsys):
    prompts = shared_prompts()[:: 1 if FULL else 20]
    folder = hub_model(repo)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    model, tokenizer = oracle.load(folder), PreTrainedTokenizerFast.from_pretrained(folder)

    agreed, divergences = [], []
    for prompt in prompts:
        flags = ("--budget", budget, "--temperature", 0, "--max-tokens", 40)
        result = generate(folder, "--prompt", prompt, *flags)
        turns = [{"role": "user", "content": prompt}]
        assert result.prompt == tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        assert result.metrics["budget_bytes"] < size
        assert result.metrics["decode_bytes_read"] > 0
        assert sanitized() or result.metrics["peak_rss_bytes"] <= result.metrics["budget_bytes"]

        expected = oracle.expected_logits(model, result.prompt, result.tokens)
        agreed.extend(expected.argmax(axis=1) == result.logits.argmax(axis=1))
        divergences.extend(oracle.kl_divergences(expected, result.logits))

    with capsys.disabled():
        print(
            f"\n{repo}: {len(prompts)} prompts, {len(agreed)} positions, "
            f"same top token {np.mean(agreed):.2%}, mean KL {np.mean(divergences):.2e}"
        )
    assert np.mean(agreed) >= 0.99
    assert np.mean(divergences) < 1e-3
