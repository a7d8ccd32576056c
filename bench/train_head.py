#!/usr/bin/env python3
"""Trains a small Qwen3 on Python's standard library, and then a DFlash head for it with SpecForge's trainer.

Unlike random weights, the pair has an acceptance rate worth comparing, which head_yield.py does.
"""

import json
import random
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from common import make_parser
from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
from specforge.modeling.draft.dflash import DFlashDraftModel
from tokenizers import ByteLevelBPETokenizer
from transformers import GenerationConfig, Qwen3Config, Qwen3ForCausalLM

VOCABULARY, MASK = 8192, "<|mask|>"
PROMPT_TOKENS, REPLY_TOKENS, BLOCK = 64, 128, 8
LAYERS, TARGET_LAYER_IDS = 6, [1, 3, 4]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def configure(layers: int) -> Any:
    return Qwen3Config.from_dict(
        {
            "head_dim": 64,
            "hidden_size": 512,
            "intermediate_size": 1024,
            "max_position_embeddings": 512,
            "num_attention_heads": 8,
            "num_hidden_layers": layers,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
            "vocab_size": VOCABULARY,
        }
    )


def read_sources(most: int) -> list[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
    texts = [path.read_text(errors="ignore") for path in paths if "-packages" not in str(path)][:most]
    random.Random(0).shuffle(texts)
    return [text for text in texts if len(text) > 4000]


def windows(tokens: torch.Tensor, count: int, length: int) -> torch.Tensor:
    starts = torch.randint(len(tokens) - length, (count, 1), device=DEVICE)
    return tokens[starts + torch.arange(length, device=DEVICE)]


def fit(model: torch.nn.Module, loss_of_a_batch: Callable[[], Any], steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps, pct_start=0.1)
    for step in range(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            loss = loss_of_a_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 250 == 0 or step == steps - 1:
            print(f"{type(model).__name__} step {step}: loss {loss.item():.3f}", flush=True)
    model.eval().requires_grad_(False)


def train_target(tokens: torch.Tensor, steps: int, batch: int) -> Any:
    target: Any = Qwen3ForCausalLM(configure(LAYERS))

    def loss() -> Any:
        ids = windows(tokens, batch, PROMPT_TOKENS + REPLY_TOKENS)
        return target(ids, labels=ids).loss

    fit(target.to(DEVICE), loss, steps)
    return target


def train_head(target: Any, tokens: torch.Tensor, mask: int, steps: int, batch: int) -> Any:
    """Trains on the target's own greedy replies, as published heads are trained."""
    greedy = GenerationConfig(do_sample=False, max_new_tokens=REPLY_TOKENS, pad_token_id=mask)
    prompts = windows(tokens, steps * batch // 8, PROMPT_TOKENS)
    texts = torch.cat([target.generate(part, greedy) for part in prompts.split(4096)])

    config = configure(2)
    config.update({"block_size": BLOCK, "num_target_layers": LAYERS})
    config.dflash_config = {"mask_token_id": mask, "target_layer_ids": TARGET_LAYER_IDS}
    head = DFlashDraftModel(config).to(DEVICE)
    trainer = OnlineDFlashModel(head, target.lm_head, target.model.embed_tokens, mask, BLOCK, "sdpa", 32, 4.0)

    def loss() -> Any:
        ids = texts[torch.randint(len(texts), (batch,))]
        states = target.model(ids, output_hidden_states=True).hidden_states
        in_reply = (torch.arange(ids.shape[1], device=DEVICE) >= PROMPT_TOKENS).float().expand_as(ids)
        return trainer(ids, torch.cat([states[layer + 1] for layer in TARGET_LAYER_IDS], -1), in_reply)[0]

    fit(head, loss, steps)
    return head


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("folder", type=Path, help="gets target/, head/ and prompts.json")
    parser.add_argument("--steps", type=int, default=2000, help="for each of the two models")
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--files", type=int, default=10_000, help="the most source files to read")
    args = parser.parse_args()
    torch.manual_seed(0)

    texts = read_sources(args.files)
    held_out, texts = texts[:24], texts[24:]
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, VOCABULARY, special_tokens=[MASK], show_progress=False)
    tokens = torch.tensor([i for text in tokenizer.encode_batch(texts) for i in text.ids], device=DEVICE)
    print(f"{len(tokens)} tokens")
    target = train_target(tokens, args.steps, args.batch)
    head = train_head(target, tokens, tokenizer.token_to_id(MASK), args.steps, args.batch)

    target.bfloat16().save_pretrained(args.folder / "target")
    head.bfloat16().save_pretrained(args.folder / "head")
    tokenizer.save(str(args.folder / "target/tokenizer.json"))
    prompts = [
        tokenizer.decode(tokenizer.encode(text[len(text) // 2 :]).ids[:PROMPT_TOKENS]) for text in held_out
    ]
    (args.folder / "prompts.json").write_text(json.dumps(prompts))


if __name__ == "__main__":
    main()
