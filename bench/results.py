"""The record of every run, kept in a JSON file that is replaced whole as each run ends."""

import json
import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

VERSION = 1
OK, KILLED, TIMED_OUT, TOO_BIG, FAILED = "ok", "killed at the cap", "timed out", "does not fit", "failed"


@dataclass
class Run:
    workload: str
    engine: str
    flags: str
    round: int
    outcome: str = OK
    figures: dict[str, float] = field(default_factory=dict)  # named as in `sluice bench --json`
    note: str = ""  # what it ran on, or why it failed
    seconds: float = 0


def median(runs: list[Run], figure: str) -> float | None:
    values = [run.figures[figure] for run in runs if figure in run.figures]
    return statistics.median(values) if values else None


class Results:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: list[Run] = []
        if path.exists():
            try:
                saved = json.loads(path.read_text())
                if saved["version"] != VERSION:
                    raise ValueError("another version wrote it")
                self.runs = [Run(**run) for run in saved["runs"]]
            except (ValueError, KeyError, TypeError) as error:
                raise SystemExit(f"{path} does not hold results ({error}); name another file") from None

    def save(self) -> None:
        write_whole(
            self.path, json.dumps({"version": VERSION, "runs": list(map(asdict, self.runs))}, indent=1)
        )

    def add(self, run: Run) -> None:
        self.runs.append(run)
        self.save()

    def forget(self, unwanted: Callable[[Run], bool]) -> None:
        self.runs = [run for run in self.runs if not unwanted(run)]
        self.save()

    def of(self, workload: str, engine: str, flags: str = "") -> list[Run]:
        return [
            run for run in self.runs if (run.workload, run.engine, run.flags) == (workload, engine, flags)
        ]

    def peers(self, workload: str, figure: str) -> list[list[Run]]:
        """The runs of each peer with each set of flags, best first. The first round decides the order, so the
        one that is repeated stays the same."""
        entries = {
            (r.engine, r.flags): None for r in self.runs if r.workload == workload and r.engine != "sluice"
        }
        groups = [self.of(workload, *entry) for entry in entries]
        return sorted(groups, key=lambda runs: -runs[0].figures.get(figure, 0))


def write_whole(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
