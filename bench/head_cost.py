#!/usr/bin/env python3
"""What a DSpark head's block costs beside the pass that verifies it, at the shapes of Qwen3-8B and its head.

The weights are random, so it says nothing of acceptance. It writes 11 GB of stand-ins if they are missing.
"""

import json
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from common import add_models_flag, add_sluice_flag, make_parser, replacing, safetensors_header
from workloads import model_path, prompt

HIDDEN_SIZE, INTERMEDIATE_SIZE, HEAD_DIM, VOCABULARY = 4096, 12288, 128, 151936
RANK, LAYERS, BLOCK = 256, 5, 7
ROUNDS = 24
CONFIG = {
    "architectures": ["Qwen3DSparkModel"],
    "block_size": BLOCK,
    "confidence_head_with_markov": True,
    "enable_confidence_head": True,
    "head_dim": HEAD_DIM,
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "markov_rank": RANK,
    "mask_token_id": 151669,
    "max_position_embeddings": 40960,
    "model_type": "qwen3",
    "num_attention_heads": 32,
    "num_hidden_layers": LAYERS,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "vocab_size": VOCABULARY,
}
LAYER = {
    **{f"{name}_layernorm": [HIDDEN_SIZE] for name in ("input", "post_attention")},
    **{f"self_attn.{name}_proj": [HIDDEN_SIZE, HIDDEN_SIZE] for name in "qo"},
    **{f"self_attn.{name}_proj": [8 * HEAD_DIM, HIDDEN_SIZE] for name in "kv"},
    **{f"self_attn.{name}_norm": [HEAD_DIM] for name in "qk"},
    **{f"mlp.{name}_proj": [INTERMEDIATE_SIZE, HIDDEN_SIZE] for name in ("gate", "up")},
    "mlp.down_proj": [HIDDEN_SIZE, INTERMEDIATE_SIZE],
}
WEIGHTS = {
    **{f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in LAYER.items()},
    **{name: [VOCABULARY, HIDDEN_SIZE] for name in ("embed_tokens", "lm_head")},
    **{f"markov_head.markov_w{i}": [VOCABULARY, RANK] for i in (1, 2)},
    **{name: [HIDDEN_SIZE] for name in ("hidden_norm", "norm")},
    "fc": [HIDDEN_SIZE, LAYERS * HIDDEN_SIZE],
    "confidence_head.proj": [1, HIDDEN_SIZE + RANK],
}
SHAPES = {f"{name}.weight": shape for name, shape in WEIGHTS.items()} | {"confidence_head.proj.bias": [1]}


def write_weights(path: Path) -> None:
    """Writes the head in BF16, as it is published. Its output matrix differs from the stand-in's, so Sluice
    cannot share the two."""
    noise = np.random.default_rng(0).standard_normal(10_000_019, np.float32) / 64
    tile = (noise.view(np.uint32) >> 16).astype("<u2").tobytes()
    header, size = safetensors_header(SHAPES, "BF16")
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(header)
        for start in range(0, size, len(tile)):
            file.write(tile[: size - start])


def head_for(weights: Path, folder: Path, layer_ids: list[int], target_layers: int) -> Path:
    config = CONFIG | {"num_target_layers": target_layers, "target_layer_ids": layer_ids}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").symlink_to(weights)
    return folder


def time_rounds(sluice: Path, model: Path, head: Path, words: int) -> tuple[float, float]:
    """Returns the median seconds of drafting and of verifying. The first rounds, which load weights, are
    left out."""
    with tempfile.NamedTemporaryFile() as record:
        command = [sluice, "generate", model, "--drafter", head, "--raw"]
        command += ["--temperature", 0, "--budget", "12G"]
        command += ["--tree", "off", "--max-draft", BLOCK, "--no-lookup-drafts", "--passes-out", record.name]
        command += ["--max-tokens", ROUNDS + BLOCK]
        subprocess.run([*map(str, command)], input=prompt(words).encode(), check=True, capture_output=True)
        passes = [json.loads(line) for line in Path(record.name).read_text().splitlines()]
    full = [one for one in passes[3:] if one["rows"] == BLOCK + 1]
    drafting, verifying = (statistics.median(one[key] for one in full) for key in ("draft_s", "pass_s"))
    return drafting, verifying


def main() -> None:
    parser = make_parser(__doc__)
    add_models_flag(parser)
    add_sluice_flag(parser)
    parser.add_argument("--contexts", type=int, nargs="*", default=[4200, 8400], metavar="TOKENS")
    args = parser.parse_args()
    whole, shallow = model_path(args.models, "8b"), model_path(args.models, "8b-5-layers")
    weights = args.models / "8b-dspark.safetensors"
    if not weights.exists():
        write_weights(weights)

    with tempfile.TemporaryDirectory() as folder:
        head = head_for(weights, Path(folder) / "whole", [1, 9, 17, 25, 33], 36)
        drafting, verifying = time_rounds(args.sluice, whole, head, 32)
        print(f"drafting {drafting:.3f} s, verifying {verifying:.3f} s: {drafting / verifying:.1%}")
        # A shallow model prefills a long prompt sooner, and leaves the head's work the same.
        head = head_for(weights, Path(folder) / "shallow", list(range(-1, LAYERS - 1)), LAYERS)
        for words in args.contexts:
            drafting, _ = time_rounds(args.sluice, shallow, head, words)
            print(f"drafting after {words} tokens: {drafting:.3f} s")


if __name__ == "__main__":
    main()
