"""What goes into the library and comes out of it, as Python values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypedDict

# Each of these is in the order of its enum in sluice.h.
Status = Literal[
    "ok",
    "argument",
    "not_found",
    "format",
    "unsupported",
    "template",
    "budget",
    "context",
    "memory",
    "io",
    "network",
    "cancelled",
]
Stage = Literal["download", "verify", "prefill", "decode", "measure", "pack"]
Finish = Literal["end_of_text", "stop_string", "max_tokens", "context_full", "budget_full", "cancelled"]
Role = Literal["system", "user", "assistant"]

# Bytes, or a number with a binary unit, such as "1.5G".
Size = int | str


class Error(Exception):
    """A failure in the library. Its message is one line: the cause, then the remedy.

    If a turn had begun, `reply` has what it wrote until then.
    """

    def __init__(self, message: str, status: Status, reply: "Reply | None" = None) -> None:
        super().__init__(message, status, reply)
        self.status, self.reply = status, reply

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(frozen=True)
class Progress:
    stage: Stage
    item: str | None  # the file's name
    done: int  # bytes of a file, or tokens
    total: int  # 0 if unknown


@dataclass(frozen=True)
class Message:
    role: Role
    text: str
    reasoning: str = ""


@dataclass(frozen=True)
class Reply:
    text: str
    reasoning: str
    finish: Finish
    tokens: list[int] = field(repr=False)
    prompt_tokens: list[int] = field(repr=False)
    cached_tokens: int  # of the prompt, which were not computed again
    seed: int
    prefill_seconds: float
    decode_seconds: float
    bytes_read: int


class EngineOptions(TypedDict, total=False):
    """As the program's flags of the same names."""

    threads: int
    context_window: int
    prefill_chunk: int
    kernels: str
    io: str
    read_limit: Size
    kv_bits: Literal[4, 8, 16]
    kv_budget: Size
    device: Literal["auto", "cpu", "cuda"]
    gpu_budget: Size
    link_limit: Size
    cpu_share: int | Literal["auto", "off"]
    mode: str
    max_draft: int | Literal["auto", "off"]
    tree: int | Literal["auto", "off"]
    accept_top_k: int
    no_lookup_drafts: bool
    drafter_window: int
    confidence_threshold: float


class TurnOptions(TypedDict, total=False):
    """As the program's flags of the same names. Callbacks run on the thread that reads the reply."""

    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    stop: str | Sequence[str]
    no_thinking: bool
    reasoning_effort: str
    on_reasoning: Callable[[str], object]
    on_progress: Callable[[Progress], object]
