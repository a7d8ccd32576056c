"""A model's handles in the library, and translation to and from its structs."""

import ctypes as c
import logging
import math
import os
import random
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args

from . import _native as native
from ._native import library
from ._values import (
    EngineOptions,
    Error,
    Finish,
    Message,
    Progress,
    Reply,
    Role,
    Size,
    Stage,
    Status,
    TurnOptions,
)
from ._worker import Call, Worker

Name = str | os.PathLike[str]
OnProgress = Callable[[Progress], object] | None
SIZES = ("read_limit", "kv_budget", "gpu_budget", "link_limit")
AMOUNTS = {"auto": 0, "off": native.OFF, 0: native.OFF}
MIB = 1 << 20


def bytes_of(name: str, size: Size) -> int:
    count, text = c.c_uint64(), size if isinstance(size, str) else f"{size}B"
    if "\0" in text or not library.sl_parse_size(text.encode(), count):
        raise ValueError(f"{name} cannot be {size!r}; give bytes, or a size with a unit, such as '1.5G'")
    return count.value


def resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def check_names(options: Mapping[str, object], known: type) -> None:
    for name in options.keys() - known.__annotations__.keys():
        raise TypeError(f"there is no option {name!r}; choose from {', '.join(known.__annotations__)}")


def engine_options(options: EngineOptions) -> native.EngineOptions:
    check_names(options, EngineOptions)
    values: dict[str, Any] = dict(options)
    for name, value in values.items():
        if name in SIZES:
            values[name] = bytes_of(name, value)
        elif name in ("max_draft", "tree", "cpu_share"):
            values[name] = AMOUNTS.get(value, value)
    return native.EngineOptions(**values)


def message_of(message: Message) -> native.Message:
    if not isinstance(message, Message):
        raise TypeError(f"a message is a sluice.Message(role, text), and not {type(message).__name__}")
    if message.role not in get_args(Role):
        raise ValueError(f"a role cannot be {message.role!r}; choose from {', '.join(get_args(Role))}")
    # A model may write a null character, which must not end its conversation.
    text, reasoning = (part.replace("\0", "\ufffd") for part in (message.text, message.reasoning))
    return native.Message(role=get_args(Role).index(message.role), text=text, reasoning=reasoning or None)


def turn_of(prompt: str, history: Sequence[Message], raw: bool, options: TurnOptions) -> native.Turn:
    check_names(options, TurnOptions)
    if not isinstance(prompt, str):
        raise TypeError(f"a prompt is a str, and not {type(prompt).__name__}")
    values: dict[str, Any] = {"seed": random.SystemRandom().getrandbits(32), **options}
    values = {name: value for name, value in values.items() if not name.startswith("on_")}
    effort, stop = values.pop("reasoning_effort", None), values.pop("stop", ())
    stops = [native.terminated("stop", text) for text in ([stop] if isinstance(stop, str) else stop)]
    request = native.Request(
        prompt=prompt.encode(),
        prompt_length=len(prompt.encode()),
        raw=raw,
        stop=(c.c_char_p * len(stops))(*stops),
        stop_count=len(stops),
        **values,
    )
    return native.Turn(
        request=c.pointer(request),
        history=(native.Message * len(history))(*map(message_of, history)),
        history_count=len(history),
        reasoning_effort=effort,
    )


def text_at(address: int, length: int) -> str:
    return c.string_at(address, length).decode(errors="replace")


def reply_of(reply: native.Reply) -> Reply:
    result = reply.result.contents
    return Reply(
        text=text_at(reply.text, reply.text_length),
        reasoning=text_at(reply.reasoning, reply.reasoning_length),
        finish=get_args(Finish)[result.finish],
        tokens=result.tokens[: result.count],
        prompt_tokens=result.prompt_tokens[: result.prompt_count],
        cached_tokens=result.cached_tokens,
        seed=reply.seed,
        prefill_seconds=result.prefill_seconds,
        decode_seconds=result.decode_seconds,
        bytes_read=result.prefill_bytes_read + result.decode_bytes_read,
    )


def log_notice(_context: object, line: bytes) -> None:
    logging.getLogger("sluice").warning("%s", line.decode(errors="replace"))


class Session:
    def __init__(self) -> None:
        self._model, self._drafter, self._session = c.c_void_p(), c.c_void_p(), c.c_void_p()
        self._held = 0
        self._worker = Worker(self._release)

    def close(self) -> None:
        self._worker.close()

    def _release(self) -> None:
        library.sl_session_close(self._session)
        library.sl_model_close(self._drafter)
        library.sl_model_close(self._model)

    def _checked(self, function: Callable[..., Any], *arguments: object) -> Any:
        error = native.Error()
        if result := function(*arguments, error):
            return result
        raise self._failure(error)

    def _failure(self, error: native.Error, reply: Reply | None = None) -> Error:
        message, status = error.message.decode(errors="replace"), get_args(Status)[error.status]
        if status == "budget" and self._held:
            message += f" (leaving out the {self._held // MIB}M that this process held before)"
        return Error(message, status, reply)

    def _watcher(self, call: Call[Any], report: OnProgress) -> Any:
        def watch(_context: object, pointer: Any) -> bool:
            now = pointer.contents
            if report:
                item = os.fsdecode(now.item) if now.item else None
                call.post(partial(report, Progress(get_args(Stage)[now.stage], item, now.done, now.total)))
            return not (call.cancelled or self._worker.closed)

        return native.OnProgress(watch)

    def open(
        self,
        name: Name,
        drafter: Name | None,
        budget: Size | None,
        held: Size | None,
        options: EngineOptions,
        report: OnProgress,
    ) -> None:
        engine = engine_options(options)
        names = [native.terminated("a model's name", os.fspath(path)) for path in (name, drafter or "")]
        if budget is not None:
            total = bytes_of("budget", budget)
            if held is None:
                own = resident_bytes()
            elif held == 0:
                own = 0
            else:
                own = bytes_of("held", held)
            self._held = math.ceil(own / MIB) * MIB
            if total <= self._held:
                raise Error(
                    f"this process already holds {self._held // MIB}M, which counts against the budget; "
                    "raise the budget, or give held=0 to count only the model's memory",
                    "budget",
                )
            engine.budget = total - self._held

        def work(call: Call[None]) -> None:
            observer = native.Observer(
                progress=self._watcher(call, report), notice=native.OnNotice(log_notice)
            )
            engine.observer = c.pointer(observer)
            self._model.value = self._checked(library.sl_model_open, names[0], observer)
            if drafter:
                self._drafter.value = self._checked(library.sl_drafter_open, names[1], observer)
            else:
                self._checked(library.sl_drafter_find, self._model, engine, self._drafter)
            engine.drafter = self._drafter
            one_at_a_time = native.SessionOptions(max_batch=1)
            self._session.value = self._checked(library.sl_session_open, self._model, engine, one_at_a_time)

        # The library goes on calling the observer.
        self._engine = engine
        self._worker.submit(work).result()

    def start(self, prompt: str, history: Sequence[Message], raw: bool, options: TurnOptions) -> Call[Reply]:
        turn, on_reasoning = turn_of(prompt, history, raw, options), options.get("on_reasoning")

        def work(call: Call[Reply]) -> Reply:
            def answer(_context: object, address: int, length: int) -> bool:
                return call.post(text_at(address, length)) and not self._worker.closed

            def reason(_context: object, address: int, length: int) -> bool:
                return not on_reasoning or call.post(partial(on_reasoning, text_at(address, length)))

            turn.request.contents.on_text = native.OnText(answer)
            turn.on_reasoning = native.OnText(reason)
            turn.on_progress = self._watcher(call, options.get("on_progress"))
            self._checked(library.sl_session_submit, self._session, turn)
            reply = library.sl_session_next(self._session).contents
            if reply.error:
                raise self._failure(reply.error.contents, reply_of(reply))
            return reply_of(reply)

        return self._worker.submit(work)
