#!/usr/bin/env python3
"""Fit the curves by which `sluice plan` predicts routing, and print their constants and errors.

    fit_routing.py build/tests/replay_routing TRACE...

The traces are real models', as for routing.py. Miss rates are those of Sluice's own cache.
"""

import argparse
import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np
from routing import WARM_UP_TOKENS, Trace, read_trace, sluice_misses

SHARES = (0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7)
RUNS = (2, 4, 8, 16, 32, 64, 128)

Point = tuple[float, float, float]  # the share of experts that a token takes, the variable, and the result


def active_share(trace: Trace) -> float:
    return len(trace.turns[0][1]) / trace.experts


def miss_points(trace: Trace, tool: Path) -> list[Point]:
    """Only caches that the trace fills in its first half count: in a larger one, a miss is a first use."""
    half = trace.turns[: max(len(trace.turns) // 2, WARM_UP_TOKENS * len(trace.sizes))]
    seen = {(layer, expert) for layer, choices in half for expert in choices}
    filled = sum(trace.sizes[layer] for layer, _ in seen)
    return [
        (active_share(trace), share, 1 - trace.hit_rate(sluice_misses(trace, trace.capacity(share), tool)))
        for share in SHARES
        if trace.capacity(share) <= filled
    ]


def touch_points(trace: Trace) -> list[Point]:
    """The share of a layer's experts that runs of consecutive tokens choose."""
    layers = defaultdict(list)
    for layer, choices in trace.turns:
        layers[layer].append(choices)
    points = []
    for run in RUNS:
        starts = (
            (turns, first) for turns in layers.values() for first in range(0, len(turns) - run + 1, run)
        )
        counts = [len(set().union(*turns[first : first + run])) for turns, first in starts]
        points.append((active_share(trace), float(run), float(np.mean(counts)) / trace.experts))
    return points


def errors(predicted: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(predicted / points[:, 2]))


def miss_errors(points: np.ndarray, scale: float, power: float, tail: float) -> np.ndarray:
    active, cached = points[:, 0], points[:, 1]
    return errors((1 - cached) ** tail / (1 + scale * (cached / np.sqrt(active)) ** power), points)


def touch_errors(points: np.ndarray, power: float) -> np.ndarray:
    return errors(1 - (1 - points[:, 0]) ** (points[:, 1] ** power), points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tool", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    args = parser.parse_args()
    traces = [read_trace(path) for path in args.traces]
    misses = [np.array(miss_points(trace, args.tool)) for trace in traces]
    touches = [np.array(touch_points(trace)) for trace in traces]
    all_misses, all_touches = np.concatenate(misses), np.concatenate(touches)

    grid = itertools.product(np.arange(0.5, 6, 0.1), np.arange(0.5, 2, 0.05), np.arange(0.5, 3, 0.1))
    curve = min(grid, key=lambda constants: float(np.sum(miss_errors(all_misses, *constants) ** 2)))
    touch = min(
        np.arange(0.3, 1, 0.01), key=lambda power: float(np.sum(touch_errors(all_touches, power) ** 2))
    )
    print(
        "MISS_SCALE = {:.3g}, MISS_POWER = {:.3g}, MISS_TAIL = {:.3g}, TOUCH_POWER = {:.3g}".format(
            *curve, touch
        )
    )
    print("\n| Curve over trace, least to most | Miss rate | Experts touched |\n| --- | --- | --- |")
    for trace, own_misses, own_touches in zip(traces, misses, touches, strict=True):
        ratios = np.exp(miss_errors(own_misses, *curve)), np.exp(touch_errors(own_touches, touch))
        print(f"| {trace.name} |", " | ".join(f"{r.min():.2f} to {r.max():.2f}" for r in ratios), "|")


if __name__ == "__main__":
    main()
