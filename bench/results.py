"""A file of results: where and how they were measured, and every run. It is replaced as each run ends."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from common import write_atomically
from workloads import DECODE, MOE_RESIDENT, REFERENCE_BYTES, Workload

VERSION = 2
SLUICE, IK, LLAMA = ENGINES = "sluice", "ik_llama.cpp", "llama.cpp"
OK, KILLED, TIMED_OUT, TOO_BIG, FAILED = "ok", "killed at the cap", "timed out", "does not fit", "failed"


@dataclass(frozen=True)
class Machine:
    cpu: str
    memory_gib: int
    gpu: str | None = None
    gpu_mib: int = 0


@dataclass(frozen=True)
class Method:
    device: str
    threads: int
    seconds: float  # of decoding, at most
    peer_seconds: float  # the same for peers and for steady workloads
    cgroups: bool  # whether a cgroup enforced each cap, or Sluice's --budget alone


@dataclass(frozen=True)
class Setup:
    """Runs may share a file only if they agree in all of this."""

    commit: str
    machine: Machine
    method: Method


@dataclass
class Run:
    workload: str
    engine: str
    flags: str
    round: int
    outcome: str = OK
    figures: dict[str, float] = field(default_factory=dict)  # named as in `sluice bench --json`
    note: str = ""  # the kernels or instruction sets that it used, or why it failed
    seconds: float = 0  # that it took, with loading


def median(runs: list[Run], figure: str) -> float | None:
    values = [run.figures[figure] for run in runs if figure in run.figures]
    return statistics.median(values) if values else None


@dataclass
class Results:
    setup: Setup
    date: str = ""  # of the latest run
    model_bytes: dict[str, int] = field(default_factory=dict)
    peer_versions: dict[str, str] = field(default_factory=dict)
    runs: list[Run] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Results":
        try:
            saved = json.loads(path.read_text(encoding="utf-8"))
            if saved["version"] != VERSION:
                raise ValueError("another version wrote it")
            setup = saved["setup"]
            return cls(
                Setup(setup["commit"], Machine(**setup["machine"]), Method(**setup["method"])),
                saved["date"],
                saved["model_bytes"],
                saved["peer_versions"],
                [Run(**run) for run in saved["runs"]],
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"{path} does not hold results: {error}") from None

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps({"version": VERSION} | asdict(self), indent=1) + "\n")

    def forget(self, unwanted: Callable[[Run], bool]) -> None:
        self.runs = [run for run in self.runs if not unwanted(run)]

    def of(self, workload: Workload, engine: str = SLUICE, flags: str = "") -> list[Run]:
        wanted = workload.name, engine, flags
        return [run for run in self.runs if (run.workload, run.engine, run.flags) == wanted]

    def best_of(self, workload: Workload, engine: str) -> list[Run]:
        """Returns an engine's runs with its best flags. The first round decides which those are, so the
        choice does not change as they are repeated."""
        tried = dict.fromkeys(r.flags for r in self.runs if (r.workload, r.engine) == (workload.name, engine))
        groups = (self.of(workload, engine, flags) for flags in tried)
        return max(groups, key=lambda runs: runs[0].figures.get(workload.figure, 0), default=[])

    def streaming_limit(self, workload: Workload) -> float | None:
        """Returns the median over the runs of the smaller of two speeds: the disk's ceiling over the
        reference bytes, and Sluice's own speed with the model resident, where that was measured."""
        if workload not in REFERENCE_BYTES:
            return None
        resident = self.of(MOE_RESIDENT) if workload.model == MOE_RESIDENT.model else []
        limits = []
        for run in self.of(workload):
            if run.outcome == OK:
                disk = run.figures["disk_ceiling_bytes_s"] / REFERENCE_BYTES[workload]
                same_round = [other for other in resident if other.round == run.round]
                limits.append(min(disk, median(same_round, DECODE) or median(resident, DECODE) or disk))
        return statistics.median(limits) if limits else None
