"""Tiny GGUF models with some keys and tensors changed."""

import re

import gguf
import numpy as np
from generation import generate
from gguf_conversion import write_gguf
from tiny_tokenizer import prompt_of


def edited_gguf(source, path, keys=None, tensors=None, renames=None, architecture=None):
    """A key that starts with a dot is the architecture's. A key or tensor of None is removed.

    `renames` has a replacement for each pattern in the tensors' names.
    """

    def edit(writer):
        settings, stored = writer.kv_data[0], writer.tensors[0]
        for short, value in (keys or {}).items():
            key = writer.arch + short if short.startswith(".") else short
            settings.pop(key, None)
            if type(value) is int:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, rows in (tensors or {}).items():
            if rows is None:
                del stored[name]
            else:
                writer.add_tensor(name, np.float32(rows))
        for pattern, replacement in (renames or {}).items():
            assert any(re.search(pattern, name) for name in stored), pattern
            stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored.items()}
        writer.tensors[0] = stored
        if architecture:
            settings["general.architecture"].value = architecture
            writer.kv_data[0] = {
                re.sub(rf"^{writer.arch}\.", f"{architecture}.", k): v for k, v in settings.items()
            }

    return write_gguf(source, path, edit=edit)[0]


def logits_of(model):
    """Returns the logits after a prompt that is longer than the tiny models' sliding windows."""
    flags = ("--raw", "--prompt", prompt_of(50), "--max-tokens", 1, "--context-window", 256)
    return generate(model, *flags).logits
