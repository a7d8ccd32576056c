"""A byte-level tokenizer with a few merges and a chat template, and prompts for it."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
WORDS = ["the", "gate", "lets", "water", "run", "down", "from", "lake", "to", "mill", "and", "wheel", "turns"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)


def _build():
    tokens = CONTROL + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = []
    for word in WORDS:
        start = "Ġ"
        for letter in word:
            if start + letter not in tokens:
                merges.append((start, letter))
                tokens.append(start + letter)
            start += letter
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL)
    return tokenizer


TOKENIZER = _build()


def encode(text):
    return TOKENIZER.encode(text).ids


def files():
    """The tokenizer's part of a checkpoint folder, by file name."""
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_bos_token": False,
        "bos_token": CONTROL[0],
        "eos_token": CONTROL[2],
        "chat_template": TEMPLATE,
    }
    return {"tokenizer.json": TOKENIZER.to_str(), "tokenizer_config.json": json.dumps(settings)}


def prompt_of(count):
    """Varied text of exactly `count` tokens."""
    choose = random.Random(count).choice
    return "".join(
        choose([" " + choose(WORDS), choose("ABCDEFGHIJKLMNOP0123456789.,;:!?")]) for _ in range(count)
    )
