"""Makes MXFP4 and block FP8 checkpoints, each with its dequantized copy. The MLX tests share some helpers."""

import json
import subprocess

import numpy as np
import torch
from generation import SAMPLED, generate, plan, smallest_budget
from harness import BUILD
from safetensors.torch import save_file
from tiny_tokenizer import prompt_of
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


def save(checkpoint, folder):
    """Keeps each tensor's type, which Checkpoint.save does not. Codes and scales land in different files."""
    checkpoint.edited(tensors=dict.fromkeys(checkpoint.tensors)).save(folder)
    (folder / "model.safetensors").unlink()
    for shard in range(2):
        part = {key: t.contiguous() for key, t in checkpoint.tensors.items() if ("scale" in key) == shard}
        save_file(part, folder / f"model-{shard + 1:05}-of-00002.safetensors", {"format": "pt"})
    return folder


def save_bare(tensors, config, folder):
    """Saves only these tensors and this config, which need not make a model."""
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def decoded(folder, name):
    command = [BUILD / "tests" / "decode_tensor", folder, name]
    return np.frombuffer(subprocess.run(command, capture_output=True, check=True).stdout, "<f4")


def fp8_config(block):
    method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return {"quantization_config": method | {"weight_block_size": list(block)}}


def spread(scales, block, shape):
    """Expands block scales to one scale for each weight."""
    wide = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return wide[..., : shape[-2], : shape[-1]]


def in_fp8(checkpoint, block):
    """Returns the quantized and the dequantized checkpoint. Scales vary widely, so a wrong one shows."""
    generator, codes, floats = torch.Generator().manual_seed(0), {}, {}
    for name, tensor in checkpoint.tensors.items():
        if tensor.ndim >= 2 and ("proj" in name or "put_linear" in name):
            grid = (
                *tensor.shape[:-2],
                *(-(-size // step) for size, step in zip(tensor.shape[-2:], block, strict=True)),
            )
            scales = tensor.abs().max() / 448 * (1 + 7 * torch.rand(grid, generator=generator))
            each = spread(scales, block, tensor.shape)
            codes[name], codes[f"{name}_scale_inv"] = (tensor / each).to(torch.float8_e4m3fn), scales
            floats[name] = codes[name].float() * each
    return checkpoint.edited(fp8_config(block), codes), checkpoint.edited(tensors=floats)


MXFP4_CONFIG = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}}


def in_mxfp4(checkpoint):
    """Like in_fp8, for gpt-oss. The experts get random codes of about their original magnitude."""
    generator, codes, floats = torch.Generator().manual_seed(0), {}, {}
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensor.shape
            grid, exponent = (experts, rows, columns // 32), 127 + round((tensor.std() / 3).log2().item())
            blocks = torch.randint(256, (*grid, 16), generator=generator, dtype=torch.uint8)
            scales = torch.randint(exponent - 2, exponent + 2, grid, generator=generator, dtype=torch.uint8)
            codes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            floats[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return checkpoint.edited(MXFP4_CONFIG, codes), checkpoint.edited(tensors=floats)


def check_same_bits(folder):
    """Checks that budget, chunking and I/O leave the logits alone. Returns the smallest budget's metrics."""

    def run(*flags):
        prompt = ("--raw", "--prompt", prompt_of(12), "--max-tokens", 8)
        return generate(folder, *prompt, *SAMPLED, "--mode", "baseline", *flags)

    resident, streamed = run("--budget", "2G"), run(*smallest_budget(folder, 20, "--threads", 3))
    assert streamed.logits.tobytes() == resident.logits.tobytes()
    assert run("--prefill-chunk", 5, "--io", "threads").logits.tobytes() == resident.logits.tobytes()
    return streamed.metrics


def check_streaming(folder):
    """Like check_same_bits, and checks that weights are reread. Returns their size in the plan."""
    metrics, figures = check_same_bits(folder), plan(folder)
    weights = figures["dense_bytes"] + figures["expert_bytes"]
    assert metrics["decode_bytes_read"] > weights
    return weights
