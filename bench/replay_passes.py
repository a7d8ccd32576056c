#!/usr/bin/env python3
"""Replay recorded pass times through the engine's own cost model, beside each pinned size.

    replay_passes.py build/tests/replay_speculation bench/passes.json

speculation.py makes the recordings. A replay has the machine's noise and none of its drift, and is the
mean of 100 replies. Drafts are chains, from a drafter that is right at the recorded rate and always
equally sure.
"""

import json
import statistics
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import make_parser, markdown_table

VERSION = 1
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16, 20)
# A recording's numbers, in the order in which replay_speculation reads them.
FIELDS = (
    "prompt tokens agreement step_s load_s token_s streamed_bytes expert_cache drafter "
    "dense_bytes expert_bytes active_expert_bytes floats drafter_dense_bytes"
)

Recording = dict[str, Any]


@dataclass(frozen=True)
class Speeds:
    """Tokens a second."""

    plain: float
    best_size: int  # 0 if plain decoding is the best
    best: float
    first: float  # auto, with nothing learned
    later: float  # auto, in its third run


def load(path: Path) -> dict[str, Recording]:
    saved = json.loads(path.read_text())
    if saved.get("version") != VERSION:
        raise SystemExit(f"{path} is of another version; record it again with speculation.py")
    return dict(saved["cases"])


def replay(program: Path, recording: Recording) -> Speeds:
    numbers = [recording[field] for field in FIELDS.split()] + [n for one in recording["passes"] for n in one]

    def speed(size: int, requests: int = 1) -> float:
        command = [str(program), str(size), str(requests)]
        return 1 / float(subprocess.check_output(command, input=" ".join(map(str, numbers)), text=True))

    plain = 1 / statistics.mean(seconds for rows, seconds, _ in recording["passes"] if rows == 0)
    pinned = {0: plain} | {size: speed(size) for size in SIZES}
    best = max(pinned, key=lambda size: pinned[size])
    return Speeds(plain, best, pinned[best], speed(0), speed(0, 3))


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("recordings", type=Path)
    args = parser.parse_args()
    lines = []
    for name, recording in load(args.recordings).items():
        s = replay(args.program, recording)
        shares = [f"{auto / s.best:.1%}; {auto / s.plain:.2f}x" for auto in (s.first, s.later)]
        lines.append(
            [name, f"{recording['agreement']:.2f}", f"{s.best_size}: {s.best / s.plain:.2f}x", *shares]
        )
    heading = ["Case", "Agreement", "Best pinned size", "First run: of the best; of plain", "Third run"]
    print(markdown_table(heading, lines), end="")


if __name__ == "__main__":
    main()
