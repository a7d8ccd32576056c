#!/usr/bin/env python3
"""Rewrite the tables of speeds in Markdown files from saved results.

Whatever stands between a line `<!-- speeds:NAME -->` and a line `<!-- /speeds:NAME -->` is replaced by the
table of bench/results/NAME.json. A file whose name ends in .svg becomes the chart of cpu.json.
"""

import re
import sys
from pathlib import Path

import chart
from common import ROOT, make_parser, markdown_table, write_atomically
from results import IK, LLAMA, OK, SLUICE, Results, Run, median
from workloads import DECODE, MODELS, PREFILL, ROWS, Row, Workload

BLOCK = re.compile(r"^(<!-- speeds:([\w-]+) -->\n).*?^(<!-- /speeds:\2 -->)$", re.M | re.S)
MARKER = re.compile(r"^<!-- /?speeds:", re.M)


def format_number(value: float) -> str:
    """Gives three significant digits, or all the digits of a larger whole number."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def cell(runs: list[Run], figure: str) -> str:
    value = median(runs, figure)
    if value is not None:
        return format_number(value)
    return runs[0].outcome if runs and runs[0].outcome != OK else ""


def runs_of(results: Results, row: Row, engine: str) -> list[Run]:
    workload = row.workload if engine == SLUICE else row.peer_workload
    return results.best_of(workload, engine) if workload else []


def describe_machine(results: Results) -> str:
    machine, method = results.setup.machine, results.setup.method
    parts = [machine.gpu] if machine.gpu else []
    parts += [f"{method.threads} cores of {machine.cpu}", f"{machine.memory_gib} GiB of RAM"]
    if disk := median([run for run in results.runs if run.engine == SLUICE], "disk_ceiling_bytes_s"):
        parts.append(f"a disk of {disk / 1e9:.1f} GB/s")
    return ", ".join(parts)


def caption(results: Results, rows: list[Row], engines: list[str]) -> str:
    method = results.setup.method
    versions = [f"Sluice {results.setup.commit}"]
    versions += [f"{name} {results.peer_versions[name]}".strip() for name in engines if name != SLUICE]
    counts = {len(runs_of(results, row, engine)) for row in rows for engine in engines} - {0}
    if counts <= {1}:
        runs = "Each figure is one run"
    else:
        span = " to ".join(map(str, sorted({min(counts), max(counts)})))
        runs = f"Each figure is the median of {span} interleaved runs"
    models = [
        f"{title} has the shapes of {MODELS[name].shape} ({results.model_bytes[name] / 1e9:.1f} GB)"
        for name, title in (("moe", "the MoE"), ("dense", "the dense model"))
        if name in results.model_bytes
    ]
    sentences = [
        f"Measured on {results.date} with {', '.join(versions)}.",
        f"Machine: {describe_machine(results)}.",
        f"The weights are synthetic{': ' if models else ''}{', and '.join(models)}.",
        f"{runs}.",
    ]
    if any(row.workload.cap_gib for row in rows):
        enforcer = "a cgroup, which counts the page cache" if method.cgroups else "Sluice's `--budget` alone"
        sentences.append(f"RAM is capped by {enforcer}.")
    return "".join(f"{sentence}\n" for sentence in sentences)


def speeds(results: Results) -> str:
    """Returns the table for the docs, and under it how it was measured."""
    rows = [row for row in ROWS[results.setup.method.device].values() if results.of(row.workload)]
    engines = [SLUICE, *(peer for peer in (IK, LLAMA) if any(runs_of(results, row, peer) for row in rows))]
    lines = [
        [row.title, *(cell(runs_of(results, row, name), row.figure) for name in engines)] for row in rows
    ]
    heading = ["Tokens a second", "Sluice", *engines[1:]]
    return f"{markdown_table(heading, lines, numeric=True)}\n{caption(results, rows, engines)}"


def details(results: Results) -> str:
    """Returns a table of every engine and set of flags, with those that lost or died.

    It shows what makes a peer unfair: missing instruction sets, or more of the GPU's memory.
    """
    workloads: dict[str, Workload] = {
        work.name: work
        for row in ROWS[results.setup.method.device].values()
        for work in (row.workload, row.peer_workload)
        if work
    }
    tried = dict.fromkeys((run.workload, run.engine, run.flags) for run in results.runs)
    lines = []
    for name, workload in workloads.items():
        for engine, flags in [(engine, flags) for work, engine, flags in tried if work == name]:
            runs = results.of(workload, engine, flags)
            limit = results.streaming_limit(workload) if engine == SLUICE else None
            figures = [cell(runs, PREFILL), cell(runs, DECODE), format_number(limit) if limit else ""]
            gpu_mib = median(runs, "gpu_mib")
            figures.append(format_number(gpu_mib) if gpu_mib else "")
            lines.append([name, f"{engine} {flags}".strip(), str(len(runs)), *figures, runs[0].note])
    heading = ["Workload", "Engine", "Runs", "Prefill", "Decode", "Streaming limit", "GPU, MiB", "Note"]
    return markdown_table(heading, lines)


def regenerate(path: Path, folder: Path) -> str:
    """Returns what the file should hold."""
    if path.suffix == ".svg":
        return chart.svg(Results.load(folder / "cpu.json"))
    text = path.read_text(encoding="utf-8")
    if len(MARKER.findall(text)) != 2 * len(BLOCK.findall(text)):
        raise SystemExit(f"{path} has a speeds marker without its pair")

    def block(found: re.Match[str]) -> str:
        opening, name, closing = found.groups()
        return f"{opening}\n{speeds(Results.load(folder / f'{name}.json'))}\n{closing}"

    return BLOCK.sub(block, text)


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE")
    add("--check", action="store_true", help="change nothing, and fail if a file is out of date")
    add("--results", type=Path, default=ROOT / "bench/results", metavar="DIR", help="default: bench/results")
    args = parser.parse_args()
    try:
        texts = {path: regenerate(path, args.results) for path in args.files}
        stale = [path for path in texts if not path.exists() or path.read_text("utf-8") != texts[path]]
        if args.check and stale:
            sys.exit(f"the speeds are out of date; run bench/table.py {' '.join(map(str, stale))}")
        for path in stale:
            write_atomically(path, texts[path])
            print(f"rewrote {path}")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
