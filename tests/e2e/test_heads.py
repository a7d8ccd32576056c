"""Trained heads as people use them: the same bits, the budget, the server, and what is refused."""

import functools

import checkpoints
import pytest
import tiny_heads as heads
import torch
from generation import generate, plan, sanitized, smallest_budget
from harness import failure
from pairs import BASELINE, PENALTIES, REQUEST, passes_of
from serving import COMPLETIONS, serve
from test_serve_same_bits import alone, complete, together
from tiny_configs import CONFIGS
from tiny_tokenizer import prompt_of

# Drafter and model share their noise, so when there is enough of it even a random head is often right.
HOT = ("--temperature", 5, "--seed", 3)
GREEDY = ("--temperature", 0)
CHAIN = ("--max-draft", 4, "--tree", "off", "--no-lookup-drafts")
RECURRENT, GEMMA = "qwen3_5", "gemma4_text"

KINDS = {
    "dspark": (RECURRENT, "dspark", heads.deepspec),
    "dspark-rnn": (RECURRENT, "dspark", lambda t: heads.specforge_dspark(t, "rnn")),
    "dspark-reduced": (RECURRENT, "dspark", lambda t: heads.speculators_dspark(t, False)),
    "dspark-gemma": (GEMMA, "dspark", heads.gemma_dspark),
    "dflash": (RECURRENT, "dflash", heads.dflash),
    "dflash2": (RECURRENT, "dflash", heads.dflash2),
    "dspine": (RECURRENT, "dflash", heads.dspine),
    "eagle": (RECURRENT, "eagle", heads.deepspec_eagle),
    "mtp": (RECURRENT, "mtp", None),
    "mtp-experts": ("qwen3_5_moe", "mtp", None),
    "assistant": (GEMMA, "mtp", lambda t: heads.assistant(t, False)),
    "assistant-clustered": (GEMMA, "mtp", lambda t: heads.assistant(t, True)),
    "dspine-large": ("recurrent-large", "dflash", heads.dspine),
    "mtp-large": ("recurrent-large", "mtp", None),
}
SMALL = [kind for kind in KINDS if not kind.endswith("large")]


def text_config(name):
    return CONFIGS[name].get("text_config", CONFIGS[name])


@pytest.fixture(scope="module")
def pair(checkpoint, saved, tmp_path_factory):
    """pair(kind): the model, and then the flags that give it its head."""

    @functools.cache
    def make(kind):
        name, _, make_head = KINDS[kind]
        folder = tmp_path_factory.mktemp(kind) / "files"
        if make_head:
            return saved(name), "--drafter", make_head(text_config(name)).save(folder)
        return (heads.with_mtp(checkpoint(name)).save(folder),)

    return make


@functools.cache
def baseline(model, *request):
    return generate(model, *request, *BASELINE)


def check(pair, request, *policy):
    plain, result = baseline(pair[0], *request), generate(*pair, *request, *policy)
    assert result.tokens == plain.tokens
    assert result.logits.tobytes() == plain.logits.tobytes()
    return result


@pytest.mark.parametrize("kind", SMALL)
def test_the_same_bits(pair, kind, tmp_path):
    hot = (*REQUEST, *HOT, *PENALTIES)
    chain = check(pair(kind), hot, "--mode", KINDS[kind][1], *CHAIN)
    tree = check(pair(kind), hot, "--tree", 24, "--no-lookup-drafts", "--passes-out", tmp_path / "passes")
    assert 1 < chain.metrics["tokens_per_pass"] <= tree.metrics["tokens_per_pass"]
    assert passes_of(tmp_path)[0]["rows"] == 25
    check(pair(kind), hot)
    check(pair(kind), (*REQUEST, *GREEDY), "--tree", 9, "--drafter-window", 20, "--prefill-chunk", 7)


@pytest.mark.parametrize("kind", ["dspark", "eagle", "assistant"])
def test_with_keys_and_values_quantized_and_on_disk(pair, kind):
    request = (
        "--raw",
        "--prompt",
        prompt_of(600),
        "--max-tokens",
        40,
        *HOT,
        "--kv-bits",
        8,
        "--kv-budget",
        "140K",
    )
    assert check(pair(kind), request, *CHAIN, "--drafter-window", 100).metrics["tokens_per_pass"] > 1.3


@pytest.mark.parametrize("kind", ["dspine-large", "mtp-large"])
def test_the_smallest_budget_streams_the_output_that_the_head_borrows(pair, kind):
    request = ("--raw", "--prompt", prompt_of(150), "--max-tokens", 12, *HOT)
    model, *flags = (*pair(kind), "--mode", KINDS[kind][1], *CHAIN, "--drafter-window", 70)
    tight = smallest_budget(model, 162, *flags)
    shares = plan(model, "--tokens", 162, *tight)
    assert shares["streamed_bytes"] > 0.9 * shares["dense_bytes"]
    roomy, result = check((model,), request, *flags), check((model,), request, *tight)
    assert result.metrics["drafted_tokens"] == roomy.metrics["drafted_tokens"] > 0
    assert result.metrics["tokens_per_pass"] == roomy.metrics["tokens_per_pass"]
    assert result.metrics["peak_rss_bytes"] <= shares["budget"] or sanitized()
    assert "no room for the drafter" in failure(
        "generate", model, *request, *flags, "--budget", f"{shares['budget'] - (1 << 20)}B"
    )


def test_a_models_own_layer_is_used_only_where_it_fits(pair):
    [model] = pair("mtp-large")
    roomy = plan(model, "--budget", "1G")
    assert (roomy["drafter_mode"], plan(model, "--mode", "lookup")["drafter_mode"]) == ("mtp", "none")
    assert plan(model, "--budget", f"{roomy['smallest_budget']}B")["drafter"] == 0
    request = ("--raw", "--prompt", prompt_of(150), "--max-tokens", 12, *HOT)
    check((model,), request, *smallest_budget(model, 162))


def test_the_window_bounds_the_context(pair):
    def state(tokens, *flags):
        with_head, without = (
            plan(*pair("dflash"), "--tokens", tokens, *CHAIN[:2], *flags, *mode)
            for mode in ((), ("--mode", "lookup"))
        )
        return with_head["state"] - without["state"]

    assert (
        state(500, "--drafter-window", 64) == state(1000, "--drafter-window", 64) < state(500) < state(1000)
    )


def test_a_copy_of_the_targets_output_takes_no_memory(tmp_path):
    config = CONFIGS["qwen3"] | {"vocab_size": 40_000, "num_hidden_layers": 3}
    target = checkpoints.random_checkpoint(config)
    model, own = target.save(tmp_path / "model", "BF16"), heads.deepspec(config)
    copy = own.edited(tensors={"lm_head.weight": target.tensors["lm_head.weight"]})
    without = own.edited(tensors={"lm_head.weight": None})
    sizes = [
        plan(model, "--drafter", head.save(tmp_path / str(i)))["drafter"]
        for i, head in enumerate((own, copy, without))
    ]
    assert sizes[0] - 4_000_000 > sizes[1] == sizes[2]


def test_the_confidence_threshold_cuts_drafts(pair):
    drafted = [
        check(pair("dspark"), (*REQUEST, *HOT), *CHAIN, "--confidence-threshold", p).metrics
        for p in (0, 0.4, 1)
    ]
    rows = [m["drafted_tokens"] * m["tokens_per_pass"] for m in drafted]
    assert rows[0] > rows[1] > rows[2] == 0


def test_a_head_that_is_never_right_is_called_mismatched(pair):
    assert generate(*pair("dspark"), *REQUEST, *GREEDY, *CHAIN).stderr.count("looks mismatched") == 1
    assert "mismatched" not in generate(*pair("dspark"), *REQUEST, *HOT, *CHAIN).stderr


PROMPTS = [prompt_of(330) + prompt_of(40), prompt_of(330) + prompt_of(150), prompt_of(5), prompt_of(64)]


@pytest.mark.parametrize("kind", SMALL)
def test_in_a_batch_and_from_the_prefix_cache(pair, kind):
    expected = alone(pair(kind)[0], PROMPTS, count=30)
    with serve(
        *pair(kind), "--tree", 6, "--read-limit", "20M", "--drafter-window", 150, "--no-disk-cache"
    ) as server:
        assert together(server, PROMPTS, 30)[0] == expected
        assert server.metric("passes_total") < 0.6 * server.metric("generated_tokens_total")
        again, cached = together(server, PROMPTS, 30)
        assert (again, cached[0] > 300) == (expected, True)
        assert complete(server, PROMPTS[1], 30)[0] == expected[1]


@pytest.mark.parametrize("kind", ["dflash2", "dspark-gemma", "mtp"])
def test_the_prefix_cache_keeps_the_heads_context(pair, kind, tmp_path):
    """So it makes the very same drafts: from its own last context, from memory, and after a restart."""

    def ask(server, prompt):
        reply = server.reply(COMPLETIONS, {"prompt": prompt, "max_tokens": 100, "temperature": 2, "seed": 3})
        figures = reply["x_sluice"]
        return (reply["choices"][0]["text"], figures["tokens_per_pass"]), figures["cached_tokens"]

    flags = (*pair(kind), *CHAIN, "--cache-dir", tmp_path / "cache")
    with serve(*flags) as server:
        replies = [ask(server, PROMPTS[0]), ask(server, PROMPTS[0])]
        ask(server, PROMPTS[2])
        replies.append(ask(server, PROMPTS[0]))
    with serve(*flags) as server:
        replies.append(ask(server, PROMPTS[0]))
    assert [cached > 300 for _, cached in replies] == [False, True, True, True]
    assert len({reply for reply, _ in replies}) == 1


TARGET = text_config(RECURRENT)
BRIDGE = "selected_prefix_bridge."


def nested(head, **settings):
    return head.edited({"dflash_config": head.config["dflash_config"] | settings})


REFUSALS = {
    "another model: it reads hidden states of width 64": lambda: heads.dflash(TARGET | {"hidden_size": 64}),
    "another model: it knows 400 tokens": lambda: heads.dflash(TARGET | {"vocab_size": 400}),
    "another model: it is for 9 layers": lambda: heads.dflash(TARGET | {"num_hidden_layers": 9}),
    "the state after 8 layers": lambda: nested(heads.dflash(TARGET), target_layer_ids=[0, 1, 7]),
    "mask token, 333": lambda: nested(heads.dflash(TARGET), mask_token_id=333),
    "no keys and values of the shape": lambda: heads.assistant(text_config(GEMMA), False),
    "the kind 'peagle'": lambda: heads.speculators_eagle(TARGET).edited({"speculators_model_type": "peagle"}),
    "the kind 'DominoDraftModel'": lambda: heads.dflash(TARGET).edited(
        {"architectures": ["DominoDraftModel"]}
    ),
    "projector_type 'domino'": lambda: nested(heads.dflash(TARGET), projector_type="domino"),
    "markov_head_type 'lstm'": lambda: heads.deepspec(TARGET).edited({"markov_head_type": "lstm"}),
    "attention_value_scale": lambda: nested(heads.dflash(TARGET), attention_value_scale=2.0),
    "the tensor layers.1.self_attn.g_proj": lambda: heads.dflash(TARGET).edited(
        tensors={"layers.1.self_attn.g_proj": torch.ones(4)}
    ),
    "lacks the tensor markov_head.markov_w2": lambda: heads.deepspec(TARGET).edited(
        tensors={"markov_head.markov_w2.weight": None}
    ),
    "block_size above 64": lambda: heads.dflash(TARGET).edited({"block_size": 65}),
    "mask_token_id is missing": lambda: heads.deepspec(TARGET).edited({"mask_token_id": None}),
    "does not list 1 to 16 layers": lambda: heads.deepspec(TARGET).edited({"target_layer_ids": []}),
    "conv_group_size of 7": lambda: nested(heads.dflash2(TARGET), conv_group_size=7),
    "without sample_from_anchor": lambda: heads.speculators_dspark(TARGET, True).edited(
        {"sample_from_anchor": False}
    ),
    "d2t names a token": lambda: heads.specforge_eagle(TARGET).edited(
        tensors={"d2t": torch.full([100], 300)}
    ),
    "d2t is not 100 integers": lambda: heads.specforge_eagle(TARGET).edited(tensors={"d2t": torch.ones(100)}),
    "out.weight that is not zero": lambda: heads.dspine(TARGET).edited(
        tensors={BRIDGE + "out.weight": torch.eye(28, 20)}
    ),
    "independent_write_version 2": lambda: heads.dspine(TARGET).edited(
        tensors={BRIDGE + "independent_write_version": torch.tensor(2)}
    ),
    "selected_prefix_terminal": lambda: nested(heads.dspine(TARGET), selected_prefix_terminal=True),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_head_is_refused_by_name(saved, tmp_path, cause):
    head = REFUSALS[cause]().save(tmp_path / "head")
    assert cause in failure("generate", saved(RECURRENT), *REQUEST, *CHAIN, "--drafter", head)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_swa": True, "head_dim": 8192},  # of sliding layers, so nothing checks it
        {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    ],
    ids=["window", "shared"],
)
def test_settings_left_from_a_gemma_target_do_not_reshape_the_layers(saved, tmp_path, settings):
    head = heads.gemma_dspark(text_config(GEMMA)).edited(settings).save(tmp_path / "head")
    assert check((saved(GEMMA), "--drafter", head), (*REQUEST, *HOT), *CHAIN).metrics["drafted_tokens"] > 0


def test_flags_that_do_not_suit_the_drafter(pair, saved):
    model, _, head = pair("dflash")
    assert "use --mode dflash" in failure("plan", *pair("dflash"), "--mode", "eagle")
    assert "no confidence head" in failure("plan", *pair("dflash"), "--confidence-threshold", 0.5)
    assert "is for a DSpark head" in failure("plan", model, "--confidence-threshold", 0.5)
    assert "is a whole model" in failure("plan", model, "--drafter", model, "--mode", "dspark")
    assert "no dspark head is known" in failure("plan", model, "--mode", "dspark")
    assert "has no MTP layer" in failure("plan", saved("qwen3"), "--mode", "mtp")
    assert "lacks the tensor" in failure("plan", model, "--mode", "mtp")
    assert "cannot run alone" in failure("generate", head, "--prompt", "the")
