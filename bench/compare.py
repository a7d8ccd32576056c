#!/usr/bin/env python3
"""Run Sluice beside the installed peers on stand-in models: interleaved, cold, under the same memory cap.

Each run is saved as it ends, so the same command resumes. The table goes to standard output, and beside the
results file with a chart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import chart
import table
from cap import capped, evict, warm_memory
from engines import IK, LLAMA, SLUICE, Engine, Sluice, Trial, find_peers
from results import FAILED, TOO_BIG, Results, Run, write_whole
from rows import DECODE, PREFILL, ROWS
from schedule import needs, pending
from workloads import Workload, model_path, prompt

BUILD = Path(__file__).resolve().parents[1] / "build"
ENGINES = [SLUICE, IK, LLAMA]


def physical_cores() -> int:
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    return len({Path(siblings.format(cpu)).read_text() for cpu in os.sched_getaffinity(0)})


def absolute(path: str) -> Path:
    return Path(path).absolute()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; default: all")
    add("--runs", type=int, default=3, metavar="N", help="rounds to take medians of; 0 only reports")
    add("--models", type=absolute, default=BUILD / "stand-ins", metavar="DIR", help="where the stand-ins go")
    add("--results", type=absolute, default=BUILD / "compare.json", metavar="FILE")
    add("--sluice", type=absolute, default=BUILD / "sluice", metavar="PROGRAM")
    add("--ik", type=absolute, metavar="DIR", help="ik_llama.cpp's programs; default: on PATH")
    add("--llama", type=absolute, metavar="DIR", help="llama.cpp's; default: on PATH, else llama-cpp-python")
    add("--only", action="append", choices=ENGINES, help="run only this engine; may be repeated")
    add("--redo", action="append", choices=ENGINES, default=[], help="first forget its runs of these rows")
    add("--threads", type=int, default=physical_cores(), metavar="N", help="default: all physical cores")
    add("--peer-seconds", type=float, default=60, metavar="S", help="stop a peer after decoding this long")
    add("--peer-wait", type=float, default=300, metavar="S", help="give up on a capped peer's next token")
    args = parser.parse_args()
    for name in args.rows:
        if name not in ROWS:
            parser.error(f"there is no row {name}; choose from {', '.join(ROWS)}")
    if min(args.threads, args.peer_seconds, args.peer_wait) <= 0 or args.runs < 0:
        parser.error("--threads, --peer-seconds and --peer-wait must be above 0, and --runs 0 or more")
    if args.runs and not os.access(args.sluice, os.X_OK):
        parser.error(f"{args.sluice} is not a program; build Sluice, or name it with --sluice")
    return args


def perform(args: argparse.Namespace, workload: Workload, engine: Engine, run: Run) -> None:
    print(f"round {run.round}, {run.workload}, {engine.name} {run.flags}".strip(), end=": ", file=sys.stderr)
    sys.stderr.flush()
    model = model_path(args.models, workload.model)
    start = time.monotonic()
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as words:
        words.write(prompt(workload.words))
        words.flush()
        trial = Trial(workload, model, Path(words.name), args.threads, args.peer_seconds, args.peer_wait)
        evict(model)
        if workload.cap_gib:
            warm_memory(workload.cap_gib)
        if workload.cap_gib or Sluice(args.sluice).fits(trial):
            with capped(workload.cap_gib) as cap:
                engine.measure(trial, cap, run)
        else:
            run.outcome = TOO_BIG
    run.seconds = round(time.monotonic() - start, 1)
    rates = [f"{name} {run.figures[name]:.3g}" for name in (PREFILL, DECODE) if name in run.figures]
    print(", ".join(rates or [run.outcome, run.note]), f"({run.seconds} s)", file=sys.stderr)


def compare(args: argparse.Namespace) -> None:
    rows = [ROWS[name] for name in args.rows or ROWS]
    results = Results(args.results)
    if args.runs:
        engines = args.only or ENGINES
        sluice = Sluice(args.sluice) if SLUICE in engines else None
        peers = [peer for peer in find_peers(args.ik, args.llama) if peer.name in engines]
        chosen = {workload.name for workload in needs(rows)}
        # A failure is usually the set-up's, so it is tried again. Being killed or too slow is a result.
        results.forget(
            lambda run: run.workload in chosen and (run.engine in args.redo or run.outcome == FAILED)
        )
        for workload, engine, run in pending(rows, sluice, peers, results, args.runs):
            perform(args, workload, engine, run)
            results.add(run)

    done = {run.workload for run in results.runs}
    shown = [row for row in ROWS.values() if row in rows or all(work.name in done for work in needs([row]))]
    report = table.markdown(shown, results)
    write_whole(args.results.with_suffix(".md"), report)
    write_whole(args.results.with_suffix(".svg"), chart.svg(results))
    print(report, end="")


def main() -> None:
    try:
        compare(parse())
    except KeyboardInterrupt:
        sys.exit("\ninterrupted; run the same command to resume")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"\n{error}; put that right, and run the same command to resume")


if __name__ == "__main__":
    main()
