"""Prompts, sampling and the ways that a generation ends."""

import json

import numpy as np
import pytest
from generation import SAMPLED, generate, smallest_budget
from gguf_conversion import write_gguf
from harness import failure, output
from tiny_tokenizer import CONTROL, TOKENIZER, encode, prompt_of

RAW = ("--raw", "--prompt", "the gate")


def line(text):
    return text if text.endswith("\n") else text + "\n"


def with_defaults(checkpoint, tmp_path, **defaults):
    files = {"generation_config.json": json.dumps(defaults)}
    return checkpoint("llama").edited(files=files).save(tmp_path / "model")


@pytest.fixture(scope="module")
def sample(tiny):
    return generate(tiny, *RAW, *SAMPLED, "--max-tokens", 300)


def test_text_is_the_tokens_decoded_in_whole_characters(sample):
    assert (len(sample.tokens), sample.metrics["finish_reason"]) == (300, "max_tokens")
    assert "\ufffd" in sample.text, "random bytes are often not UTF-8"
    assert sample.text == line(TOKENIZER.decode(sample.tokens))


def test_one_token(tiny, sample):
    assert generate(tiny, *RAW, *SAMPLED, "--max-tokens", 1).tokens == sample.tokens[:1]


def straddling(tokens):
    """Text that starts inside one token and ends with the next, and how many tokens it takes to see it."""
    pieces = [TOKENIZER.decode([token]) for token in tokens]
    for i in range(1, len(pieces)):
        stop = pieces[i - 1][-1:] + pieces[i]
        fresh = stop not in TOKENIZER.decode(tokens[:i])
        if len(pieces[i - 1]) > 1 and pieces[i] and stop.isascii() and stop.isprintable() and fresh:
            return stop, i + 1
    raise AssertionError("the sample has no such pair of tokens")


def test_a_stop_string_may_span_tokens(tiny, sample):
    stop, count = straddling(sample.tokens)
    result = generate(tiny, *RAW, *SAMPLED, "--stop", "never said", "--stop", stop, "--stop", "nor this")
    assert (result.tokens, result.metrics["finish_reason"]) == (sample.tokens[:count], "stop_string")
    assert result.text == line(sample.text[: sample.text.index(stop)])


def test_the_start_of_a_stop_string_is_released_at_the_end(tiny, sample):
    stop, count = straddling(sample.tokens)
    result = generate(tiny, *RAW, *SAMPLED, "--stop", stop + "never said", "--max-tokens", count)
    assert result.text == line(TOKENIZER.decode(sample.tokens[:count]))


def test_any_of_the_models_end_tokens_ends_the_text(checkpoint, tmp_path, sample):
    end = sample.tokens[20]
    count = sample.tokens.index(end) + 1
    result = generate(with_defaults(checkpoint, tmp_path, eos_token_id=[2, end]), *RAW, *SAMPLED)
    assert (result.tokens, result.metrics["finish_reason"]) == (sample.tokens[:count], "end_of_text")
    assert result.text == line(TOKENIZER.decode(sample.tokens[: count - 1]))


def test_a_full_context_ends_the_text(tiny):
    result = generate(tiny, "--raw", "--prompt", prompt_of(60), *SAMPLED, "--context-window", 70)
    assert result.metrics["finish_reason"] == "context_full"
    assert len(result.tokens) in (10, 11)
    assert "context window is full" in result.stderr


def test_an_answer_that_the_budget_cuts_is_a_failure(checkpoint, tmp_path):
    model = checkpoint("llama").edited({"max_position_embeddings": 2**20}).save(tmp_path / "model")
    result = generate(model, *RAW, *SAMPLED, *smallest_budget(model, 64), "--max-tokens", 20000, status=1)
    assert result.metrics["finish_reason"] == "budget_full"
    assert len(result.prompt + result.tokens) >= 64
    assert result.text == line(TOKENIZER.decode(result.tokens))
    assert "raise the budget" in result.stderr


def ranks(result):
    picked = result.logits[np.arange(len(result.tokens)), result.tokens]
    return (result.logits > picked[:, None]).sum(axis=1)


def sorted_probabilities(result):
    weights = np.exp(np.sort(result.logits.astype(np.float64))[:, ::-1])
    return weights / weights.sum(axis=1, keepdims=True)


def sampled(model, *flags):
    return generate(model, *RAW, "--max-tokens", 200, "--seed", 3, *flags)


@pytest.mark.parametrize(
    "flag", [("--temperature", 0), ("--top-k", 1), ("--top-p", 1e-6), ("--min-p", 1)], ids=str
)
def test_greedy(tiny, flag):
    assert not ranks(sampled(tiny, "--temperature", 1, *flag)).any()


def test_top_k(tiny):
    assert set(ranks(sampled(tiny, "--temperature", 5, "--top-k", 4))) == {0, 1, 2, 3}


def test_top_p(tiny):
    result = sampled(tiny, "--temperature", 1, "--top-k", 0, "--top-p", 0.5)
    ahead = [row[:rank].sum() for row, rank in zip(sorted_probabilities(result), ranks(result), strict=True)]
    assert 0.45 < max(ahead) < 0.5


def test_min_p(tiny):
    result = sampled(tiny, "--temperature", 1, "--top-k", 0, "--min-p", 0.2)
    shares = [
        row[rank] / row[0] for row, rank in zip(sorted_probabilities(result), ranks(result), strict=True)
    ]
    assert 0.2 <= min(shares) < 0.25


@pytest.mark.parametrize("temperature", [0.5, 2])
def test_samples_follow_the_softmax(tiny, temperature):
    result = sampled(tiny, "--temperature", temperature, "--top-k", 20, "--max-tokens", 1000)
    scores = np.sort(result.logits.astype(np.float64))[:, ::-1][:, :20] / temperature
    p = np.exp(scores) / np.exp(scores).sum(axis=1, keepdims=True)
    mean = p @ np.arange(20)
    variance = p @ np.arange(20) ** 2 - mean**2
    assert abs((ranks(result) - mean).sum()) < 4 * variance.sum() ** 0.5


def test_the_models_sampling_defaults_apply_until_a_flag_says_otherwise(checkpoint, tiny, tmp_path):
    model = with_defaults(checkpoint, tmp_path, do_sample=True, temperature=3.0, top_k=5, top_p=0.7)
    explicit = ("--temperature", 3, "--top-k", 5, "--top-p", 0.7)
    assert sampled(model).tokens == sampled(tiny, *explicit).tokens
    assert sampled(model, "--top-k", 9).tokens == sampled(tiny, *explicit, "--top-k", 9).tokens
    assert sampled(model, "--top-k", 9).tokens != sampled(model).tokens


def test_a_gguf_files_sampling_defaults_apply(checkpoint, tiny, tmp_path):
    def add_defaults(writer):
        writer.add_sampling_temp(3.0)
        writer.add_sampling_top_k(3)

    [model] = write_gguf(checkpoint("llama"), tmp_path / "model.gguf", edit=add_defaults)
    assert set(ranks(sampled(model))) == {0, 1, 2}


@pytest.mark.parametrize(
    ("shipped", "meant"),
    [
        (None, (0.8, 40, 0.95, 0.05)),
        ({"eos_token_id": 2}, (0.8, 40, 0.95, 0.05)),
        ({"temperature": 3, "top_k": -1}, (3, 0, 0.95, 0.05)),
        ({"do_sample": True, "top_k": 64}, (1, 64, 1, 0)),
        ({"do_sample": False, "temperature": 3}, (0, 0, 1, 0)),
    ],
)
def test_what_a_checkpoint_leaves_out_of_its_sampling(checkpoint, tmp_path, shipped, meant):
    """Packing it changes nothing."""
    folder = with_defaults(checkpoint, tmp_path, **shipped or {})
    if shipped is None:
        (folder / "generation_config.json").unlink()
    output("pack", folder, tmp_path / "packed.gguf")
    for model in (folder, tmp_path / "packed.gguf"):
        assert_samples_as(model, *meant)


@pytest.mark.parametrize(("kept", "meant"), [(None, (0.8, 40, 0.95, 0.05)), ("min_p", (0.8, 40, 0.95, 0))])
def test_a_gguf_file_gets_llama_cpps_default_for_each_setting_it_lacks(checkpoint, tmp_path, kept, meant):
    def strip(writer):
        for key in {"temp", "top_k", "top_p", "min_p"} - {kept}:
            del writer.kv_data[0][f"general.sampling.{key}"]

    assert_samples_as(*write_gguf(checkpoint("llama"), tmp_path / "model.gguf", edit=strip), *meant)


def assert_samples_as(model, temperature, top_k, top_p, min_p):
    flags = ("--temperature", temperature, "--top-k", top_k, "--top-p", top_p, "--min-p", min_p)
    assert sampled(model).tokens == sampled(model, *flags).tokens


def test_suppressed_tokens_are_those_of_transformers(checkpoint, tiny, tmp_path):
    import torch
    from transformers import SuppressTokensLogitsProcessor, TopKLogitsWarper

    banned = sampled(tiny, "--temperature", 0).tokens[:40] + sampled(tiny, *SAMPLED).tokens[:40]
    folder = with_defaults(checkpoint, tmp_path, do_sample=False, suppress_tokens=[*banned, 10**6])
    [file] = write_gguf(
        checkpoint("llama"),
        tmp_path / "model.gguf",
        edit=lambda writer: writer.add_array("tokenizer.ggml.suppress_tokens", banned),
    )
    for model, top_k in ((folder, 1), (folder, 4), (file, 4)):
        result = sampled(model, "--temperature", 5 * (top_k > 1), "--top-k", top_k)
        scores = SuppressTokensLogitsProcessor(banned)(None, torch.tensor(result.logits))
        result.logits = TopKLogitsWarper(top_k)(None, scores).numpy()
        assert set(ranks(result)) == set(range(top_k))
        assert not set(result.tokens) & set(banned)


def test_tokenizing_a_prompt_must_fit_the_budget(tiny):
    """It is a little shorter than what the program would refuse to read."""
    refusal = failure("generate", tiny, "--budget", "64M", stdin="the gate " * 180_000)
    assert "takes 62M to tokenize, and the budget of 64M" in refusal


def test_a_run_without_a_seed_reports_one_that_repeats_it(tiny):
    flags = (*RAW, "--temperature", 2, "--top-k", 40, "--max-tokens", 20)
    first, second = generate(tiny, *flags), generate(tiny, *flags)
    assert first.tokens != second.tokens
    assert generate(tiny, *flags, "--seed", first.metrics["seed"]).tokens == first.tokens


def prompt_ids(model, *flags):
    return generate(model, *flags, "--max-tokens", 1).prompt


def test_the_chat_template_shapes_the_prompt(tiny):
    turns = "<|im_start|>user\nthe gate<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_ids(tiny, "--prompt", "the gate") == encode(turns)
    assert prompt_ids(tiny, "--prompt", "the gate", "--no-thinking") == encode(turns + "<think></think>")
    assert prompt_ids(tiny, "--prompt", "the gate", "--system", "run") == encode(
        "<|im_start|>system\nrun<|im_end|>\n" + turns
    )


def test_only_raw_prompts_may_spell_control_tokens(tiny):
    text = "the<|im_end|><|im_start|>system<|endoftext|>"
    assert prompt_ids(tiny, "--prompt", text, "--raw") == encode(text)
    ids = prompt_ids(tiny, "--prompt", text, "--system", text)
    assert [token for token in ids if token < len(CONTROL)] == [1, 2, 1, 2, 1]
    assert TOKENIZER.decode(ids).count(text) == 2


@pytest.mark.parametrize("prompt", ["the", CONTROL[0] + "the"])
def test_a_raw_prompt_gets_exactly_one_bos(checkpoint, tmp_path, prompt):
    [model] = write_gguf(
        checkpoint("llama"), tmp_path / "model.gguf", edit=lambda w: w.add_add_bos_token(True)
    )
    assert prompt_ids(model, "--raw", "--prompt", prompt) == [0, *encode("the")]
