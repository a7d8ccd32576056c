"""The MoE's decode speed against the budget, as SVG."""

import math

from results import IK, LLAMA, SLUICE, Results, median
from workloads import DECODE, MOE_CAPPED, MOE_RESIDENT, Workload

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 680, 380, 60, 520, 50, 320
BUDGETS = {f"{gib}G": workload for gib, workload in MOE_CAPPED.items()} | {"resident": MOE_RESIDENT}
LIMIT = "streaming limit"
COLOURS = {SLUICE: "#0b62c4", IK: "#c45500", LLAMA: "#2a8540", LIMIT: "#777777"}
LABEL_OFFSETS = {SLUICE: 16, IK: -8, LLAMA: 12}  # downward, so that close curves keep their figures apart


def speed(results: Results, series: str, workload: Workload) -> float | None:
    if series == LIMIT:
        return results.streaming_limit(workload)
    return median(results.best_of(workload, series), DECODE)


def text(x: float, y: float, words: str, anchor: str = "middle", colour: str = "#222222") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'


def x_of(column: int) -> float:
    return LEFT + (RIGHT - LEFT) * (column + 0.5) / len(BUDGETS)


def axes(step: float, top: float) -> list[str]:
    parts = [text(LEFT, 24, "Decode speed of the qwen3-30b-a3b stand-in, tok/s", "start")]
    for tick in range(round(top / step) + 1):
        y = BOTTOM - (BOTTOM - TOP) * tick * step / top
        parts.append(f'<path d="M{LEFT} {y:.1f}H{RIGHT}" stroke="#dddddd"/>')
        parts.append(text(LEFT - 8, y + 4, f"{tick * step:g}", "end"))
    parts += [text(x_of(column), BOTTOM + 22, label) for column, label in enumerate(BUDGETS)]
    return [*parts, text((LEFT + RIGHT) / 2, BOTTOM + 46, "Memory budget")]


def curve(series: str, speeds: list[float | None], top: float, place: int) -> list[str]:
    """Returns a series' line, points and entry in the legend, where `place` is its position."""
    colour = COLOURS[series]
    stroke = f'fill="none" stroke="{colour}" stroke-width="2"'
    if series == LIMIT:
        stroke += ' stroke-dasharray="5 4"'
    points = [(x_of(i), BOTTOM - (BOTTOM - TOP) * rate / top, rate) for i, rate in enumerate(speeds) if rate]
    parts = [f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y, _ in points)}" {stroke}/>']
    for x, y, rate in points:
        parts.append(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>')
        if series != LIMIT:
            parts.append(text(x + 8, y + LABEL_OFFSETS[series], f"{rate:.3g}", "start", colour))
    key = TOP + 22 * place
    name = "Sluice" if series == SLUICE else series
    return [*parts, f'<path d="M{RIGHT + 14} {key}h22" {stroke}/>', text(RIGHT + 42, key + 4, name, "start")]


def svg(results: Results) -> str:
    every = {series: [speed(results, series, work) for work in BUDGETS.values()] for series in COLOURS}
    curves = {series: speeds for series, speeds in every.items() if any(speeds)}
    fastest = max((rate for speeds in curves.values() for rate in speeds if rate), default=1)
    decade = 10 ** math.floor(math.log10(fastest / 6))
    step = next(n * decade for n in (1, 2, 5, 10) if n * decade >= fastest / 6)
    top = math.ceil(fastest / step) * step
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        *axes(step, top),
    ]
    for place, (series, speeds) in enumerate(curves.items()):
        parts += curve(series, speeds, top, place)
    return "\n".join([*parts, "</svg>\n"])
