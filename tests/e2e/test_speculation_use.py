"""What surrounds speculation: refusals, the lossy mode, reports, the distribution, and saved costs."""

import itertools
import json
import os
import time
from collections import Counter

import numpy as np
import oracle
import pytest
from generation import generate, plan
from harness import failure, output
from pairs import PENALISED, REQUEST, Pair, passes_of
from scripted import spelled
from serving import CHAT, body_for, serve
from tiny_tokenizer import TOKENIZER


@pytest.fixture(scope="module")
def pair(tiny, near_copy):
    return Pair(tiny, near_copy("llama"))


def tokens_of(reply):
    entries = reply["choices"][0]["logprobs"]["content"]
    return tuple(TOKENIZER.token_to_id(spelled(entry["bytes"])) for entry in entries)


def test_sampling_follows_the_model(checkpoint, near_copy, tmp_path):
    """The first three tokens' joint distribution against transformers, with drafts that are often wrong."""
    # A reply shows only its tokens' bytes, so the model loses the rows that pad its vocabulary.
    source, size = checkpoint("llama"), TOKENIZER.get_vocab_size()
    tables = {name: source.tensors[name][:size] for name in ("lm_head.weight", "model.embed_tokens.weight")}
    folder = source.edited({"vocab_size": size}, tables).save(tmp_path / "model")
    model, top_k, draws = oracle.load(folder), 3, 600
    prompt = generate(folder, "--prompt", "the gate", "--max-tokens", 1).prompt

    def choices(before):
        logits = oracle.expected_logits(model, prompt + before, [0])[0].astype(np.float64)
        best = np.argsort(-logits)[:top_k]
        return zip(best.tolist(), np.exp(logits[best]) / np.exp(logits[best]).sum(), strict=True)

    chances = {(): 1.0}
    for _ in range(3):
        chances = {(*path, token): p * q for path, p in chances.items() for token, q in choices(list(path))}
    request = body_for(CHAT, "the gate", 4, offered=[], temperature=1, top_k=top_k, logprobs=True)
    with serve(folder, "--drafter", near_copy("llama"), "--tree", 2) as server:
        replies = [server.reply(CHAT, request | {"seed": seed}) for seed in range(draws)]
    assert {reply["x_sluice"]["tokens_per_pass"] for reply in replies} == {1, 1.5, 3}
    counts = Counter(tokens_of(reply)[:3] for reply in replies)
    assert set(counts) <= set(chances)
    chi_squared = sum((counts[path] - draws * p) ** 2 / (draws * p) for path, p in chances.items())
    assert chi_squared < 54.05  # p = 0.001 at 26 degrees of freedom


def test_penalties_are_those_of_transformers_and_openai(tiny):
    import torch
    from transformers import RepetitionPenaltyLogitsProcessor

    flags = ("--repetition-penalty", 1.2, "--presence-penalty", -0.9, "--frequency-penalty", 0.15)
    result = generate(tiny, *REQUEST, "--temperature", 0, *flags)
    assert result.tokens != result.logits.argmax(axis=1).tolist()
    assert max(Counter(result.tokens).values()) > 2
    for place, logits in enumerate(result.logits):
        before = result.tokens[:place]
        scores = RepetitionPenaltyLogitsProcessor(1.2)(
            torch.tensor([result.prompt + before]), torch.tensor(logits[None])
        )
        counts = np.bincount(before, minlength=len(logits))
        assert (scores[0].numpy() + 0.9 * (counts > 0) - 0.15 * counts).argmax() == result.tokens[place]


def test_a_shipped_repetition_penalty_applies(checkpoint, tiny, tmp_path):
    files = {"generation_config.json": json.dumps({"do_sample": False, "repetition_penalty": 1.5})}
    model = checkpoint("llama").edited(files=files).save(tmp_path / "model")
    assert generate(model, *REQUEST).tokens == generate(tiny, *REQUEST, "--repetition-penalty", 1.5).tokens
    assert generate(model, *REQUEST).tokens != generate(model, *REQUEST, "--repetition-penalty", 1).tokens


def test_the_lossy_mode_is_faster_stays_in_the_top_k_and_says_so(pair):
    request, policy = (
        ("--temperature", 0),
        ("--tree", "off", "--max-draft", 6, "--no-lookup-drafts", "--metrics"),
    )
    exact, lossy = pair.check(request, policy), pair.run(request, (*policy, "--accept-top-k", 3))
    ranks = [int((row > row[token]).sum()) for row, token in zip(lossy.logits, lossy.tokens, strict=True)]
    assert set(ranks) == {0, 1, 2}
    assert lossy.metrics["tokens_per_pass"] > exact.metrics["tokens_per_pass"]
    assert (lossy.metrics["lossy_drafts"], lossy.stderr.count("lossy")) == (True, 2)
    assert (exact.metrics["lossy_drafts"], exact.stderr.count("lossy")) == (False, 0)


def test_the_passes_add_up(pair, tmp_path):
    result = pair.check(PENALISED, ("--tree", 6, "--passes-out", tmp_path / "passes", "--metrics"))
    passes, metrics = passes_of(tmp_path), result.metrics
    made = list(itertools.accumulate((one["tokens"] for one in passes), initial=len(result.prompt) + 1))
    assert [one["context"] for one in passes] + [len(result.prompt + result.tokens)] == made
    assert sum(one["rows"] - 1 for one in passes) == metrics["drafted_tokens"]
    assert f"drafts   {metrics['tokens_per_pass']:.2f} tokens a pass" in result.stderr


@pytest.mark.parametrize(("top_k", "verdict"), [(1, "identical"), (8, "lossy")])
def test_bench_compares_with_plain_decoding(pair, top_k, verdict):
    flags = (pair.model, "--quick", "--drafter", pair.drafter, "--tree", "off", "--max-draft", 4)
    flags += ("--accept-top-k", top_k, "--max-tokens", 40)
    for run in json.loads(output("bench", *flags, "--json"))["runs"]:
        assert run["identical"] == (top_k == 1)
        assert run["speedup"] == pytest.approx(run["decode_tok_s"] / run["plain_decode_tok_s"], rel=1e-4)
    report = output("bench", *flags)
    assert (report.count(f"| {verdict} |"), "**Lossy:**" in report) == (3, top_k > 1)


def test_another_tokenizer_is_refused(checkpoint, tiny, tmp_path):
    tokenizer = json.loads(checkpoint("llama").files["tokenizer.json"])
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["A"], vocabulary["B"] = vocabulary["B"], vocabulary["A"]
    drafter = (
        checkpoint("llama").edited(files={"tokenizer.json": json.dumps(tokenizer)}).save(tmp_path / "other")
    )
    message = failure("generate", tiny, *REQUEST, "--drafter", drafter)
    assert f"another tokenizer: its token {vocabulary['B']} " in message


def test_a_drafter_that_does_not_fit_is_refused(tiny, saved):
    drafter, budget = saved("dense-large", "BF16"), plan(tiny)["resident_budget"] + (2 << 20)
    message = failure("generate", tiny, *REQUEST, "--drafter", drafter, "--budget", f"{budget}B")
    assert "no room for the drafter" in message
    generate(tiny, *REQUEST, "--drafter", drafter, "--budget", message.split()[-1], "--max-draft", 4)


@pytest.mark.parametrize(
    "flags",
    [
        ("--mode", "draft"),
        ("--mode", "lookup", "--no-lookup-drafts"),
        ("--mode", "guess"),
        ("--max-draft", 65),
        ("--tree", 129),
        ("--tree", "-1"),
        ("--accept-top-k", 0),
        ("--presence-penalty", 3),
    ],
    ids=str,
)
def test_wrong_usage(tiny, flags):
    assert flags[0] in failure("generate", tiny, *REQUEST, *flags, status=2)


def test_an_output_may_not_replace_the_drafter(pair):
    weights = pair.drafter / "model.safetensors"
    failure("generate", pair.model, *REQUEST, "--drafter", pair.drafter, "--passes-out", weights, status=2)


class TestSavedStats:
    """The file's first curve counts its passes, which shows whether a run started from it."""

    PASS_COUNT = slice(72, 76)  # after the header's 32 bytes and the prior's 40

    @pytest.fixture
    def learn(self, saved, tmp_path):
        model = saved("dense-large", "BF16")

        def run(budget="40M"):
            flags = ("--budget", budget, "--read-limit", "200M", "--max-tokens", 9, "--max-draft", 1)
            env = {"XDG_CACHE_HOME": str(tmp_path)}
            result = generate(model, *REQUEST, *PENALISED, *flags, env=env)
            return round(8 / result.metrics["tokens_per_pass"])

        return run

    def counts(self, folder):
        return [
            int.from_bytes(path.read_bytes()[self.PASS_COUNT], "little") for path in folder.glob("sluice/*")
        ]

    def test_they_are_kept_for_each_budget(self, learn, tmp_path):
        first = learn() + learn()
        assert self.counts(tmp_path) == [first]
        other = learn("34M")
        assert sorted(self.counts(tmp_path)) == [other, first]

    @pytest.mark.parametrize("harm", ["flipped", "cut", "version", "stale"])
    def test_a_bad_file_is_ignored(self, learn, tmp_path, harm):
        learn()
        [path] = tmp_path.glob("sluice/*")
        data = bytearray(path.read_bytes())
        data[8 if harm == "version" else 900] ^= harm in ("flipped", "version")
        path.write_bytes(data[:100] if harm == "cut" else data)
        if harm == "stale":
            os.utime(path, (0, time.time() - 31 * 86400))
        assert [learn()] == self.counts(tmp_path)

    def test_a_cache_that_cannot_be_written_is_no_error(self, learn, tmp_path):
        (tmp_path / "sluice").write_text("in the way")
        assert learn() > 0
