"""The rows of the table: what each needs to be run, and the targets that it is held to."""

import statistics
from abc import ABC, abstractmethod
from dataclasses import dataclass

import workloads as w
from engines import SLUICE
from results import Results, Run, median
from workloads import Workload

DECODE, PREFILL = "decode_tok_s", "prefill_tok_s"


@dataclass(frozen=True)
class Line:
    """One target. `reached` is None while a figure that it needs is missing."""

    sluice: str
    against: str
    reached: float | None
    target: float
    style: str = "{:.2f}x"
    at_most: bool = False

    @property
    def met(self) -> bool | None:
        if self.reached is None:
            return None
        return self.reached <= self.target if self.at_most else self.reached >= self.target


def divide(a: float | None, b: float | None) -> float | None:
    return a / b if a and b else None


def describe(runs: list[Run], figure: str, unit: str = "tok/s") -> str:
    value, count = median(runs, figure), sum(figure in run.figures for run in runs)
    if value is None:
        return runs[0].outcome if runs else "not run"
    return f"{value:.3g} {unit} ({count} run{'s' * (count > 1)})"


class Target(ABC):
    @abstractmethod
    def needs(self) -> list[tuple[Workload, bool]]:
        """Workloads, each with whether it is the peers that run it, and not Sluice."""

    @abstractmethod
    def judge(self, results: Results) -> Line: ...


@dataclass(frozen=True)
class Beat(Target):
    """Sluice against the best peer."""

    figure: str
    ours: Workload
    theirs: Workload
    times: float = 1

    def needs(self) -> list[tuple[Workload, bool]]:
        return [(self.ours, False), (self.theirs, True)]

    def judge(self, results: Results) -> Line:
        ours = results.of(self.ours.name, SLUICE)
        best = next(iter(results.peers(self.theirs.name, self.figure)), [])
        against = f"{best[0].engine} `{best[0].flags}`: {describe(best, self.figure)}" if best else "no peer"
        reached = divide(median(ours, self.figure), median(best, self.figure))
        return Line(describe(ours, self.figure), against, reached, self.times)


def streaming_limit(results: Results, workload: Workload) -> float | None:
    """The median over the runs of the smaller of two speeds: the disk's over the reference bytes, and, for a
    model that can be resident, Sluice's own when it is."""
    uncapped = w.RESIDENT.get(workload.model)
    resident = results.of(uncapped.name, SLUICE) if uncapped else []
    limits = []
    for run in results.of(workload.name, SLUICE):
        if run.figures:
            disk = run.figures["disk_ceiling_bytes_s"] / w.REFERENCE_BYTES[workload]
            same_round = [other for other in resident if other.round == run.round]
            limits.append(min(disk, median(same_round, DECODE) or median(resident, DECODE) or disk))
    return statistics.median(limits) if limits else None


@dataclass(frozen=True)
class NearLimit(Target):
    workload: Workload
    share: float

    def needs(self) -> list[tuple[Workload, bool]]:
        return [(work, False) for work in (self.workload, w.RESIDENT.get(self.workload.model)) if work]

    def judge(self, results: Results) -> Line:
        ours, limit = results.of(self.workload.name, SLUICE), streaming_limit(results, self.workload)
        against = f"streaming limit: {limit:.3g} tok/s" if limit else "streaming limit"
        return Line(
            describe(ours, DECODE), against, divide(median(ours, DECODE), limit), self.share, "{:.0%}"
        )


@dataclass(frozen=True)
class NearBandwidth(Target):
    workload: Workload
    share: float

    def needs(self) -> list[tuple[Workload, bool]]:
        return [(self.workload, False)]

    def judge(self, results: Results) -> Line:
        ours = results.of(self.workload.name, SLUICE)
        ceiling = median(ours, "memory_ceiling_bytes_s")
        against = f"memory bandwidth: {ceiling / 1e9:.1f} GB/s" if ceiling else "memory bandwidth"
        return Line(
            describe(ours, DECODE), against, median(ours, "decode_memory_share"), self.share, "{:.0%}"
        )


@dataclass(frozen=True)
class NarrowKernels(Target):
    share: float

    def needs(self) -> list[tuple[Workload, bool]]:
        return [(workload, False) for workload in w.KERNELS.values()]

    def judge(self, results: Results) -> Line:
        narrow, wide = (results.of(workload.name, SLUICE) for workload in w.KERNELS.values())
        reached = divide(median(narrow, DECODE), median(wide, DECODE))
        return Line(
            describe(narrow, DECODE), f"AVX-512: {describe(wide, DECODE)}", reached, self.share, "{:.0%}"
        )


@dataclass(frozen=True)
class FirstToken(Target):
    workload: Workload
    times: float

    def needs(self) -> list[tuple[Workload, bool]]:
        return [(self.workload, False)]

    def judge(self, results: Results) -> Line:
        ours = results.of(self.workload.name, SLUICE)
        reading = divide(median(ours, "prefill_bytes_read"), median(ours, "disk_ceiling_bytes_s"))
        against = f"reading its bytes: {reading:.3g} s" if reading else "reading its bytes"
        reached = divide(median(ours, "ttft_s"), reading)
        return Line(describe(ours, "ttft_s", "s"), against, reached, self.times, at_most=True)


@dataclass(frozen=True)
class Row:
    title: str
    targets: tuple[Target, ...]


def streamed(gib: int, times: float) -> Row:
    work = w.MOE_CAPPED[gib]
    return Row(f"MoE decode at {gib}G", (NearLimit(work, 0.75), Beat(DECODE, work, work, times)))


def family(title: str, ours: Workload, theirs: Workload | None = None) -> Row:
    return Row(title, (NearLimit(ours, 0.7), Beat(DECODE, ours, theirs or ours)))


def resident(title: str, work: Workload) -> Row:
    return Row(title, (Beat(DECODE, work, work), NearBandwidth(work, 0.85)))


def passes(rows: int) -> Row:
    return Row(f"Passes of {rows} rows, qwen3-8b resident", (Beat(PREFILL, w.PASSES[rows], w.PASSES[rows]),))


ROWS = {
    "moe-2g": streamed(2, 12),
    "moe-4g": streamed(4, 9),
    "moe-8g": streamed(8, 5),
    "moe-resident": resident("MoE decode, resident", w.MOE_RESIDENT),
    "8b-resident": resident("qwen3-8b decode, resident", w.DENSE_RESIDENT),
    "prefill-512": Row(
        "MoE prefill of 512 at 4G; the peer is resident", (Beat(PREFILL, w.MOE_CAPPED[4], w.MOE_RESIDENT),)
    ),
    "prefill-4096": Row(
        "MoE prefill of 4,096 at 4G; the peer is resident",
        (Beat(PREFILL, w.MOE_LONG_CAPPED, w.MOE_LONG_RESIDENT),),
    ),
    "dense-8g": Row("Dense decode at 8G", (NearLimit(w.DENSE_CAPPED, 0.85),)),
    "gemma-2g": family(
        "Gemma 4 26B-A4B decode at 2G, to a depth of 4,096; the peer's prompt is 16",
        w.GEMMA_CAPPED,
        w.GEMMA_SHALLOW,
    ),
    "qwen3.6-4g": family("Qwen3.6-35B-A3B decode at 4G", w.QWEN36_CAPPED),
    "gpt-oss-4g": family("gpt-oss-20b decode at 4G", w.GPT_OSS_CAPPED),
    "pass-4": passes(4),
    "pass-8": passes(8),
    "depth-16384": Row("qwen3-0.6b decode at a depth of 16,384", (Beat(DECODE, w.DEEP, w.DEEP),)),
    "avx2": Row("qwen3-8b decode, AVX2 forced", (NarrowKernels(0.7),)),
    "first-token": Row("First token of 16, cold, MoE at 4G", (FirstToken(w.MOE_FIRST_TOKEN, 1.5),)),
}
