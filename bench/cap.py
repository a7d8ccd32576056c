"""Starting a program cold, and with its memory capped, page cache included."""

import contextlib
import mmap
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

CGROUP_V1 = Path("/sys/fs/cgroup/memory")


def evict(path: Path) -> None:
    """Drops a file from the page cache. Its pages stay charged to the run that read them, so they would be
    free memory for the next."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_memory(gib: int) -> None:
    """Touches that much memory and frees it.

    A virtual machine may hand its free pages back to the host, and then the first touch of each costs more
    than reading it from disk. That says nothing about an engine, so every engine starts with warm pages.
    """
    with mmap.mmap(-1, gib << 30, mmap.MAP_PRIVATE) as memory:
        with contextlib.suppress(OSError):  # the kernel may have no huge pages
            memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1


def make_cold(files: Iterable[Path | None], gib: int | None) -> None:
    """Prepares for a run under a cap. A run without one loads its weights before it is timed."""
    if gib:
        for path in filter(None, files):
            evict(path)
        warm_memory(gib)


def own_cgroup() -> Path:
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if "memory" in controllers.split(","):
            return CGROUP_V1 / path.lstrip("/")
    raise FileNotFoundError("this process is in no memory cgroup")


@contextlib.contextmanager
def capped(gib: int | None) -> Iterator[list[str]]:
    """Yields words to put before a command. They exec the command, so signals to the process reach it."""
    if gib is None:
        yield []
    elif not CGROUP_V1.is_dir():
        limits = ["-p", f"MemoryMax={gib << 30}", "-p", "MemorySwapMax=0"]
        yield ["systemd-run", "--quiet", "--user", "--scope", *limits]
    else:
        group = own_cgroup() / f"sluice-bench.{os.getpid()}"
        group.mkdir()
        try:
            (group / "memory.limit_in_bytes").write_text(str(gib << 30))
            (group / "memory.swappiness").write_text("0")
            yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
        finally:
            group.rmdir()


def has_cgroups() -> bool:
    """Whether capped() works here. In a container it often does not."""
    try:
        with capped(1) as cap:
            return subprocess.run([*cap, "true"], stderr=subprocess.DEVNULL, check=False).returncode == 0
    except OSError:
        return False
