"""A head that is wired wrongly still gives the right text, so its own logits are held against others' code.

No width here is a multiple of 32, so the heads stay in floats and the comparison can be close.
"""

import functools
import os
import subprocess

import checkpoints
import gguf_conversion
import head_references as references
import numpy as np
import oracle
import pytest
import tiny_heads as heads
import torch
from harness import BUILD
from tiny_configs import CONFIGS

NARROW = {
    "hidden_size": 72,
    "intermediate_size": 88,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 40,
}
ROPE = CONFIGS["qwen3_5_text"]["rope_parameters"] | {"mrope_section": [2, 2, 1]}
TARGETS = {
    "qwen3": CONFIGS["qwen3"] | NARROW | {"num_hidden_layers": 6},
    "qwen3_5": CONFIGS["qwen3_5_text"] | NARROW | {"rope_parameters": ROPE},
    "qwen3_5_moe": CONFIGS["qwen3_5_moe"]["text_config"]
    | NARROW
    | {"architectures": ["Qwen3_5MoeForCausalLM"], "rope_parameters": ROPE}
    | {"moe_intermediate_size": 40, "shared_expert_intermediate_size": 56},
    "gemma4": CONFIGS["gemma4_text"] | NARROW | {"global_head_dim": 56},
    "wide": CONFIGS["qwen3"] | {"num_hidden_layers": 4},
}
QWEN = TARGETS["qwen3"]
# Multiples of 16 take the fast kernels. EAGLE joins two hidden states, which would make a multiple of 32.
TARGETS["fast"] = QWEN | {"hidden_size": 80, "intermediate_size": 112, "head_mlp_width": 112}

# The rounds cross from one page into the next. Most of the error is from keeping hidden states in BF16.
PROMPT, ACCEPTED, TOLERANCE = 117, [2, 0, 5, 1, 16, 3], 0.01
TEXT = np.random.default_rng(0).integers(3, 333, 200).tolist()


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """target(name): its checkpoint, its folder and the model in transformers."""

    @functools.cache
    def make(name):
        checkpoint = checkpoints.random_checkpoint(TARGETS[name])
        folder = checkpoint.save(tmp_path_factory.mktemp(name) / "model")
        return checkpoint, folder, oracle.load(folder)

    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield make


def drafted(model, head, window, threshold):
    """The logits after each node, by its root's position, its depth and its token."""
    command = [BUILD / "tests" / "draft_rounds", model, head, window, threshold, PROMPT, *ACCEPTED]
    done = subprocess.run(
        list(map(str, command)), input=" ".join(map(str, TEXT)).encode(), capture_output=True, check=False
    )
    assert done.returncode == 0, done.stderr
    records = np.frombuffer(done.stdout, [("label", np.int32, 3), ("logits", np.float32, 333)])
    return {tuple(record["label"]): record["logits"] for record in records}


@functools.cache
def context_at(model, root, window):
    shared = {"return_shared_kv_states": True} if "gemma4" in model.config.model_type else {}
    output = model(torch.tensor([TEXT[:root]]), output_hidden_states=True, use_cache=False, **shared)
    states = [state[:, -window:] for state in output.hidden_states]
    return references.Context(TEXT[:root][-window:], states, dict(output.shared_kv_states) if shared else {})


def compare(model, head, transformer, expect, depths, window=4096, threshold=0, tolerance=TOLERANCE):
    """Returns how many nodes the head did not expand."""
    actual, errors, swapped, cut = drafted(model, head, window, threshold), [], 0, 0
    for root in np.cumsum([PROMPT] + [count + 1 for count in ACCEPTED[:-1]]).tolist():
        context = context_at(transformer, root, window)
        # At odd depths the path ends in the wrong sibling.
        for depth in range(depths):
            path = [*TEXT[root : root + depth], (TEXT[root + depth] + depth % 2) % 333]
            expected, row = expect(context, path), actual.get((root, depth, path[-1]))
            assert (expected is None) == (row is None)
            if row is None:
                cut += 1
                continue
            expected = expected.numpy()
            ours, theirs = row > -1e29, np.isfinite(expected)
            assert ours.sum() == theirs.sum()
            # The last place on a shortlist may be a near tie.
            swapped += (ours != theirs).any()
            both = ours & theirs
            errors.append(np.linalg.norm(row[both] - expected[both]) / np.linalg.norm(expected[both]))
    print(f"error {max(errors):.4f} over {len(errors)} rows")
    assert max(errors) < tolerance
    assert swapped <= len(errors) // 6
    return cut


SLIDING = heads.SLIDING | {"use_sliding_window": True}
CASES = {
    "dflash": (heads.dflash, references.dflash, 5),
    "dflash-sliding": (lambda t: heads.dflash(t, **SLIDING), references.dflash, 5),
    "dflash-causal": (lambda t: heads.dflash(t, is_causal=True), references.dflash, 5),
    "dflash2": (heads.dflash2, references.dflash2, 5),
    "dspine": (heads.dspine, references.dspine, 5),
    "specforge-vanilla": (lambda t: heads.specforge_dspark(t, "vanilla"), references.specforge_dspark, 6),
    "specforge-gated": (lambda t: heads.specforge_dspark(t, "gated"), references.specforge_dspark, 6),
    "specforge-rnn": (lambda t: heads.specforge_dspark(t, "rnn"), references.specforge_dspark, 6),
    "speculators-from-anchor": (
        lambda t: heads.speculators_dspark(t, True),
        references.speculators_dspark,
        6,
    ),
    "speculators-shifted": (lambda t: heads.speculators_dspark(t, False), references.speculators_dspark, 5),
    "specforge-eagle": (heads.specforge_eagle, references.specforge_eagle, 4),
    "speculators-eagle": (heads.speculators_eagle, references.speculators_eagle, 4),
    "eagle-residual": (
        lambda t: heads.speculators_eagle(t, "norm_before_residual", "norm_before_fc"),
        references.speculators_eagle,
        4,
    ),
    "eagle-output": (
        lambda t: heads.speculators_eagle(t, "norm_output", "fc_norm"),
        references.speculators_eagle,
        4,
    ),
}
# DeepSpec is no package. Put its repository on PYTHONPATH to run these.
if "DeepSpec" in os.environ.get("PYTHONPATH", ""):
    CASES |= {
        "deepspec": (heads.deepspec, references.deepspec_dspark, 6),
        "deepspec-gated": (
            lambda t: heads.deepspec(t, markov_head_type="gated"),
            references.deepspec_dspark,
            6,
        ),
        "deepspec-rnn": (lambda t: heads.deepspec(t, markov_head_type="rnn"), references.deepspec_dspark, 6),
        "deepspec-gemma": (heads.gemma_dspark, references.deepspec_dspark, 6),
        "deepspec-eagle": (heads.deepspec_eagle, references.deepspec_eagle, 4),
    }


@pytest.mark.parametrize(
    ("name", "window"), [(name, 4096) for name in CASES] + [("dflash-sliding", 30), ("specforge-eagle", 9)]
)
def test_a_head(target, tmp_path, name, window):
    make, reference, depths = CASES[name]
    kind = "qwen3" if "eagle" in name else "fast"
    _, folder, model = target(kind)
    head = make(TARGETS[kind])
    compare(folder, head.save(tmp_path / "head"), model, reference(head, model), depths, window)


@pytest.mark.parametrize("name", ["deepspec", "gemma_dspark", "lfm2", "ornith", "nemotron", "bonsai"])
def test_a_dspark_variant(target, tmp_path, name):
    _, folder, model = target("fast")
    head = getattr(heads, name)(TARGETS["fast"])
    saved = head.save(tmp_path / "head")
    compare(folder, saved, model, references.mlx_dspark(head, model, saved), 5 if name == "nemotron" else 6)


@pytest.mark.parametrize("with_markov", [True, False])
def test_the_confidence_threshold(target, tmp_path, with_markov):
    _, folder, model = target("qwen3")
    head = heads.specforge_dspark(QWEN, "vanilla", with_markov)
    head.tensors["confidence_head.proj.bias"][:] = 0.8
    expect = references.specforge_dspark(head, model, 0.45)
    assert 3 < compare(folder, head.save(tmp_path / "head"), model, expect, 6, threshold=0.45) < 33


def test_on_a_recurrent_target(target, tmp_path):
    _, folder, model = target("qwen3_5")
    head = heads.dflash2(TARGETS["qwen3_5"])
    compare(folder, head.save(tmp_path / "head"), model, references.dflash2(head, model), 5)


@pytest.mark.parametrize(("mlp_width", "tolerance"), [(88, oracle.QUANTIZED_TOLERANCE), (512, 0.1)])
def test_quantized_as_it_loads(target, tmp_path, mlp_width, tolerance):
    """From 512 rows on, a matrix has 5 bits."""
    _, folder, model = target("wide")
    head = heads.specforge_dspark(TARGETS["wide"] | {"head_mlp_width": mlp_width}, "vanilla")
    expect = references.specforge_dspark(head, model)
    compare(folder, head.save(tmp_path / "head"), model, expect, 6, tolerance=tolerance)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_an_mtp_layer(target, tmp_path, name):
    checkpoint, _, model = target(name)
    checkpoint = heads.with_mtp(checkpoint)
    compare(checkpoint.save(tmp_path / "model"), "-", model, references.mtp(checkpoint, model), 4)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_an_mtp_layer_in_gguf(target, tmp_path, family):
    checkpoint, _, _ = target(family)
    types = checkpoint.config["layer_types"]
    whole = heads.with_mtp(checkpoint)
    layer = {
        n.replace("mtp.layers.0", f"model.layers.{len(types)}"): t
        for n, t in whole.tensors.items()
        if "mtp.layers" in n
    }
    names = {
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "shared_head_norm": "norm",
    }

    def add_layer(writer):
        writer.add_nextn_predict_layers(1)
        for name, published in names.items():
            writer.add_tensor(
                f"blk.{len(types)}.nextn.{name}.weight",
                whole.tensors[f"mtp.{published}.weight"].numpy() + ("norm" in name),
            )

    [path] = gguf_conversion.write_gguf(
        checkpoint.edited(
            {"num_hidden_layers": len(types) + 1, "layer_types": [*types, "full_attention"]}, layer
        ),
        tmp_path / "m.gguf",
        edit=add_layer,
    )
    assert same(drafted(path, "-", 4096, 0), drafted(whole.save(tmp_path / "model"), "-", 4096, 0))


@pytest.mark.parametrize("clustered", [False, True])
def test_a_gemma_assistant(target, tmp_path, clustered):
    _, folder, model = target("gemma4")
    head = heads.assistant(TARGETS["gemma4"], clustered)
    compare(folder, head.save(tmp_path / "head"), model, references.assistant(head, model), 4)


def same(ours, theirs):
    return (
        ours
        and ours.keys() == theirs.keys()
        and all(np.allclose(ours[key], theirs[key], atol=2e-3) for key in ours)
    )


LLAMA_CPP = {"block_size": heads.BLOCK, "target_layers": [i + 1 for i in heads.AUX_LAYERS]}
WINDOWS = {"attention.sliding_window": 23, "attention.sliding_window_pattern": [True, False]}
GGUF_CASES = {
    "dflash2": (
        heads.dflash2,
        "dflash",
        LLAMA_CPP
        | WINDOWS
        | {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": heads.RANK, "selector_top_k": 16}
        | {"embedding_scale": 3.0, "logit_scale": 0.7, "final_logit_softcapping": 6.0},
    ),
    "reduced": (lambda t: heads.speculators_dspark(t, True), "dflash", LLAMA_CPP),
    "bonsai": (
        heads.bonsai,
        "dspark",
        {
            "dspark.block_size": heads.BLOCK,
            "dspark.mask_token_id": heads.MASK,
            "dspark.target_layers": heads.AUX_LAYERS,
        }
        | {"dspark.markov_rank": heads.RANK, "dspark.log_snr_conditioning": True},
    ),
}


@pytest.mark.parametrize("name", GGUF_CASES)
def test_gguf_gives_what_the_checkpoint_does(target, tmp_path, name):
    make, architecture, settings = GGUF_CASES[name]
    _, folder, _ = target("qwen3")
    head = make(QWEN)
    path = heads.write_gguf(head, tmp_path / "head.gguf", architecture, settings)
    assert same(drafted(folder, path, 4096, 0), drafted(folder, head.save(tmp_path / "head"), 4096, 0))
