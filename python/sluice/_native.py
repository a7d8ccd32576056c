"""The part of sluice.h that this package uses, for ctypes. The tests compare each struct with the header."""

import ctypes as c
import os
import sys
from pathlib import Path
from typing import Any, ClassVar

OFF = MODEL_DEFAULT = -1
MODEL_PENALTY = -1000


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


def terminated(name: str, text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{name} cannot hold a null character")
    return text.encode(errors="surrogateescape")


class Sized(c.Structure):
    """A struct that the caller fills in. Unlike ctypes, it refuses a value that it cannot hold."""

    defaults: ClassVar[dict[str, int]] = {}

    def __init__(self, **values: Any) -> None:
        super().__init__(size=c.sizeof(self), **self.defaults | values)

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, str):
            value = terminated(name, value)
        # ctypes would take a number for the address of a string.
        if isinstance(value, int) and (name, c.c_char_p) in self._fields_:
            raise TypeError(f"{name} cannot be {value}")
        try:
            super().__setattr__(name, value)
        except TypeError:
            raise TypeError(f"{name} cannot be {value!r}") from None
        held = getattr(self, name)
        if isinstance(value, int) and not isinstance(held, float) and held != value:
            raise ValueError(f"{name} cannot be {value}")


class Error(c.Structure):
    _fields_ = fields((c.c_int, "status"), (c.c_char * 1020, "message"))


class Progress(c.Structure):
    _fields_ = fields((c.c_int, "stage"), (c.c_char_p, "item"), (c.c_uint64, "done total"))


OnProgress = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.POINTER(Progress))
OnNotice = c.CFUNCTYPE(None, c.c_void_p, c.c_char_p)
OnText = c.CFUNCTYPE(c.c_bool, c.c_void_p, c.c_void_p, c.c_size_t)


class Observer(Sized):
    _fields_ = fields(
        (c.c_size_t, "size"), (c.c_void_p, "context"), (OnProgress, "progress"), (OnNotice, "notice")
    )


class EngineOptions(Sized):
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.c_uint64, "budget"),
        (c.c_uint32, "threads context_window prefill_chunk"),
        (c.c_char_p, "kernels io"),
        (c.c_uint64, "read_limit"),
        (c.c_uint32, "kv_bits"),
        (c.c_uint64, "kv_budget"),
        (c.POINTER(Observer), "observer"),
        (c.c_char_p, "mode"),
        (c.c_void_p, "drafter"),
        (c.c_int32, "max_draft tree"),
        (c.c_uint32, "accept_top_k"),
        (c.c_bool, "no_lookup_drafts"),
        (c.c_uint32, "drafter_window"),
        (c.c_float, "confidence_threshold"),
        (c.c_char_p, "device"),
        (c.c_uint64, "gpu_budget link_limit"),
        (c.c_int32, "cpu_share"),
    )


class SessionOptions(Sized):
    _fields_ = fields((c.c_size_t, "size"), (c.c_bool, "no_prefix_cache"), (c.c_uint32, "max_batch"))


class Request(Sized):
    defaults: ClassVar = dict.fromkeys(
        ["temperature", "top_k", "top_p", "min_p", "repetition_penalty", "repetition_window"], MODEL_DEFAULT
    ) | dict.fromkeys(["presence_penalty", "frequency_penalty"], MODEL_PENALTY)
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.c_char_p, "prompt"),
        (c.c_size_t, "prompt_length"),
        (c.c_char_p, "system"),
        (c.c_bool, "raw no_thinking"),
        (c.c_uint32, "max_tokens"),
        (c.c_float, "temperature"),
        (c.c_int32, "top_k"),
        (c.c_float, "top_p min_p repetition_penalty presence_penalty frequency_penalty"),
        (c.c_uint64, "seed"),
        (c.POINTER(c.c_char_p), "stop"),
        (c.c_size_t, "stop_count"),
        (c.c_void_p, "context"),
        (OnText, "on_text"),
        (c.c_void_p, "on_logits on_pass"),
        (c.c_int64, "repetition_window"),
    )


class Message(Sized):
    _fields_ = fields((c.c_size_t, "size"), (c.c_int, "role"), (c.c_char_p, "text reasoning"))


class Turn(Sized):
    _fields_ = fields(
        (c.c_size_t, "size"),
        (c.POINTER(Request), "request"),
        (c.POINTER(Message), "history"),
        (c.c_size_t, "history_count"),
        (c.c_char_p, "reasoning_effort"),
        (OnText, "on_reasoning"),
        (OnProgress, "on_progress"),
    )


class Work(c.Structure):
    _fields_ = fields((c.c_uint64, "memory_bytes integer_multiply_adds float_multiply_adds link_bytes"))


class Result(c.Structure):
    _fields_ = fields(
        (c.c_int, "finish"),
        (c.POINTER(c.c_int32), "prompt_tokens tokens"),
        (c.c_size_t, "prompt_count count"),
        (c.c_double, "prefill_seconds decode_seconds"),
        (c.c_uint64, "prefill_bytes_read decode_bytes_read decode_passes expert_uses expert_hits"),
        (c.c_uint64, "budget peak_rss"),
        (c.c_uint32, "threads"),
        (c.c_char_p, "kernels io"),
        (Work, "prefill_work decode_work"),
        (c.c_uint64, "drafted"),
        (c.c_double, "draft_seconds plain_seconds"),
        (c.c_uint32, "accept_top_k"),
        (c.c_size_t, "cached_tokens"),
    )


class Reply(c.Structure):
    _fields_ = fields(
        (c.c_void_p, "context"),
        (c.POINTER(Error), "error"),
        (c.POINTER(Result), "result"),
        (c.c_void_p, "text reasoning"),
        (c.c_size_t, "text_length reasoning_length"),
        (c.c_char_p, "tool_calls"),
        (c.c_uint64, "seed"),
    )


def open_library() -> c.CDLL:
    """The package's own copy, unless SLUICE_LIBRARY names another."""
    name = "libsluice.dylib" if sys.platform == "darwin" else "libsluice.so"
    # An editable install has two folders: the sources, and what was built.
    own = [Path(folder, name) for folder in sys.modules["sluice"].__path__]
    path = os.environ.get("SLUICE_LIBRARY") or next(filter(Path.exists, own), own[0])
    try:
        opened = c.CDLL(str(path))
    except OSError as error:
        raise ImportError(f"cannot load Sluice's library: {error}; install the package again") from None

    handle, error_out, options = c.c_void_p, c.POINTER(Error), c.POINTER(EngineOptions)
    signatures: dict[str, list[Any]] = {
        "sl_version": [c.c_char_p],
        "sl_parse_size": [c.c_bool, c.c_char_p, c.POINTER(c.c_uint64)],
        "sl_model_open": [handle, c.c_char_p, c.POINTER(Observer), error_out],
        "sl_model_close": [None, handle],
        "sl_drafter_open": [handle, c.c_char_p, c.POINTER(Observer), error_out],
        "sl_drafter_find": [c.c_bool, handle, options, c.POINTER(handle), error_out],
        "sl_session_open": [handle, handle, options, c.POINTER(SessionOptions), error_out],
        "sl_session_close": [None, handle],
        "sl_session_submit": [c.c_bool, handle, c.POINTER(Turn), error_out],
        "sl_session_next": [c.POINTER(Reply), handle],
    }
    for function, (result, *arguments) in signatures.items():
        getattr(opened, function).restype = result
        getattr(opened, function).argtypes = arguments
    return opened


library = open_library()
