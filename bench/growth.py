#!/usr/bin/env python3
"""How the engine's bookkeeping grows with the context, and with the number of experts.

It writes models so narrow that bookkeeping is most of their work, and prints the CPU time and the peak memory
of the program at two sizes.
"""

import contextlib
import http.client
import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from common import BUILD, make_parser, safetensors_header, serving

SLUICE = Path(os.environ.get("SLUICE_BUILD", BUILD)) / "sluice"
HIDDEN_SIZE, VOCABULARY, ACTIVE_EXPERTS = 32, 50, 8
SAMPLED = {"temperature": 2, "seed": 1}


def shapes(layers: int, experts: int) -> dict[str, list[int]]:
    square = [HIDDEN_SIZE, HIDDEN_SIZE]
    top = {
        "model.embed_tokens": [VOCABULARY, HIDDEN_SIZE],
        "lm_head": [VOCABULARY, HIDDEN_SIZE],
        "model.norm": [HIDDEN_SIZE],
    }
    layer = {"input_layernorm": [HIDDEN_SIZE], "post_attention_layernorm": [HIDDEN_SIZE]}
    layer |= {f"self_attn.{name}_proj": square for name in "qkvo"}
    if experts:
        layer |= {
            "self_attn.q_norm": [HIDDEN_SIZE],
            "self_attn.k_norm": [HIDDEN_SIZE],
            "mlp.gate": [experts, HIDDEN_SIZE],
        }
    for mlp in [f"mlp.experts.{i}" for i in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.{name}_proj": square for name in ("gate", "up", "down")}
    every = top | {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in every.items()}


def write_model(folder: Path, layers: int, experts: int = 0, window: int | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "qwen3_moe" if experts else "mistral",
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 65536,
        "sliding_window": window,
    } | dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"), HIDDEN_SIZE)
    routing = {"num_experts": experts, "num_experts_per_tok": ACTIVE_EXPERTS} if experts else {}
    (folder / "config.json").write_text(json.dumps(config | routing))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    vocabulary = {chr(ord("A") + token): token for token in range(VOCABULARY)}
    tokenizer = {"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "merges": [], "vocab": vocabulary}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    header, size = safetensors_header(shapes(layers, experts), "F16")
    with (folder / "model.safetensors").open("wb") as out:
        out.write(header)
        out.write((np.random.default_rng(1).random(size // 2, np.float32) - 0.5).astype(np.float16).tobytes())
    return folder


@contextlib.contextmanager
def reporting(title: str) -> Iterator[list[str]]:
    """Prints a row with the CPU time of the programs that end meanwhile. Yields the parts of its title."""
    parts, before = [title], os.times()
    yield parts
    after = os.times()
    user, system = after.children_user - before.children_user, after.children_system - before.children_system
    print(f"| {', '.join(parts)} | {user:.2f} s | {system:.2f} s |", flush=True)


def time_command(title: str, *arguments: object) -> None:
    with reporting(title):
        subprocess.run(
            [*map(str, (SLUICE, *arguments, "--threads", 1))], stdout=subprocess.DEVNULL, check=True
        )


def converse(port: int, tokens: int) -> None:
    """Sends half of the tokens as a prompt and has the rest generated, with a penalty, stop strings and
    lookup drafts. A second request then continues the same text."""
    text = "".join(chr(ord("A") + token) for token in np.random.default_rng(1).integers(26, size=tokens // 2))
    for count in (tokens // 2, 1):
        body = {"prompt": text, "max_tokens": count, "frequency_penalty": 0.001, "stop": ["A" * 99, "AB" * 9]}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/completions", json.dumps(body | SAMPLED))
        text += json.load(connection.getresponse())["choices"][0]["text"]
    assert len(text) == tokens + 1


def time_server(model: Path, tokens: int) -> None:
    shutil.rmtree(model / "prefixes", ignore_errors=True)
    command = [SLUICE, "serve", model, "--budget", "160M", "--cache-dir", model / "prefixes", "--threads", 1]
    with reporting(f"{model.name}, {tokens} tokens") as title, serving(command) as (pid, port):
        converse(port, tokens)
        [peak_kib] = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        title.append(f"{int(peak_kib) // 1024} MiB")


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path, help="for the models, on a disk")
    folder = parser.parse_args().folder
    print("| Run | User | System |\n| --- | --- | --- |")
    for name, window in (("windowed", 128), ("attention", None)):
        for tokens in (4_000, 40_000):
            time_server(write_model(folder / name, layers=1, window=window), tokens)
    for experts in (64, 640):
        model = write_model(folder / "experts", layers=60, experts=experts)
        time_command(f"plan, {60 * experts} experts", "plan", model, "--quick")
        flags = ("--raw", "--prompt", "AB", "--max-tokens", 200, "--temperature", 2, "--seed", 1)
        budget = f"{40 + experts // 2}M"
        time_command(f"200 tokens, {60 * experts} experts", "generate", model, *flags, "--budget", budget)


if __name__ == "__main__":
    main()
