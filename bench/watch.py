"""Running a program, and timing the tokens that it streams."""

import os
import select
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass, field

# How long a program gets to print its timings once it is interrupted.
GRACE_SECONDS = 20


@dataclass
class Watched:
    stdout: bytes = b""
    stderr: str = ""
    status: int = 0
    stopped: bool = False  # by us
    arrivals: list[float] = field(default_factory=list)  # of tokens, each of which starts with a space

    @property
    def decode_rate(self) -> float | None:
        """Tokens that came together with the first took no time that we saw, so they do not count."""
        later = [arrival for arrival in self.arrivals if arrival > self.arrivals[0]]
        return len(later) / (later[-1] - self.arrivals[0]) if later else None


def follow(pipe: int, seen: Watched, wait: float | None, decode_seconds: float | None) -> bool:
    """Returns whether the program has to be stopped."""
    deadline = time.monotonic() + wait if wait else None
    while select.select([pipe], [], [], max(deadline - time.monotonic(), 0) if deadline else None)[0]:
        text, now = os.read(pipe, 1 << 16), time.monotonic()
        if not text:
            return False
        seen.stdout += text
        if decode_seconds is not None and b" " in text:
            seen.arrivals += [now] * text.count(b" ")
            # Stopping just after a token means that the slowest engine still gets a rate.
            if now - seen.arrivals[0] >= decode_seconds:
                return True
            deadline = now + wait if wait else None
    return True


def watch(command: list[str], wait: float | None = None, decode_seconds: float | None = None) -> Watched:
    """Stops the program when it has decoded for that long, or when a token takes more than `wait` seconds."""
    seen = Watched()
    with (
        tempfile.TemporaryFile() as log,
        tempfile.TemporaryDirectory() as folder,  # ik_llama.cpp leaves a log where it runs
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, cwd=folder
        ) as process,
    ):
        assert process.stdout
        try:
            seen.stopped = follow(process.stdout.fileno(), seen, wait, decode_seconds)
            if seen.stopped:
                process.send_signal(signal.SIGINT)
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            seen.stopped = True
        finally:
            process.kill()
        seen.status = process.wait()
        log.seek(0)
        seen.stderr = log.read().decode(errors="replace")
    return seen
