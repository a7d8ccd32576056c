#!/usr/bin/env python3
"""Check that the ranges which `sluice plan` predicts hold the reads and speeds that runs then measure.

By default it runs granite-3.1-1b-a400m at three budgets, on three prompts that the routing curve was not
fitted to, and the MoE stand-in at 2G, 4G and 8G. With --device cuda it runs the stand-ins at GPU budgets, and
uses no cgroups. Runs are greedy and without speculation. Speeds need an idle machine: a run during which
other programs took over 8% of the CPU is marked, and fails the check. So does any figure outside its range.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cap
import common
import workloads as w

BUSY = 0.08
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
GRANITE_BUDGETS = ("550M", "850M", "1500M")
GRANITE_TOKENS = 64
PROMPTS = {
    "prose": "Explain to a child how a canal lock lifts a boat, and why it needs no pump.",
    "code": "Write a C function that reverses a singly linked list, with a comment on each step.",
    "french": "Raconte en quelques phrases l'histoire du canal du Midi.",
}
READS, HITS = "decode_bytes_read_per_token", "expert_hit_rate"
# The key of each figure, its heading, and what it is multiplied by.
FIGURES = {
    READS: ("Reads, MiB a token", 2**-20),
    HITS: ("Expert hits, %", 100),
    w.DECODE: ("Decoding, tok/s", 1),
    w.PREFILL: ("Prefill, tok/s", 1),
}

Report = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    model: str  # granite, or the name of a stand-in
    prompt: str
    tokens: int
    flags: tuple[str, ...]  # for both the plan and the run
    cap_gib: int | None = None
    warm_up: bool = False


def standin_case(name: str, work: w.Workload) -> Case:
    flags = [f"--device={work.device}"]
    flags += [f"--budget={work.cap_gib}G"] if work.cap_gib else []
    flags += [f"--gpu-budget={work.gpu_gib}G"] if work.gpu_gib else []
    cap_gib = work.cap_gib if work.device == "cpu" else None
    return Case(name, work.model, w.prompt(work.words), work.tokens, tuple(flags), cap_gib, work.warm_up)


def standin_rows(rows: dict[str, w.Row], names: str) -> dict[str, list[Case]]:
    return {name: [standin_case(name, rows[name].workload)] for name in names.split()}


def granite_cases(budget: str) -> list[Case]:
    flags = ("--device=cpu", f"--budget={budget}")
    return [
        Case(f"granite-{budget.lower()} {name}", GRANITE, text, GRANITE_TOKENS, flags)
        for name, text in PROMPTS.items()
    ]


STANDARD = {
    "cpu": {f"granite-{budget.lower()}": granite_cases(budget) for budget in GRANITE_BUDGETS}
    | standin_rows(w.CPU_ROWS, "moe-2g moe-4g moe-8g"),
    "cuda": standin_rows(w.GPU_ROWS, "moe-resident moe-8g moe-4g moe-4g-4g dense-8g"),
}
FURTHER = {
    "cpu": standin_rows(w.CPU_ROWS, "moe-resident dense-8g 8b-resident gemma-2g qwen3.6-4g gpt-oss-4g"),
    "cuda": {},
}


def report_of(*command: object) -> Report:
    return dict(json.loads(subprocess.check_output(list(map(str, command)))))


def cpu_clocks() -> tuple[float, float]:
    """The CPU seconds of other programs so far, and all that there have been."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    *own, elapsed = os.times()
    return (user + nice + system) / os.sysconf("SC_CLK_TCK") - sum(own), elapsed * (os.cpu_count() or 1)


def run_case(args: argparse.Namespace, case: Case) -> tuple[Report, Report]:
    """Returns the prediction and the run."""
    is_standin = case.model != GRANITE
    model = w.model_path(args.models, case.model) if is_standin else GRANITE
    shared = [model, "--json", "--mode=baseline", *case.flags]
    with contextlib.ExitStack() as stack:
        capped = stack.enter_context(cap.capped(case.cap_gib if args.cgroups else None))
        prompt = stack.enter_context(tempfile.NamedTemporaryFile("w", encoding="utf-8"))
        prompt.write(case.prompt)
        prompt.flush()
        flags = [
            f"--prompt-file={prompt.name}",
            f"--max-tokens={case.tokens}",
            f"--max-seconds={args.seconds}",
        ]
        flags += ["--quick", *(["--raw"] if is_standin else []), *(["--warm-up"] if case.warm_up else [])]
        if not args.reads_only:
            cap.make_cold([Path(model)] if is_standin else [], case.cap_gib or 2)
        run = report_of(*capped, args.sluice, "bench", *shared, *flags)["runs"][0]

        def plan(tokens: int) -> Report:
            quick = ["--quick"] if args.reads_only else []
            return report_of(*capped, args.sluice, "plan", *shared, f"--tokens={tokens}", *quick)

        # A plan's decoding is that of its last token, and its prefill that of all its tokens.
        predicted = plan(run["prompt_tokens"] + len(run["token_ids"]))
        if case.warm_up or args.reads_only:  # a warm prefill is not what a plan predicts
            predicted.pop(w.PREFILL, None)
        else:
            first = plan(run["prompt_tokens"])
            predicted |= {key: first[key] for key in (w.PREFILL, f"{w.PREFILL}_range")}
            predicted["measured"] &= first["measured"]
    return predicted, run


def judge(predicted: Report, run: Report, key: str) -> tuple[str, bool]:
    """Returns a cell of the table, and whether the range holds."""
    if predicted.get(key) is None or run[key] is None:
        return "", True
    scale = FIGURES[key][1]
    low, high = (end * scale for end in predicted[f"{key}_range"])
    value = run[key] * scale
    # Reads are judged to the MiB, since a run also reads a row of embeddings for each token.
    holds = low - 1 < value < high + 1 if key == READS else low <= value <= high
    return f"{value:.3g} in {low:.3g} to {high:.3g}{'' if holds else ', **outside**'}", holds


def main() -> None:
    parser = common.make_parser(__doc__)
    names = "; ".join(f"{device}: {', '.join(STANDARD[device] | FURTHER[device])}" for device in STANDARD)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=names)
    common.add_sluice_flag(parser)
    common.add_models_flag(parser)
    parser.add_argument("--device", choices=STANDARD, default="cpu")
    parser.add_argument("--runs", type=int, default=1, metavar="N", help="rounds, each judged by itself")
    parser.add_argument("--seconds", type=float, default=60, help="of decoding, at most")
    parser.add_argument("--reads-only", action="store_true", help="no speeds, so the machine may be busy")
    parser.add_argument("--results", type=Path, default=common.BUILD / "predictions.json", help="to write")
    args = parser.parse_args()
    rows = STANDARD[args.device] | FURTHER[args.device]
    common.check_choices(parser, args.rows, rows)
    args.cgroups = args.device == "cpu" and cap.has_cgroups()

    results, lines, all_hold = {}, [], True
    cases = [case for row in args.rows or STANDARD[args.device] for case in rows[row]]
    cases += [
        replace(case, name=f"{case.name}, round {n}") for n in range(2, args.runs + 1) for case in cases
    ]
    for case in cases:
        print(case.name, file=sys.stderr)
        before = cpu_clocks()
        predicted, run = run_case(args, case)
        others, whole = (after - start for after, start in zip(cpu_clocks(), before, strict=True))
        busy = not args.reads_only and (others > BUSY * whole or not predicted["measured"])
        cells, verdicts = zip(*(judge(predicted, run, key) for key in FIGURES), strict=True)
        all_hold &= all(verdicts) and not busy
        lines.append([case.name, *cells, "busy" if busy else "yes" if all(verdicts) else "**no**"])
        results[case.name] = {"plan": predicted, "run": run, "others_cpu_share": others / whole}
        common.write_atomically(args.results, json.dumps(results))
    heading = ["Measured, and the range", *(title for title, _ in FIGURES.values()), "Holds"]
    print(common.markdown_table(heading, lines), end="")
    sys.exit(0 if all_hold else 1)


if __name__ == "__main__":
    main()
