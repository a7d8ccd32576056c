#!/usr/bin/env python3
"""Fit the curves by which `sluice plan` predicts routing, and print their constants and errors.

    fit_routing.py build/tests/replay_routing TRACE... [--model MODEL --prompt TEXT...]

The traces are real models', as for routing.py. With --model, each prompt and its greedy reply give one more.
Miss rates are those of Sluice's own cache. Each model counts equally in the fit, and is then judged by a
curve that was fitted without it.
"""

import argparse
import itertools
import json
import subprocess
from collections import defaultdict
from pathlib import Path

import numpy as np
from routing import WARM_UP_TOKENS, Trace, read_trace, sluice_misses

SHARES = (0.01, 0.02, 0.04, 0.07, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7)
RUNS = (2, 4, 8, 16, 32, 64, 128)
REPLY_TOKENS = 160
MISS_DOUBT = 0.05  # for what a replay leaves out: prefetching, and the start of a reply
COVERAGE = 0.9  # the share of all miss rates that the range is to hold

Point = tuple[float, float, float]  # the share of experts that a token takes, the variable, and the result


def record_trace(tests: Path, model: Path, prompt: str) -> Trace:
    command = [
        tests.parent / "sluice",
        "generate",
        model,
        f"--prompt={prompt}",
        f"--max-tokens={REPLY_TOKENS}",
    ]
    command += ["--temperature=0", "--no-ceilings", "--metrics-json=/dev/stdout"]
    run = json.loads(subprocess.check_output(list(map(str, command))).splitlines()[-1])
    tokens = list(map(str, run["prompt_token_ids"] + run["token_ids"]))
    choices = subprocess.check_output([tests / "chosen_experts", model, *tokens], text=True)
    return parse_choices(model.name, choices, len(tokens))


def parse_choices(name: str, text: str, tokens: int) -> Trace:
    """From the output of chosen_experts."""
    [experts], *layers = (list(map(int, line.split())) for line in text.splitlines())
    each = len(layers[0]) // tokens
    turns = [(i, layer[t * each : (t + 1) * each]) for t in range(tokens) for i, layer in enumerate(layers)]
    return Trace(name, experts, dict.fromkeys(range(len(layers)), 1), turns)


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


def gains(points: np.ndarray, skew: float, fade: float) -> np.ndarray:
    """How many times fewer misses the curve expects than random routing would have."""
    return np.asarray(1 + skew * points[:, 1] * (1 - points[:, 0]) ** fade)


def miss_errors(points: np.ndarray, skew: float, fade: float) -> np.ndarray:
    """The logarithms of the traces' miss rates over the curve's."""
    return np.asarray(np.log(points[:, 2] * gains(points, skew, fade) / (1 - points[:, 1])))


def touch_errors(points: np.ndarray, power: float) -> np.ndarray:
    return np.asarray(np.log(points[:, 2] / (1 - (1 - points[:, 0]) ** (points[:, 1] ** power))))


def held_share(points: np.ndarray, skew: float, fade: float, gain_doubt: float) -> float:
    doubts = MISS_DOUBT + gain_doubt * np.log(gains(points, skew, fade))
    return float(np.mean(np.abs(miss_errors(points, skew, fade)) <= doubts))


def fit_misses(models: list[np.ndarray]) -> tuple[float, float, float]:
    """SKEW, SKEW_FADE, and the least GAIN_DOUBT whose range holds enough of the points."""
    grid = itertools.product(np.arange(5, 30, 0.5), np.arange(2, 14, 0.2))
    skew, fade = min(grid, key=lambda curve: sum(np.mean(miss_errors(m, *curve) ** 2) for m in models))
    doubts = np.arange(0, 2, 0.01)
    doubt = next(d for d in doubts if np.mean([held_share(m, skew, fade, d) for m in models]) >= COVERAGE)
    return float(skew), float(fade), float(doubt)


def report(traces: list[Trace], tool: Path) -> None:
    misses, touches = {}, {}
    for name in dict.fromkeys(trace.name for trace in traces):
        own = [trace for trace in traces if trace.name == name]
        misses[name] = np.array([point for trace in own for point in miss_points(trace, tool)])
        touches[name] = np.array([point for trace in own for point in touch_points(trace)])
    skew, fade, doubt = fit_misses(list(misses.values()))
    powers = np.arange(0.3, 1, 0.01)
    touch = min(powers, key=lambda p: sum(np.mean(touch_errors(t, p) ** 2) for t in touches.values()))
    print(f"SKEW = {skew:.3g}, SKEW_FADE = {fade:.3g}, TOUCH_POWER = {touch:.3g}, GAIN_DOUBT = {doubt:.3g}\n")
    print(
        "| Model | Misses over the curve's | In the range | In a range fitted without it | Experts chosen |"
    )
    print("| --- " * 5 + "|")
    for name, points in misses.items():
        ratios = np.exp(miss_errors(points, skew, fade)), np.exp(touch_errors(touches[name], touch))
        missed, touched = (f"{r.min():.2f} to {r.max():.2f}" for r in ratios)
        held = held_share(points, skew, fade, doubt)
        unseen = held_share(points, *fit_misses([m for other, m in misses.items() if other != name]))
        print(f"| {name} | {missed} | {held:.0%} | {unseen:.0%} | {touched} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tool", type=Path)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--model", type=Path, help="a mixture of experts that fits in memory")
    parser.add_argument("--prompt", action="append", default=[], help="for the model; may be repeated")
    args = parser.parse_args()
    if bool(args.model) != bool(args.prompt):
        parser.error("--model and --prompt go together")
    traces = [read_trace(path) for path in args.traces]
    traces += [record_trace(args.tool.parent, args.model, prompt) for prompt in args.prompt]
    if len({trace.name for trace in traces}) < 2:
        parser.error("give the traces of at least two models")
    report(traces, args.tool)


if __name__ == "__main__":
    main()
