#!/usr/bin/env python3
"""Time Sluice on the stand-in models, interleaved with any peers, and print the table of speeds.

Each run is saved as it ends, so the same command resumes. table.py copies saved results into the docs, and
gpu.py is this program for a GPU.
"""

import argparse
import contextlib
import dataclasses
import datetime
import itertools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import machine
import table
from cap import capped, has_cgroups, make_cold
from common import (
    BUILD,
    ROOT,
    absolute,
    add_models_flag,
    add_sluice_flag,
    check_choices,
    make_parser,
    physical_cores,
)
from engines import Engine, OutOfTime, Peer, Sluice, Trial, find_peer, python_peer
from results import ENGINES, FAILED, IK, LLAMA, OK, SLUICE, TOO_BIG, Method, Results, Run, Setup
from workloads import DECODE, PREFILL, ROWS, Row, Workload, model_path, write_models

# How much longer than an earlier one a run is assumed to take, when the time left is shared out.
MARGIN = 1.5

Entry = tuple[Workload, Engine, str]  # the string is the engine's flags


def list_entries(rows: Sequence[Row], sluice: Engine | None, peers: Sequence[Engine]) -> list[Entry]:
    """Returns all that the rows need, without repeats, and with the engines of a row side by side."""
    entries: list[Entry] = []
    for row in rows:
        wanted = [(row.workload, sluice, "")] if sluice else []
        if work := row.peer_workload:
            wanted += [(work, peer, flags) for peer in peers for flags in peer.variants(work)]
        entries += [entry for entry in wanted if entry not in entries]
    return entries


def pending(entries: list[Entry], results: Results, rounds: int) -> Iterator[tuple[Workload, Engine, Run]]:
    """Yields the runs still to do. The caller adds each to the results before it takes the next.

    The first round tries all of a peer's flags, with the less likely ones at its end, and later rounds repeat
    the best. The engines swap places each round, so that drift in the machine's speed favours none.
    """

    def is_second_choice(entry: Entry) -> bool:
        workload, engine, flags = entry
        return flags != engine.variants(workload)[0]

    def is_best(entry: Entry) -> bool:
        workload, engine, flags = entry
        runs = results.best_of(workload, engine.name)
        return bool(runs) and runs[0].flags == flags and runs[0].outcome == OK

    for number in range(1, rounds + 1):
        chosen = sorted(entries, key=is_second_choice) if number == 1 else list(filter(is_best, entries))
        for _, group in itertools.groupby(chosen, key=lambda entry: entry[0]):
            for workload, engine, flags in group if number % 2 else reversed(list(group)):
                if all(run.round != number for run in results.of(workload, engine.name, flags)):
                    yield workload, engine, Run(workload.name, engine.name, flags, number)


def time_allowed(left: float, workload: Workload, run: Run, entries: list[Entry], results: Results) -> float:
    """Returns the seconds that a run may take out of those that are left, or 0 if it should not start."""
    if run.engine != SLUICE:
        # Sluice's column matters most, so a peer leaves time for the rows that have no figure yet.
        missing = sum(engine.name == SLUICE and not results.of(work) for work, engine, _ in entries)
        durations = [each.seconds for each in results.runs if each.engine == SLUICE]
        left -= MARGIN * missing * statistics.mean(durations or [0])
    similar = results.of(workload, run.engine, run.flags) or results.of(workload)
    return left if left > MARGIN * max((each.seconds for each in similar), default=0) else 0


def fits(args: argparse.Namespace, setup: Setup, workload: Workload, model: Path) -> bool:
    """Whether a model that is meant to be resident can be."""
    if workload.cap_gib:
        return True
    if workload.device == "cuda" and not workload.gpu_gib:
        return model.stat().st_size < setup.machine.gpu_mib << 20
    return Sluice(args.sluice).fits(workload, model)


def perform(
    args: argparse.Namespace, setup: Setup, workload: Workload, engine: Engine, run: Run, deadline: float
) -> None:
    model = model_path(args.models, workload.model)
    drafter = model_path(args.models, workload.drafter) if workload.drafter else None
    if not fits(args, setup, workload, model):
        run.outcome = TOO_BIG
        return
    make_cold([model, drafter], workload.cap_gib)
    is_peer = engine.name != SLUICE
    with contextlib.ExitStack() as stack:
        trial = Trial(
            workload,
            model,
            folder=Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.models))),
            threads=args.threads,
            seconds=args.peer_seconds if is_peer or workload.steady else args.seconds,
            token_wait=args.peer_wait if is_peer and workload.cap_gib else math.inf,
            deadline=deadline,
            cap=stack.enter_context(capped(workload.cap_gib)) if setup.method.cgroups else [],
            drafter=drafter,
        )
        if workload.device == "cuda":
            stack.enter_context(machine.watching_gpu_memory(run))
        engine.measure(trial, run)


def current_commit() -> str:
    git = ["git", "-C", str(ROOT)]
    try:
        commit = subprocess.check_output([*git, "rev-parse", "--short", "HEAD"], text=True).strip()
        changes = subprocess.check_output([*git, "status", "--porcelain", "src", "include"])
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit("git cannot tell which commit this is; name it with --commit") from None
    return f"{commit}-dirty" if changes else commit


def open_results(args: argparse.Namespace, setup: Setup) -> Results:
    """Returns the saved results if this run may add to them, or else new ones."""
    if not args.results.exists():
        return Results(setup)
    results = Results.load(args.results)  # also with --fresh, so that no other kind of file is overwritten
    if args.fresh:
        return Results(setup)
    if SLUICE in args.redo and results.setup.commit != setup.commit:
        results.forget(lambda run: run.engine == SLUICE)
        results.setup = dataclasses.replace(results.setup, commit=setup.commit)
    for name, saved in vars(results.setup).items():
        if saved != getattr(setup, name):
            raise SystemExit(f"{args.results} is for another {name}, {saved}; add --fresh to replace it")
    return results


def find_peers(args: argparse.Namespace) -> list[Peer]:
    peers = [find_peer(name, folder) for name, folder in ((IK, args.ik), (LLAMA, args.llama)) if folder]
    if args.llama_python:
        peers.append(python_peer())
    return [peer for peer in peers if peer.name in args.only]


def measure(args: argparse.Namespace, device: str, rows: list[Row]) -> Results:
    end = time.monotonic() + 60 * args.minutes
    # No peer runs under a cap on a GPU, so there Sluice's own budget is enough.
    cgroups = device == "cpu" and has_cgroups()
    method = Method(device, args.threads, args.seconds, args.peer_seconds, cgroups)
    setup = Setup(args.commit or current_commit(), machine.describe(device), method)
    results = open_results(args, setup)
    peers = find_peers(args)
    entries = list_entries(rows, Sluice(args.sluice) if SLUICE in args.only else None, peers)
    if device == "cpu" and not cgroups:
        print("no cgroup can be made, so only Sluice runs under a cap, by its --budget", file=sys.stderr)
        entries = [entry for entry in entries if entry[1].name == SLUICE or not entry[0].cap_gib]

    # A failure is usually the set-up's, so it is tried again. Being killed or too slow is a result.
    chosen = {workload.name for workload, _, _ in entries}
    results.forget(lambda run: run.workload in chosen and (run.engine in args.redo or run.outcome == FAILED))
    results.peer_versions |= {peer.name: peer.version for peer in peers}
    models = sorted({name for work, _, _ in entries for name in (work.model, work.drafter) if name})
    results.model_bytes |= {path.stem: path.stat().st_size for path in write_models(args.models, models)}

    # A peer that gave way to Sluice in the first round gets another chance before the later rounds.
    schedule = itertools.chain(pending(entries, results, 1), pending(entries, results, args.runs))
    for workload, engine, run in schedule:
        start = time.monotonic()
        allowed = time_allowed(end - start, workload, run, entries, results)
        if not allowed:
            continue
        title = f"round {run.round}, {run.workload}, {engine.name} {run.flags}".strip()
        print(title, end=": ", file=sys.stderr, flush=True)
        try:
            perform(args, setup, workload, engine, run, start + allowed)
        except OutOfTime:
            print("out of time", file=sys.stderr)
            continue
        run.seconds = round(time.monotonic() - start, 1)
        rates = [f"{name} {run.figures[name]:.4g}" for name in (PREFILL, DECODE) if name in run.figures]
        print(", ".join(rates or [run.outcome, run.note]), f"({run.seconds} s)", file=sys.stderr)
        results.runs.append(run)
        results.date = datetime.date.today().isoformat()
        results.save(args.results)
    return results


def parse_arguments(device: str, argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    standard = [name for name, row in ROWS[device].items() if row.standard]
    results = BUILD / ("compare.json" if device == "cpu" else "gpu.json")
    add("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS[device])}; default: up to {standard[-1]}")
    add("--results", type=absolute, default=results, metavar="FILE", help=f"default: build/{results.name}")
    add("--fresh", action="store_true", help="replace the saved results, and do not resume")
    add("--runs", type=int, default=3, metavar="N", help="rounds to take medians of; 0 only reports")
    add("--minutes", type=float, default=math.inf, help="end by then, with as many runs as fit")
    add("--seconds", type=float, default=60, metavar="S", help="stop a reply after decoding this long")
    add("--peer-seconds", type=float, metavar="S", help="the same for peers and steady rows alone")
    add("--peer-wait", type=float, default=300, metavar="S", help="give up on a capped peer's next token")
    add("--threads", type=int, default=physical_cores(), metavar="N", help="default: all physical cores")
    add("--commit", help="that the program was built from; default: the checkout's")
    add("--ik", type=absolute, metavar="DIR", help="the folder of ik_llama.cpp's programs")
    llama = parser.add_mutually_exclusive_group()
    llama.add_argument("--llama", type=absolute, metavar="DIR", help="the folder of llama.cpp's programs")
    llama.add_argument("--llama-python", action="store_true", help="use llama-cpp-python, on the CPU")
    add("--only", action="append", choices=ENGINES, help="run only this engine; may be repeated")
    add("--redo", action="append", choices=ENGINES, default=[], help="first forget its runs of these rows")
    add_models_flag(parser)
    add_sluice_flag(parser)
    args = parser.parse_args(argv)
    check_choices(parser, args.rows, ROWS[device])
    args.rows = args.rows or standard
    args.only = args.only or ENGINES
    if args.peer_seconds is None:
        args.peer_seconds = args.seconds
    if min(args.threads, args.minutes, args.seconds, args.peer_seconds, args.peer_wait) <= 0 or args.runs < 0:
        parser.error("--threads and the limits of time must be above 0, and --runs 0 or more")
    if args.runs and not os.access(args.sluice, os.X_OK):
        parser.error(f"{args.sluice} is not a program; build Sluice, or name it with --sluice")
    return args


def main(device: str = "cpu", argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(device, argv)
    rows = {name: ROWS[device][name] for name in args.rows}
    try:
        results = measure(args, device, list(rows.values())) if args.runs else Results.load(args.results)
    except KeyboardInterrupt:
        sys.exit("\ninterrupted; to resume, run the command again without --fresh")
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"\n{error}; put that right, and run the command again without --fresh")
    if results.runs:
        print(table.details(results), table.speeds(results), sep="\n", end="")
    missing = [name for name, row in rows.items() if not any(run.figures for run in results.of(row.workload))]
    if args.runs and SLUICE in args.only and missing:
        sys.exit(f"Sluice has no figure for {', '.join(missing)}")


if __name__ == "__main__":
    main()
