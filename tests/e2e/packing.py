"""Runs `sluice pack`, and llama.cpp on what it wrote."""

import json
import shutil
import subprocess

import gguf
import pytest
from harness import failure, output


def pack(folder, path, *flags):
    assert output("pack", folder, path, *flags) == ""
    return path


def refusal(folder, path, *flags):
    """The message of a pack that must fail, and leave nothing behind."""
    before = set(path.parent.iterdir())
    message = failure("pack", folder, path, *flags)
    assert set(path.parent.iterdir()) == before
    return message


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def llama_cpp(program, *arguments):
    """Skips the test when llama.cpp is not installed."""
    if not shutil.which(program):
        pytest.skip(f"{program} is not on PATH")
    result = subprocess.run([program, *map(str, arguments)], capture_output=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-2000:]
    return result.stdout


def llama_cpp_tokens(model, text):
    prompt = model.with_name("prompt.txt")
    prompt.write_bytes(text.encode())
    return json.loads(
        llama_cpp("llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", "--no-bos")
    )


def llama_cpp_logits(model, prompt):
    """The prompt's tokens, and a row for each."""
    results = model.with_name("results.gguf")
    flags = ("--threads", 1, "--ctx-size", 256, "--fit", "off", "--flash-attn", "off")
    llama_cpp("llama-results", "-m", model, "-p", prompt, "-o", results, *flags)
    tensors = tensors_of(results)
    tokens = tensors["tokens"].data.tolist()
    return tokens, tensors["logits"].data.reshape(len(tokens), -1)
