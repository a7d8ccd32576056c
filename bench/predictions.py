#!/usr/bin/env python3
"""Hold the speeds that `sluice plan` predicts against measured ones, on the standard workloads.

Each round asks for a plan and then runs the workload as compare.py does, without speculation. A row's figures
are the medians of its rounds. A round in which other programs took over 8% of the CPU is dropped, and the
same command makes it up. The exit status is 1 if a prediction is off by more than a quarter.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import cap
import workloads as w

TOLERANCE = 0.25
BUSY = 0.08
DECODING = [*w.MOE_CAPPED.values(), w.MOE_RESIDENT, w.DENSE_CAPPED, w.DENSE_RESIDENT]
FAMILIES = [w.GEMMA_CAPPED, w.QWEN36_CAPPED, w.GPT_OSS_CAPPED]
WORKLOADS = {work.name: work for work in DECODING + FAMILIES}

Figures = dict[str, float]


def report_of(*command: object) -> dict[str, Any]:
    return dict(
        json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)
    )


def cpu_clocks() -> tuple[float, float]:
    """The CPU seconds of other programs so far, and all that there have been."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    *own, elapsed = os.times()
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(own), elapsed * (os.cpu_count() or 1)


def numbers_of(report: dict[str, Any]) -> Figures:
    return {key: value for key, value in report.items() if isinstance(value, int | float)}


def run_round(args: argparse.Namespace, work: w.Workload) -> dict[str, Figures]:
    model = w.model_path(args.models, work.model)
    shared = [model, "--json", "--mode=baseline", *([f"--budget={work.cap_gib}G"] if work.cap_gib else [])]
    cap.evict(model)
    with cap.capped(work.cap_gib) as capped, tempfile.NamedTemporaryFile("w") as prompt:
        prompt.write(w.prompt(work.words))
        prompt.flush()
        # A plan's prefill is that of all its tokens, and its decoding that of its last.
        plans = []
        for tokens in work.words + work.tokens, work.words:
            cap.warm_memory(1)
            plans.append(report_of(*capped, args.sluice, "plan", *shared, f"--tokens={tokens}"))
        cap.warm_memory(work.cap_gib or 1)
        flags = ["--raw", f"--prompt-file={prompt.name}", f"--max-tokens={work.tokens}", "--quick"]
        flags += [f"--max-seconds={args.seconds}", *(["--warm-up"] if work.warm_up else [])]
        measured = report_of(*capped, args.sluice, "bench", *shared, *flags)["runs"][0]
    predicted = plans[0] | {"prefill_tok_s": plans[1]["prefill_tok_s"]}
    if work.warm_up:  # its timed prefill is not a first one
        del measured["prefill_tok_s"]
    return {"plan": numbers_of(predicted), "run": numbers_of(measured)}


def medians(rounds: list[dict[str, Figures]], key: str) -> tuple[float, float] | None:
    plan, run = (
        [value for r in rounds if (value := r[side].get(key)) is not None] for side in ("plan", "run")
    )
    return (statistics.median(plan), statistics.median(run)) if plan and run else None


def print_table(results: dict[str, list[dict[str, Figures]]]) -> bool:
    """Returns whether every speed is within the tolerance."""
    print("| Predicted; measured | Rounds | Decoding, tok/s | Prefill, tok/s | Expert hits |")
    print("| --- " * 5 + "|")
    met = all(results.values())
    for name in filter(results.get, WORKLOADS):
        cells = []
        for pair in (medians(results[name], key) for key in ("decode_tok_s", "prefill_tok_s")):
            error = pair[0] / pair[1] - 1 if pair else 0
            met &= abs(error) <= TOLERANCE
            verdict = "" if abs(error) <= TOLERANCE else ", **missed**"
            cells.append(f"{pair[0]:.3g}; {pair[1]:.3g}: {error:+.0%}{verdict}" if pair else "")
        hits = medians(results[name], "expert_hit_rate")
        cells.append(f"{hits[0]:.0%}; {hits[1]:.0%}" if hits else "")
        print(f"| `{name}` | {len(results[name])} |", " | ".join(cells), "|")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(WORKLOADS)}; default: all")
    parser.add_argument("--sluice", type=Path, default=Path("build/sluice"))
    parser.add_argument("--models", type=Path, default=Path("build/stand-ins"))
    parser.add_argument(
        "--results", type=Path, default=Path("build/predictions.json"), help="resumed if it exists"
    )
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=60, help="of decoding, at most")
    args = parser.parse_args()
    if unknown := set(args.rows) - set(WORKLOADS):
        parser.error(f"there is no row {min(unknown)}")

    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    for done in range(args.runs):
        for name in args.rows or WORKLOADS:
            if len(results.setdefault(name, [])) <= done:
                before = cpu_clocks()
                figures = run_round(args, WORKLOADS[name])
                others, whole = (after - start for after, start in zip(cpu_clocks(), before, strict=True))
                print(
                    f"round {done + 1}, {name}: other programs took {others / whole:.0%} of the CPU",
                    file=sys.stderr,
                )
                if others > BUSY * whole:
                    continue
                results[name].append(figures)
                staged = args.results.with_suffix(".new")
                staged.write_text(json.dumps(results))
                staged.replace(args.results)
    sys.exit(0 if print_table(results) else 1)


if __name__ == "__main__":
    main()
