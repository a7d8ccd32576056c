#!/usr/bin/env python3
"""Tokens a pass of the pair that train_head.py made: in Sluice, and in the dflash package's own loop."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import BUILD, make_parser
from dflash.model import DFlashDraftModel, dflash_generate
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

SLUICE = BUILD / "sluice"
Decoded = tuple[list[int], float]  # a reply, and the passes that it took after its first token


def in_sluice(folder: Path, prompt: str, count: int, policy: list[str]) -> Decoded:
    with tempfile.NamedTemporaryFile() as file:
        command = [str(SLUICE), "generate", str(folder / "target"), "--drafter", str(folder / "head")]
        command += ["--raw", f"--prompt={prompt}", "--temperature", "0", "--max-tokens", str(count)]
        command += ["--no-lookup-drafts", "--metrics-json", file.name, *policy]
        subprocess.run(command, check=True, capture_output=True)
        metrics = json.loads(Path(file.name).read_text())
    return metrics["token_ids"], (len(metrics["token_ids"]) - 1) / metrics["tokens_per_pass"]


def in_reference(target: Any, head: Any, prompt: list[int], count: int) -> Decoded:
    passes = []
    with target.register_forward_hook(lambda *_: passes.append(1)):
        ids = dflash_generate(head, target, torch.tensor([prompt]), count, None)
    return ids[0, len(prompt) :].tolist(), len(passes) - 1


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tokens", type=int, default=96)
    args = parser.parse_args()
    folder, count = args.folder, args.tokens
    target = AutoModelForCausalLM.from_pretrained(folder / "target", dtype=torch.float32)
    head = DFlashDraftModel.from_pretrained(folder / "head", dtype=torch.float32)
    tokenizer = Tokenizer.from_file(str(folder / "target/tokenizer.json"))
    prompts = json.loads((folder / "prompts.json").read_text())

    drafts = str(head.block_size - 1)
    policies = {
        f"chain of {drafts}": ["--tree", "off", "--max-draft", drafts],
        "tree of 15": ["--tree", "15"],
    }
    reference = [in_reference(target, head, tokenizer.encode(prompt).ids, count) for prompt in prompts]
    results = {"dflash's loop": reference}
    for name, policy in policies.items():
        results[f"Sluice, {name}"] = [in_sluice(folder, prompt, count, policy) for prompt in prompts]
    for name, runs in results.items():
        rate = sum(len(reply) - 1 for reply, _ in runs) / sum(passes for _, passes in runs)
        same = sum(ours[0] == theirs[0] for ours, theirs in zip(runs, reference, strict=True))
        print(f"{name}: {rate:.3f} tokens a pass; {same} of {len(prompts)} replies are the reference's")


if __name__ == "__main__":
    main()
