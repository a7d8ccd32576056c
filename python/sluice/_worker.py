"""Calls into the library run on a thread of their own.

That turns the library's callbacks into something to iterate over, and leaves the main thread free to take
Ctrl-C, which inside a callback would be lost.
"""

import os
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Event = str | Callable[[], object]


class Call(Generic[T]):
    """One piece of work. While it runs it posts text, and functions that the waiting thread is to call."""

    def __init__(self, work: Callable[["Call[T]"], T]) -> None:
        self._work = work
        self._events: queue.SimpleQueue[Event | None] = queue.SimpleQueue()
        self._done = threading.Event()
        self._error: Exception | None = None
        self._process = os.getpid()
        self.cancelled = False

    def run(self) -> None:
        try:
            self._value = self._work(self)
        except Exception as error:
            self._error = error
        del self._work
        self._done.set()
        self._events.put(None)

    def post(self, event: Event) -> bool:
        """Queues an event, and returns whether the work should go on."""
        self._events.put(event)
        return not self.cancelled

    def cancel(self) -> T | None:
        """Waits for the work to end, and gives its result unless it failed."""
        self.cancelled = True
        if os.getpid() != self._process:
            return None
        self._done.wait()
        return None if self._error else self._value

    def texts(self) -> Iterator[str]:
        """Leaving early, by choice or by an exception, cancels the work."""
        try:
            while not (self._done.is_set() and self._events.empty()):
                event = self._events.get()
                if isinstance(event, str):
                    yield event
                elif event:
                    event()
        finally:
            self.cancel()

    def result(self) -> T:
        for _ in self.texts():
            pass
        if self._error:
            raise self._error
        return self._value


class Worker:
    """Runs calls in order, all on one thread: io_uring cancels the reads of a thread that ends."""

    def __init__(self, release: Callable[[], None]) -> None:
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._process = os.getpid()
        self.closed = False
        self._thread = threading.Thread(target=self._serve, args=(release,), name="sluice", daemon=True)
        self._thread.start()

    def _serve(self, release: Callable[[], None]) -> None:
        for run in iter(self._calls.get, None):
            run()
        release()

    def submit(self, work: Callable[[Call[T]], T]) -> Call[T]:
        if os.getpid() != self._process:
            raise RuntimeError("a model does not survive a fork; load it in the process that uses it")
        call = Call(work)
        with self._lock:
            if self.closed:
                raise ValueError("the model is closed")
            self._calls.put(call.run)
        return call

    def close(self) -> None:
        """Calls that are left still run, and should look at `closed`."""
        if os.getpid() != self._process:
            return
        with self._lock:
            self.closed = True
            self._calls.put(None)
        # The collector may close a model from any thread.
        if threading.current_thread() is not self._thread:
            self._thread.join()
