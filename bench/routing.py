#!/usr/bin/env python3
"""Replay recorded expert routing through Sluice's cache, beside LRU and Belady's optimum.

    routing.py build/tests/replay_routing TRACE...

A trace is a BigMoeOnEdge route.csv or a waste JSON Lines file. Every policy gets the same bytes, and hits are
counted after 32 tokens. LRU and the optimum pay nothing for fragmentation; Sluice's cache does.
"""

import argparse
import csv
import heapq
import json
import re
import subprocess
from collections import OrderedDict, defaultdict
from dataclasses import dataclass
from pathlib import Path

SHARES = (0.1, 0.25, 0.5)
WARM_UP_TOKENS = 32

Turn = tuple[int, list[int]]  # a layer, and the experts that one token chose in it


@dataclass(frozen=True)
class Trace:
    name: str
    experts: int
    sizes: dict[int, int]  # of one expert, by layer
    turns: list[Turn]

    def capacity(self, share: float) -> int:
        return int(share * self.experts * sum(self.sizes.values()))

    def hit_rate(self, misses: list[int]) -> float:
        start = WARM_UP_TOKENS * len(self.sizes)
        return 1 - sum(misses[start:]) / sum(len(choices) for _, choices in self.turns[start:])


def read_trace(path: Path) -> Trace:
    lines = path.read_text().splitlines()
    if path.suffix == ".jsonl":
        turns = [turn for line in lines for turn in enumerate(json.loads(line)["layers"])]
        sizes = {layer: 1 for layer, _ in turns}
    else:
        grouped: dict[tuple[int, int], list[int]] = defaultdict(list)
        for row in csv.DictReader(line for line in lines if not line.startswith("#")):
            grouped[int(row["step"]), int(row["layer"])].append(int(row["expert"]))
        turns = [(layer, choices) for (_, layer), choices in sorted(grouped.items())]
        found = (re.search(r"layer=(\d+) expert_bytes=(\d+)", line) for line in lines if line.startswith("#"))
        sizes = {int(match[1]): int(match[2]) for match in found if match}
    highest = max(max(choices) for _, choices in turns)
    return Trace(path.name.split(".")[0], 1 << highest.bit_length(), sizes, turns)


def sluice_misses(trace: Trace, capacity: int, tool: Path) -> list[int]:
    text = "".join(f"{layer} {trace.sizes[layer]} {' '.join(map(str, ids))}\n" for layer, ids in trace.turns)
    shape = (trace.experts, max(trace.sizes) + 1, len(trace.turns[0][1]), capacity)
    result = subprocess.run([tool, *map(str, shape)], input=text, capture_output=True, text=True, check=True)
    return [int(line) for line in result.stdout.split()]


def lru_misses(trace: Trace, capacity: int) -> list[int]:
    held: OrderedDict[tuple[int, int], int] = OrderedDict()
    misses = []
    for layer, choices in trace.turns:
        misses.append(sum((layer, expert) not in held for expert in choices))
        for expert in choices:
            capacity += held.pop((layer, expert), 0) - trace.sizes[layer]
            held[layer, expert] = trace.sizes[layer]
        while capacity < 0:
            capacity += held.popitem(last=False)[1]
    return misses


def belady_misses(trace: Trace, capacity: int) -> list[int]:
    uses: dict[tuple[int, int], list[int]] = defaultdict(lambda: [len(trace.turns)])
    for time, (layer, choices) in reversed(list(enumerate(trace.turns))):
        for expert in choices:
            uses[layer, expert].append(time)
    held: set[tuple[int, int]] = set()
    furthest: list[tuple[int, tuple[int, int]]] = []
    misses = []
    for layer, choices in trace.turns:
        keys = [(layer, expert) for expert in choices]
        misses.append(sum(key not in held for key in keys))
        capacity -= misses[-1] * trace.sizes[layer]
        held.update(keys)
        for key in keys:
            uses[key].pop()
            heapq.heappush(furthest, (-uses[key][-1], key))
        while capacity < 0:
            _, victim = heapq.heappop(furthest)
            held.remove(victim)
            capacity += trace.sizes[victim[0]]
    return misses


def hit_rates(trace: Trace, share: float, tool: Path) -> tuple[float, float, float]:
    """Returns the hit rates of LRU, of Sluice's cache and of Belady's optimum."""
    capacity = trace.capacity(share)
    return (
        trace.hit_rate(lru_misses(trace, capacity)),
        trace.hit_rate(sluice_misses(trace, capacity, tool)),
        trace.hit_rate(belady_misses(trace, capacity)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tool", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    args = parser.parse_args()
    print("| LRU / Sluice / optimum |", " | ".join(f"{share:.0%} cached" for share in SHARES), "|")
    print("| --- " * (len(SHARES) + 1) + "|")
    for trace in map(read_trace, args.traces):
        cells = (" / ".join(f"{100 * r:.1f}" for r in hit_rates(trace, s, args.tool)) for s in SHARES)
        print(f"| {trace.name} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
