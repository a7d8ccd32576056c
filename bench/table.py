"""The results as Markdown."""

from collections.abc import Sequence

from engines import SLUICE
from results import OK, Results
from rows import DECODE, PREFILL, Row, describe

VERDICTS = {True: "yes", False: "**no**", None: "unknown"}


def table(heading: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in (heading, ["---"] * len(heading), *lines))


def targets(rows: Sequence[Row], results: Results) -> str:
    lines = []
    for row in rows:
        for index, line in enumerate(target.judge(results) for target in row.targets):
            subject = ["", ""] if index else [row.title, line.sluice]
            reached = "" if line.reached is None else line.style.format(line.reached)
            goal = f"{line.style.format(line.target)} or {'less' if line.at_most else 'more'}"
            lines.append([*subject, line.against, reached, goal, VERDICTS[line.met]])
    return table(["Workload", "Sluice", "Against", "Reached", "Target", "Met"], lines)


def peers(results: Results) -> str:
    """Every set of flags that was tried, with those that lost or died."""
    lines = []
    for workload in dict.fromkeys(run.workload for run in results.runs):
        for runs in results.peers(workload, DECODE):
            rates = [describe(runs, figure).removeprefix(OK) for figure in (PREFILL, DECODE)]
            lines.append([workload, runs[0].engine, f"`{runs[0].flags}`", *rates])
    return table(["Workload", "Peer", "Flags", "Prefill", "Decode"], lines) if lines else ""


def builds(results: Results) -> str:
    """A peer that was built without the CPU's vector instructions is no peer, so the report shows them."""
    notes = dict.fromkeys((run.engine, run.note) for run in results.runs if run.outcome == OK and run.note)
    return "".join(f"- {'Sluice' if name == SLUICE else f'{name} uses'} {note}\n" for name, note in notes)


def markdown(rows: Sequence[Row], results: Results) -> str:
    return "\n".join(filter(None, (targets(rows, results), peers(results), builds(results))))
