"""Which runs are still to do, and in what order."""

from collections.abc import Iterator, Sequence

from engines import IK, Engine
from results import OK, Results, Run
from rows import DECODE, PREFILL, Row
from workloads import Workload


def needs(rows: Sequence[Row]) -> dict[Workload, set[bool]]:
    """Rows share workloads, and each is run once a round."""
    wanted: dict[Workload, set[bool]] = {}
    for row in rows:
        for target in row.targets:
            for workload, by_peers in target.needs():
                wanted.setdefault(workload, set()).add(by_peers)
    return wanted


def peer_entries(
    workload: Workload, peers: Sequence[Engine], results: Results, first: bool
) -> list[tuple[Engine, str]]:
    """The first round tries every peer with each of its sets of flags. Later ones repeat the best."""
    if not workload.cap_gib:  # these targets name ik_llama.cpp
        peers = [peer for peer in peers if peer.name == IK] or peers
    entries = [(peer, flags) for peer in peers for flags in peer.variants(workload)]
    if first:
        return entries
    ranked = results.peers(workload.name, DECODE if workload.tokens > 1 else PREFILL)
    best = [(runs[0].engine, runs[0].flags) for runs in ranked[:1] if runs[0].outcome == OK]
    return [(peer, flags) for peer, flags in entries if (peer.name, flags) in best]


def pending(
    rows: Sequence[Row], sluice: Engine | None, peers: Sequence[Engine], results: Results, rounds: int
) -> Iterator[tuple[Workload, Engine, Run]]:
    """Engines take turns on each workload, and swap places each round, so that drift favours none. The caller
    adds each run to the results before it takes the next."""
    for number in range(1, rounds + 1):
        for workload, sides in needs(rows).items():
            entries = [(sluice, "")] if sluice and False in sides else []
            entries += peer_entries(workload, peers, results, number == 1) if True in sides else []
            for engine, flags in entries if number % 2 else reversed(entries):
                if all(run.round != number for run in results.of(workload.name, engine.name, flags)):
                    yield workload, engine, Run(workload.name, engine.name, flags, number)
