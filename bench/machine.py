"""What the system and nvidia-smi say about the machine."""

import contextlib
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from results import Machine, Run

PLAIN_CSV = "--format=csv,noheader,nounits"


def cpu_name() -> str:
    """A virtual machine may give only a brand, and then the family and model numbers tell the generation."""
    info = dict(
        re.findall(r"^(model name|cpu family|model)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    )
    name: str = info.get("model name", platform.machine()).strip()
    if not re.search(r"\d", name) and "cpu family" in info:
        return f"{name} (family {info['cpu family']}, model {info['model']})"
    return name


def describe(device: str) -> Machine:
    cpu = cpu_name()
    memory_gib = round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30)
    if device == "cpu":
        return Machine(cpu, memory_gib)
    gpus = subprocess.check_output(["nvidia-smi", "--query-gpu=name,memory.total", PLAIN_CSV], text=True)
    name, _, mib = gpus.splitlines()[0].rpartition(", ")
    # A GPU that shares the host's memory reports none of its own.
    return Machine(cpu, memory_gib, name, int(mib) if mib.isdigit() else memory_gib << 10)


@contextlib.contextmanager
def watching_gpu_memory(run: Run) -> Iterator[None]:
    """Adds to the run's figures the most MiB that the driver saw any process hold meanwhile."""
    command = ["nvidia-smi", "--query-compute-apps=used_memory", PLAIN_CSV, "-lms", "100"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(command, stdout=log) as watcher:
            try:
                yield
            finally:
                watcher.terminate()
        log.seek(0)
        readings = [int(word) for word in log.read().split() if word.isdigit()]
    if readings and run.figures:
        run.figures["gpu_mib"] = max(readings)
