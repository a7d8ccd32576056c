"""A vocabulary whose words are consecutive tokens."""

import itertools

from .gguf_file import Keys


def tokenizer(size: int) -> Keys:
    """Byte-level BPE: 256 bytes, then ' a' ... ' z', ' aa' ... in order, then three control tokens."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(b) for b in printable] + [chr(256 + i) for i in range(256 - len(printable))]
    control = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    spellings = (w for n in range(1, 5) for w in itertools.product("abcdefghijklmnopqrstuvwxyz", repeat=n))
    words = ["\u0120" + "".join(w) for w in itertools.islice(spellings, size - 256 - len(control))]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens + words + control,
        "tokenizer.ggml.token_type": [1] * (size - len(control)) + [3] * len(control),
        "tokenizer.ggml.merges": [f"{w[:-1]} {w[-1]}" for w in words],
        "tokenizer.ggml.bos_token_id": size - 3,
        "tokenizer.ggml.eos_token_id": size - 1,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": "{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    }
