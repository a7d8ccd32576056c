"""Runs a program on a pseudo-terminal, to type at it and read what it shows."""

import contextlib
import fcntl
import os
import pty
import re
import select
import subprocess
import termios

from harness import SLUICE


class Terminal:
    def __init__(self, fd, process):
        self.fd, self.process, self.unread = fd, process, b""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def until(self, pattern):
        """Returns the output up to the end of the next match."""
        while not (found := re.search(pattern.encode(), self.unread)):
            assert select.select([self.fd], [], [], 60)[0], (pattern, self.unread)
            try:
                self.unread += os.read(self.fd, 4096)
            except OSError:  # a terminal's end of file
                raise AssertionError((pattern, self.unread)) from None
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode(errors="replace")


@contextlib.contextmanager
def at_terminal(*arguments, program=SLUICE, env=None, **options):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(ours, (24, 120))
    settings = {
        "stdin": theirs,
        "stdout": theirs,
        "stderr": theirs,
        "env": os.environ | {"TERM": "xterm", "NO_COLOR": "", "LC_ALL": "C"} | (env or {}),
        # Ctrl-C is a signal only on the controlling terminal.
        "start_new_session": True,
        "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    }
    with (
        open(ours, "rb", 0),
        subprocess.Popen([program, *map(str, arguments)], **settings | options) as process,
    ):
        os.close(theirs)
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
