"""Models, streams of text, and conversations."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from ._session import Name, OnProgress, Session
from ._values import EngineOptions, Message, Reply, Size, TurnOptions
from ._worker import Call

if TYPE_CHECKING:
    from typing_extensions import Unpack


def load(
    name: Name,
    *,
    budget: Size | None = None,
    held: Size | None = None,
    drafter: Name | None = None,
    on_progress: OnProgress = None,
    **options: Unpack[EngineOptions],
) -> Model:
    """Opens a GGUF file, a checkpoint folder, or org/repo[:QUANT] on the Hugging Face hub.

    The budget is for the whole process, and by default is what is free. `held` is the part of it that the
    rest of the program needs: by default, what the process holds now.
    """
    model = Model()
    try:
        model._session.open(name, drafter, budget, held, options, on_progress)
    except BaseException:
        model.close()
        raise
    return model


class Model:
    """What `load` returns. Any thread may use it, and requests run one at a time."""

    def __init__(self) -> None:
        self._session = Session()
        self._close = weakref.finalize(self, self._session.close)

    def close(self) -> None:
        """Cancels what is under way, and gives back the memory."""
        self._close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stream(
        self, prompt: str, *, system: str | None = None, raw: bool = False, **options: Unpack[TurnOptions]
    ) -> Stream:
        """Starts to answer. With `raw` it continues the prompt as it is, with no chat template."""
        return Stream(self, self._session.start(prompt, opening(system), raw, options))

    def generate(
        self, prompt: str, *, system: str | None = None, raw: bool = False, **options: Unpack[TurnOptions]
    ) -> Reply:
        return self.stream(prompt, system=system, raw=raw, **options).reply()

    def chat(self, messages: Iterable[Message] = (), *, system: str | None = None) -> Chat:
        return Chat(self, [*opening(system), *messages])


def opening(system: str | None) -> list[Message]:
    return [] if system is None else [Message("system", system)]


class Stream:
    """An answer as it is written. Iterating gives its text in pieces, and leaving the loop early stops it."""

    def __init__(self, model: Model, call: Call[Reply], keep: Callable[[Reply], None] | None = None) -> None:
        self._model = model  # which must not be collected meanwhile
        self._call, self._keep = call, keep

    def __del__(self) -> None:
        self._call.cancelled = True  # or the next request would wait for an answer that nobody reads

    def __iter__(self) -> Iterator[str]:
        try:
            yield from self._call.texts()
        finally:
            self.close()
        self._call.result()

    def reply(self) -> Reply:
        """Waits for the end."""
        try:
            return self._call.result()
        finally:
            self.close()

    def close(self) -> None:
        """Stops generating. The reply has what was written until then."""
        reply = self._call.cancel()
        keep, self._keep = self._keep, None
        if keep and reply:
            keep(reply)


class Chat:
    """A conversation. Each turn computes only what is new, even after `messages` has been edited."""

    def __init__(self, model: Model, messages: list[Message]) -> None:
        self.model, self.messages = model, messages
        self._last: Stream | None = None

    def stream(self, text: str, **options: Unpack[TurnOptions]) -> Stream:
        """The message and its reply join `messages` at the end, unless it fails or is stopped before any
        answer. An earlier reply that is still being written is stopped."""
        if self._last:
            self._last.close()
        messages = self.messages

        def keep(reply: Reply) -> None:
            if reply.text or reply.finish != "cancelled":
                messages.extend([Message("user", text), Message("assistant", reply.text, reply.reasoning)])

        self._last = Stream(self.model, self.model._session.start(text, messages, False, options), keep)
        return self._last

    def send(self, text: str, **options: Unpack[TurnOptions]) -> Reply:
        return self.stream(text, **options).reply()
