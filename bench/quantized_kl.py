#!/usr/bin/env python3
"""How much do Sluice's and llama.cpp's products with quantized weights cost in accuracy?

The truth is transformers in float32 on the file's own dequantized weights, so only the engines' arithmetic
is measured. Sluice answers each prompt greedily; the other two are fed the same token ids. Fails when
Sluice's mean KL divergence is more than 1.2 times llama.cpp's.

Needs tests/requirements.txt and llama-cpp-python. Takes llama, qwen2, qwen3, qwen3moe and granitemoe
models, each in one file.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
import transformers
from common import add_sluice_flag, make_parser
from numpy.typing import NDArray

Rows = NDArray[np.float32]

LIMIT = 1.2
CONTEXT = 2048
MODEL_TYPES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "granitemoe": "granitemoe",
}
# GGUF files of these have the rows of q and k permuted, so that RoPE rotates neighbours.
ADJACENT_ROPE = ("llama", "granitemoe")
SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "num_local_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
}
SCALING = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
}


class Dequantized:
    """A GGUF file's settings and weights, in the form that transformers has them."""

    def __init__(self, path: Path) -> None:
        self.reader = gguf.GGUFReader(path)
        self.tensors = {tensor.name: tensor for tensor in self.reader.tensors}
        self.architecture = self.reader.fields["general.architecture"].contents()
        if self.architecture not in MODEL_TYPES or "split.count" in self.reader.fields:
            sys.exit(f"{path} is split, or is none of {', '.join(MODEL_TYPES)}")
        self.config = transformers.AutoConfig.for_model(
            MODEL_TYPES[self.architecture],
            vocab_size=int(self.tensors["token_embd.weight"].shape[1]),
            tie_word_embeddings="output.weight" not in self.tensors,
            norm_topk_prob=True,
            rope_scaling=self.settings(SCALING) or None,
            **self.settings(SETTINGS),
        )
        [family] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self.names = gguf.get_tensor_name_map(family, self.config.num_hidden_layers)

    def settings(self, keys: dict[str, str]) -> dict[str, Any]:
        fields = {name: self.reader.get_field(f"{self.architecture}.{key}") for name, key in keys.items()}
        return {name: field.contents() for name, field in fields.items() if field}

    def read(self, name: str) -> torch.Tensor:
        tensor = self.tensors[name]
        return torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))

    def parameter(self, name: str) -> torch.Tensor:
        if ".experts." in name or ".router." in name:
            role = name.rpartition(".")[2]
            parts = {
                "gate_up_proj": ["gate_exps", "up_exps"],
                "down_proj": ["down_exps"],
                "weight": ["gate_inp"],
            }
            return torch.cat([self.read(f"blk.{name.split('.')[2]}.ffn_{p}.weight") for p in parts[role]], 1)

        rows = self.read(self.names.get_name(name, try_suffixes=(".weight", ".bias")) or name)
        if self.architecture in ADJACENT_ROPE and (".q_proj." in name or ".k_proj." in name):
            heads = self.config.num_attention_heads if ".q_proj." in name else self.config.num_key_value_heads
            return rows.reshape(heads, -1, 2, *rows.shape[1:]).transpose(1, 2).reshape(rows.shape)
        return rows

    def model(self) -> Any:
        factory: Any = transformers.AutoModelForCausalLM
        model = factory.from_config(self.config, dtype=torch.float32, attn_implementation="eager").eval()
        for name, parameter in model.named_parameters():
            parameter.data.copy_(self.parameter(name))
        if "rope_freqs.weight" in self.tensors:
            model.model.rotary_emb.inv_freq /= self.read("rope_freqs.weight")
        return model


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    tokens: list[int]
    logits: Rows


def ask_sluice(program: Path, model: Path, prompt: str, count: int) -> Answer:
    # Sluice refuses to write logits to memory, which is where some systems have /tmp.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        logits, metrics = f"{folder}/logits", f"{folder}/metrics"
        flags = ["--prompt", prompt, "--temperature", "0", "--max-tokens", str(count)]
        outputs = ["--logits-out", logits, "--metrics-json", metrics]
        subprocess.run([program, "generate", model, *flags, *outputs], stdout=subprocess.DEVNULL, check=True)
        figures = json.loads(Path(metrics).read_text())
        rows = np.fromfile(logits, np.float32).reshape(len(figures["token_ids"]), -1)
    return Answer(figures["prompt_token_ids"], figures["token_ids"], rows)


def peer_logits(peer: Any, answer: Answer) -> Rows:
    """Feeds the prompt in one batch and then a token at a time, as in real use, because llama.cpp's
    arithmetic depends on the batch's size."""
    peer.reset()
    rows = []
    for batch in [answer.prompt, *([token] for token in answer.tokens[:-1])]:
        peer.eval(batch)
        rows.append(
            np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(peer.ctx, -1), (peer.n_vocab(),)).copy()
        )
    return np.stack(rows)


def true_log_probabilities(model: Any, answer: Answer) -> torch.Tensor:
    with torch.inference_mode():
        ids = torch.tensor([answer.prompt + answer.tokens[:-1]])
        logits: torch.Tensor = model(ids, use_cache=False, logits_to_keep=len(answer.tokens)).logits[0]
    return logits.double().log_softmax(-1)


def total_kl(truth: torch.Tensor, logits: Rows) -> float:
    return float((truth.exp() * (truth - torch.tensor(logits).double().log_softmax(-1))).sum())


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path, help="a quantized GGUF file")
    parser.add_argument("prompts", type=Path, help='a folder of *.jsonl files with {"turns": [PROMPT]} lines')
    parser.add_argument("--tokens", type=int, default=32, help="most tokens in each answer (default: 32)")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="use every Nth prompt")
    add_sluice_flag(parser)
    args = parser.parse_args()

    lines = [line for path in sorted(args.prompts.glob("*.jsonl")) for line in path.read_bytes().splitlines()]
    prompts = [json.loads(line)["turns"][0] for line in lines[:: args.every]]
    if not prompts:
        parser.error(f"{args.prompts} holds no prompts")

    answers = [ask_sluice(args.sluice, args.model, prompt, args.tokens) for prompt in prompts]
    model = Dequantized(args.model).model()
    peer = llama_cpp.Llama(str(args.model), n_ctx=CONTEXT, verbose=False)
    ours = theirs = 0.0
    for answer in answers:
        truth = true_log_probabilities(model, answer)
        ours += total_kl(truth, answer.logits)
        theirs += total_kl(truth, peer_logits(peer, answer))

    positions = sum(len(answer.tokens) for answer in answers)
    print(
        f"{args.model.name}: {len(prompts)} prompts, {positions} positions, mean KL "
        f"Sluice {ours / positions:.3e}, llama.cpp {theirs / positions:.3e}, ratio {ours / theirs:.2f}"
    )
    return 0 if ours <= LIMIT * theirs else 1


if __name__ == "__main__":
    sys.exit(main())
