"""The work that speculation is timed on."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import workloads

SLOW_DISK = ("--read-limit", "500000000B")
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
PLAIN, AUTO = "plain", "auto"

COPY = '''Copy this file exactly, but rename the parameter `limit` to `capacity`. Reply with only the code.

```python
class Reservoir:
    """Water behind a gate."""

    def __init__(self, limit: float) -> None:
        self.level = 0.0
        self.most = limit

    def fill(self, amount: float) -> float:
        """Returns what spills over."""
        spilled = max(self.level + amount - self.most, 0.0)
        self.level += amount - spilled
        return spilled

    def drain(self, amount: float) -> float:
        """Returns what could be let out."""
        released = min(amount, self.level)
        self.level -= released
        return released

    def resize(self, limit: float) -> None:
        if limit < self.level:
            raise ValueError("the reservoir holds more than that")
        self.most = limit
```
'''


@dataclass(frozen=True)
class Case:
    model: Path
    drafter: Path | None
    prompts: list[str]
    tokens: int
    flags: tuple[str, ...] = ()
    cap_gib: int | None = None
    plain_tokens: int | None = None  # where every token costs the same, a few are enough
    chains: tuple[int, ...] = ()  # sizes to pin
    trees: tuple[int, ...] = ()
    peer_flags: list[str] = field(default_factory=list)

    def policies(self) -> dict[str, list[str]]:
        drafter = ["--drafter", str(self.drafter)] if self.drafter else []
        alone = [*drafter, "--no-lookup-drafts"]
        return (
            {
                PLAIN: ["--mode", "baseline", "--max-tokens", str(self.plain_tokens or self.tokens)],
                AUTO: drafter,
            }
            | {f"chain-{n}": [*alone, "--tree", "off", "--max-draft", str(n)] for n in self.chains}
            | {f"tree-{n}": [*alone, "--tree", str(n)] for n in self.trees}
        )


@dataclass(frozen=True)
class Cases:
    """Each is made only if it is asked for, since that writes or downloads its models."""

    sluice: Path
    stand_ins: Path
    prompts: Path | None
    prompt_count: int

    def ask(self, *arguments: object) -> str:
        return subprocess.check_output([self.sluice, *map(str, arguments)], text=True).strip()

    def plan(self, model: Path, *flags: object) -> dict[str, Any]:
        return dict(json.loads(self.ask("plan", model, "--json", *flags)))

    def real(self, name: str) -> Path:
        return Path(self.ask("pull", name))

    def questions(self, kind: str) -> list[str]:
        if not self.prompts:
            raise SystemExit("the cases with real models need --prompts DIR")
        lines = (self.prompts / f"{kind}.jsonl").read_bytes().splitlines()
        step = max(len(lines) // self.prompt_count, 1)
        return [json.loads(line)["turns"][0] for line in lines[::step][: self.prompt_count]]

    def third_of(self, model: Path, drafter: Path | None) -> tuple[str, ...]:
        held = self.plan(model, "--drafter", drafter)["drafter"] if drafter else 0
        return ("--budget", f"{held + self.plan(model)['dense_bytes'] // 3}B", *SLOW_DISK)

    def pair(self, kind: str) -> Case:
        model, drafter = self.real(LARGE), self.real(SMALL)
        return Case(model, drafter, self.questions(kind), 48, self.third_of(model, drafter), plain_tokens=3)

    def copy(self) -> Case:
        model = self.real(MEDIUM)
        return Case(model, None, [COPY], 256, self.third_of(model, None), plain_tokens=8)

    def resident(self) -> Case:
        questions = [self.questions(kind)[0] for kind in ("chat", "code", "math")]
        return Case(self.real(MEDIUM), self.real(SMALL), questions, 128, chains=(1, 2, 3, 5, 8), trees=(8,))

    def stand_in(self, name: str) -> Path:
        return workloads.model_path(self.stand_ins, name)

    def dense(self) -> Case:
        drafter = self.stand_in("draft")
        peer = [f"-md {drafter} --spec-type draft:n_max={n},p_min=0" for n in (4, 12)]
        return Case(
            self.stand_in("dense"), drafter, [workloads.prompt(16)], 64, ("--raw",), 8,
            plain_tokens=6, chains=(4, 7, 11, 16), trees=(11,), peer_flags=peer,
        )  # fmt: skip

    def moe(self, drafter: str) -> Case:
        prompts = [workloads.prompt(512)]
        return Case(self.stand_in("moe"), self.stand_in(drafter), prompts, 256, ("--raw",), 4, chains=(1, 3))

    def all(self) -> dict[str, Callable[[], Case]]:
        return {
            "pair-chat": lambda: self.pair("chat"),
            "pair-code": lambda: self.pair("code"),
            "pair-maths": lambda: self.pair("math"),
            "copy": self.copy,
            "resident": self.resident,
            "dense": self.dense,
            "moe-0.3": lambda: self.moe("draft-poor"),
            "moe-0.75": lambda: self.moe("draft"),
            "moe-0.95": lambda: self.moe("draft-good"),
        }
