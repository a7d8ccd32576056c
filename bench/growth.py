"""How the engine's bookkeeping grows with the context, and with the number of experts.

    python bench/growth.py FOLDER

It writes models there that are so narrow that bookkeeping is most of their work, and prints the CPU time and
the peak memory of the program at two sizes. FOLDER must be on a disk.
"""

import argparse
import http.client
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np

SLUICE = Path(os.environ.get("SLUICE_BUILD", Path(__file__).resolve().parents[1] / "build")) / "sluice"
WIDTH, VOCABULARY, CHOSEN = 32, 50, 8
SAMPLED = {"temperature": 2, "seed": 1}


def shapes(layers: int, experts: int) -> dict[str, list[int]]:
    square = [WIDTH, WIDTH]
    found = {"model.embed_tokens": [VOCABULARY, WIDTH], "lm_head": [VOCABULARY, WIDTH], "model.norm": [WIDTH]}
    layer = {"input_layernorm": [WIDTH], "post_attention_layernorm": [WIDTH]}
    layer |= {f"self_attn.{name}_proj": square for name in "qkvo"}
    if experts:
        layer |= {"self_attn.q_norm": [WIDTH], "self_attn.k_norm": [WIDTH], "mlp.gate": [experts, WIDTH]}
    for mlp in [f"mlp.experts.{i}" for i in range(experts)] or ["mlp"]:
        layer |= {f"{mlp}.{name}_proj": square for name in ("gate", "up", "down")}
    return found | {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}


def write_model(folder: Path, layers: int, experts: int = 0, window: int | None = None) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "model_type": "qwen3_moe" if experts else "mistral",
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 65536,
        "sliding_window": window,
    } | dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim"), WIDTH)
    routing = {"num_experts": experts, "num_experts_per_tok": CHOSEN} if experts else {}
    (folder / "config.json").write_text(json.dumps(config | routing))
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": False}))
    vocabulary = {chr(ord("A") + token): token for token in range(VOCABULARY)}
    tokenizer = {"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "merges": [], "vocab": vocabulary}}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    header, end = {}, 0
    for name, shape in shapes(layers, experts).items():
        start, end = end, end + 2 * int(np.prod(shape))
        header[f"{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as out:
        out.write(len(text).to_bytes(8, "little") + text)
        out.write((np.random.default_rng(1).random(end // 2, np.float32) - 0.5).astype(np.float16).tobytes())
    return folder


def report(name: str, process: subprocess.Popen[str]) -> None:
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, process.communicate()
    print(f"| {name} | {usage.ru_utime:.2f} s | {usage.ru_stime:.2f} s |", flush=True)


def start(*arguments: object) -> subprocess.Popen[str]:
    command = [str(word) for word in (SLUICE, *arguments, "--threads", 1)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def converse(model: Path, tokens: int) -> None:
    """Half prompt and half reply, with a penalty, stop strings and lookup drafts. Then it is resumed."""
    shutil.rmtree(model / "prefixes", ignore_errors=True)
    server = start("serve", model, "--port", 0, "--budget", "160M", "--cache-dir", model / "prefixes")
    assert server.stderr
    port = next(
        int(found[1]) for line in server.stderr if (found := re.search(r"listening on .*:(\d+)", line))
    )
    text = "".join(chr(ord("A") + token) for token in np.random.default_rng(1).integers(26, size=tokens // 2))
    for count in (tokens // 2, 1):
        body = {"prompt": text, "max_tokens": count, "frequency_penalty": 0.001, "stop": ["A" * 99, "AB" * 9]}
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/v1/completions", json.dumps(body | SAMPLED))
        text += json.load(connection.getresponse())["choices"][0]["text"]
    assert len(text) == tokens + 1
    peak = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]
    server.terminate()
    report(f"{model.name}, {tokens} tokens, {int(peak) // 1024} MiB", server)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    print("| Run | User | System |\n| --- | --- | --- |")
    for name, window in (("windowed", 128), ("attention", None)):
        for tokens in (4_000, 40_000):
            converse(write_model(folder / name, layers=1, window=window), tokens)
    for experts in (64, 640):
        model = write_model(folder / "experts", layers=60, experts=experts)
        report(f"plan, {60 * experts} experts", start("plan", model, "--quick"))
        flags = ("--raw", "--prompt", "AB", "--max-tokens", 200, "--temperature", 2, "--seed", 1)
        budget = f"{40 + experts // 2}M"
        report(f"200 tokens, {60 * experts} experts", start("generate", model, *flags, "--budget", budget))


if __name__ == "__main__":
    main()
