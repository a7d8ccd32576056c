"""Speculation changes only how many tokens a pass yields. Logits are compared as bytes."""

import functools
import json

import pytest
from generation import generate, plan, sanitized, smallest_budget
from gguf_conversion import write_gguf
from pairs import BASELINE, PENALISED, SAMPLINGS, Pair, passes_of
from tiny_tokenizer import TOKENIZER, prompt_of

FAMILIES = ["llama", "qwen3_moe", "mistral-window", "gemma3_text", "qwen3_5_text", "lfm2", "nemotron_h-moe"]
CHAIN = ("--tree", "off", "--max-draft")
POLICIES = {
    "auto": (),
    "lookup": ("--mode", "lookup", "--max-draft", 9),
    "chain-1": (*CHAIN, 1),
    "chain-5": ("--mode", "draft", "--no-lookup-drafts", *CHAIN, 5),
    "chain-64": (*CHAIN, 64),
    "tree-7": ("--tree", 7, "--no-lookup-drafts"),
    "tree-128": ("--tree", 128),
    "shallow-tree": ("--tree", 30, "--max-draft", 2),
}


@pytest.fixture(scope="module")
def pair(saved, near_copy):
    return functools.cache(lambda name: Pair(saved(name, "BF16"), near_copy(name)))


@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_same_bits(pair, name, policy, sampling):
    metrics = pair(name).check(SAMPLINGS[sampling], POLICIES[policy]).metrics
    if policy != "auto":
        assert metrics["drafted_tokens"] > 0
    if policy not in ("auto", "lookup"):
        assert 1.1 < metrics["tokens_per_pass"] < 40, "some drafts must be right, and some wrong"


@pytest.mark.parametrize(("name", "other"), list(zip(FAMILIES, FAMILIES[1:] + FAMILIES[:1], strict=True)))
def test_a_drafter_of_another_family(saved, name, other):
    Pair(saved(name), saved(other)).check(PENALISED, ("--tree", 12))


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_model_agrees_with_itself(saved, name, sampling):
    """So the drafter's state, noise and penalties are the target's. Its 8 bits lose a few near ties."""
    model = saved(name, "BF16")
    result = Pair(model, model).check(SAMPLINGS[sampling], (*CHAIN, 4, "--no-lookup-drafts"))
    assert result.metrics["tokens_per_pass"] > 3.5


def test_a_quantized_model_is_its_own_perfect_drafter(checkpoint, tmp_path):
    [model] = write_gguf(checkpoint("llama"), tmp_path / "model.gguf", ["Q8_0"])
    flags = (*CHAIN, 64, "--no-lookup-drafts", "--passes-out", tmp_path / "passes")
    Pair(model, model).check((*PENALISED, "--max-tokens", 140), flags)
    assert [(one["rows"], one["tokens"]) for one in passes_of(tmp_path)] == [(65, 65), (65, 65), (9, 9)]


def test_a_tree_yields_more_than_a_chain_of_as_many_rows(pair):
    request = (*PENALISED, "--max-tokens", 400)
    chain, tree = (pair("llama").check(request, policy).metrics for policy in ((*CHAIN, 16), ("--tree", 16)))
    assert tree["tokens_per_pass"] > 1.1 * chain["tokens_per_pass"]


@pytest.mark.parametrize("off", [("--max-draft", 0), ("--num-draft-tokens", "off"), BASELINE])
def test_no_drafts(pair, off):
    metrics = pair("llama").check(PENALISED, off).metrics
    assert (metrics["drafted_tokens"], metrics["tokens_per_pass"], metrics["estimated_speedup"]) == (0, 1, 1)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
@pytest.mark.parametrize("policy", ["chain-64", "tree-128"])
class TestEndings:
    """Each ending is tried at neighbouring places, so that some fall inside an accepted draft."""

    def test_token_limit(self, pair, name, policy):
        for count in (1, 2, 3, 20, 21, 22):
            assert (
                len(pair(name).check((*PENALISED, "--max-tokens", count), POLICIES[policy]).tokens) == count
            )

    def test_context_limit(self, pair, name, policy):
        for window in (52, 63, 64, 65, 66):
            result = pair(name).check((*PENALISED, "--context-window", window), POLICIES[policy])
            assert result.metrics["finish_reason"] == "context_full"

    def test_stop_string(self, pair, name, policy):
        pieces = [TOKENIZER.decode([token]) for token in pair(name).baseline(PENALISED).tokens[10:]]
        for stop in [piece for piece in pieces if piece.isascii() and piece.isprintable() and piece][:4]:
            result = pair(name).check((*PENALISED, "--stop", stop), POLICIES[policy])
            assert result.metrics["finish_reason"] == "stop_string"

    def test_end_of_text(self, pair, checkpoint, tmp_path, name, policy):
        for place in (20, 21, 22):
            end = pair(name).baseline(PENALISED).tokens[place]
            files = {"generation_config.json": json.dumps({"do_sample": False, "eos_token_id": end})}
            model = checkpoint(name).edited(files=files).save(tmp_path / str(place), "BF16")
            result = Pair(model, pair(name).drafter).check(PENALISED, POLICIES[policy])
            assert (result.metrics["finish_reason"], result.tokens[-1]) == ("end_of_text", end)


@pytest.mark.parametrize("policy", ["auto", "tree-7", "tree-128"])
@pytest.mark.parametrize("name", ["dense-large", "moe-large", "windowed-large", "recurrent-large"])
def test_streamed_at_the_smallest_budget(saved, name, policy):
    pair = Pair(saved(name, "BF16"), saved("llama"))
    flags = smallest_budget(pair.model, 62, "--drafter", pair.drafter, *POLICIES[policy])
    metrics = pair.check((*PENALISED, "--max-tokens", 12), flags).metrics
    assert sanitized() or metrics["peak_rss_bytes"] <= metrics["budget_bytes"]
    assert policy == "auto" or metrics["drafted_tokens"] > 30


@pytest.mark.parametrize("bits", [4, 16])
def test_with_fewer_bits_and_a_spill_file(pair, bits):
    request = (*PENALISED, "--kv-bits", bits, "--prompt", prompt_of(600))
    metrics = pair("llama").check(request, ("--tree", 16, "--kv-budget", f"{20 * bits + 30}K")).metrics
    assert metrics["tokens_per_pass"] > 1.2


def test_speculation_gives_way_when_memory_runs_out(saved):
    """A reply may outgrow what was reserved for it. Then the drafter's memory goes to keys and values."""
    pair = Pair(saved("dense-narrow", "BF16"), saved("llama"))
    flags = smallest_budget(pair.model, 306, "--drafter", pair.drafter, *CHAIN, 1)
    result = pair.check((*PENALISED, "--max-tokens", 480), flags)
    assert 256 < result.metrics["drafted_tokens"] < 470


@pytest.mark.parametrize(("target", "drafter"), [(333, 384), (384, 333)])
def test_padded_vocabularies(checkpoint, tmp_path, target, drafter):
    import torch

    def padded(size):
        source = checkpoint("llama")
        tables = {name: source.tensors[name] for name in ("lm_head.weight", "model.embed_tokens.weight")}
        # Padding that outbids real tokens, so that it gets picked.
        tensors = {name: torch.cat([rows, -1.2 * rows[3 : 3 + size - 333]]) for name, rows in tables.items()}
        return source.edited({"vocab_size": size}, tensors).save(tmp_path / str(size))

    result = Pair(padded(target), padded(drafter)).check(PENALISED, ("--tree", 8))
    assert (max(result.tokens) >= 333) == (target > 333)
    assert result.metrics["tokens_per_pass"] > 1.5


def test_a_drafter_with_a_shorter_context_stops_drafting(checkpoint, tiny, tmp_path):
    drafter = checkpoint("llama").edited({"max_position_embeddings": 80}).save(tmp_path / "short")
    Pair(tiny, drafter).check(
        PENALISED, (*CHAIN, 4, "--no-lookup-drafts", "--passes-out", tmp_path / "passes")
    )
    assert {one["rows"] for one in passes_of(tmp_path) if one["context"] <= 76} == {5}
    assert {one["rows"] for one in passes_of(tmp_path) if one["context"] > 76} == {1}


def test_a_drafter_that_gives_no_numbers_only_wastes_time(checkpoint, tiny, tmp_path):
    source = checkpoint("llama")
    broken = source.edited(tensors={"model.norm.weight": source.tensors["model.norm.weight"] * 1e38 * 1e38})
    Pair(tiny, broken.save(tmp_path / "broken")).check(PENALISED, ("--tree", 8))


def test_floats_are_quantized_at_load(saved):
    wide, narrow = (saved("dense-large", dtype) for dtype in ("F32", "BF16"))
    held = [
        plan(saved("llama"), "--drafter", drafter, "--tokens", 64)["drafter"] for drafter in (wide, narrow)
    ]
    assert held[0] == held[1] < plan(narrow)["dense_bytes"]


def test_a_repeating_text_is_drafted_from_the_context(tiny):
    flags = ("--raw", "--prompt", "the gate", "--temperature", 0, "--max-tokens", 900, "--max-draft", 32)
    assert generate(tiny, *flags).metrics["tokens_per_pass"] > 3
