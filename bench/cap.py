"""Starting a program cold, and with its memory capped, page cache included."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

CGROUP_V1 = Path("/sys/fs/cgroup/memory")


def evict(path: Path) -> None:
    """Pages that an earlier run cached are charged to that run, and would be free memory for the next."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def warm_memory(gib: int) -> None:
    """Touches that much memory and frees it.

    A virtual machine may hand its free pages back to the host, and then the first touch of each costs more
    than reading it from disk. That says nothing about an engine, so each gets warm pages alike.
    """
    with mmap.mmap(-1, gib << 30, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, len(memory), mmap.PAGESIZE):
            memory[offset] = 1


def own_group() -> Path:
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return CGROUP_V1 / next(path for _, kinds, path in lines if "memory" in kinds.split(",")).lstrip("/")


@contextlib.contextmanager
def capped(gib: int | None) -> Iterator[list[str]]:
    """Words to put before a command. They become the command, so it keeps their process id."""
    if gib is None:
        yield []
    elif not CGROUP_V1.is_dir():
        limits = ["-p", f"MemoryMax={gib << 30}", "-p", "MemorySwapMax=0"]
        yield ["systemd-run", "--quiet", "--user", "--scope", *limits]
    else:
        group = own_group() / f"sluice-bench.{os.getpid()}"
        group.mkdir()
        try:
            (group / "memory.limit_in_bytes").write_text(str(gib << 30))
            (group / "memory.swappiness").write_text("0")
            yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]
        finally:
            group.rmdir()
