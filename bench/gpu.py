#!/usr/bin/env python3
"""Time the stand-ins on a GPU, beside the ceilings of the same run and PyTorch. Needs nvidia-smi."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import DENSE_CAPPED, MOE_CAPPED, REFERENCE_BYTES, model_path, prompt

ROOT = Path(__file__).resolve().parents[1]
Report = dict[str, Any]


@dataclass(frozen=True)
class Row:
    model: str
    words: int
    tokens: int
    flags: str
    figure: str
    target: Callable[[Report], float]  # of the figure


def of_link(report: Report) -> float:
    return float(report["link_ceiling_bytes_s"] / REFERENCE_BYTES[DENSE_CAPPED])


def of_disk(report: Report) -> float:
    return float(report["disk_ceiling_bytes_s"] / REFERENCE_BYTES[MOE_CAPPED[8]])


PLAIN, WARM = "--mode baseline", "--mode baseline --warm-up"
ROWS = {
    "moe-resident": Row("moe", 512, 256, WARM, "decode_tok_s", lambda _: 250),
    "moe-8g": Row("moe", 512, 256, f"{WARM} --gpu-budget 8G", "decode_tok_s", lambda _: 100),
    "moe-4g-4g": Row(
        "moe", 512, 256, f"{PLAIN} --gpu-budget 4G --budget 4G", "decode_tok_s", lambda r: 0.75 * of_disk(r)
    ),
    "prefill-4096": Row("moe", 4096, 1, f"{WARM} --gpu-budget 8G", "prefill_tok_s", lambda _: 3000),
    "dense-8g": Row(
        "dense",
        16,
        64,
        f"{WARM} --gpu-budget 8G --max-seconds 5",
        "decode_tok_s",
        lambda r: 0.85 * of_link(r),
    ),
    "dense-8g-drafted": Row(
        "dense",
        16,
        64,
        "--warm-up --gpu-budget 8G --max-seconds 5 --drafter {draft}",
        "decode_tok_s",
        lambda r: 3.3 * max(0.85 * of_link(r), r["runs"][0]["plain_decode_tok_s"]),
    ),
}


def run_watched(command: list[str]) -> tuple[Report, int]:
    """What the command printed, and the most MiB that the driver said any process held meanwhile."""
    watching = [
        "nvidia-smi",
        "--query-compute-apps=used_memory",
        "--format=csv,noheader,nounits",
        "-lms",
        "100",
    ]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(watching, stdout=log) as watcher:
        try:
            report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        finally:
            watcher.terminate()
        watcher.wait()
        log.seek(0)
        return report, max((int(word) for word in log.read().split() if word.isdigit()), default=0)


def run_row(row: Row, sluice: Path, models: Path) -> tuple[Report, int]:
    flags = row.flags.format(draft=model_path(models, "draft")).split()
    with tempfile.NamedTemporaryFile("w") as text:
        text.write(prompt(row.words))
        text.flush()
        request = ["--raw", "--prompt-file", text.name, "--max-tokens", str(row.tokens)]
        command = [str(sluice), "bench", str(model_path(models, row.model)), "--device", "cuda", "--json"]
        return run_watched([*command, *request, *flags])


def describe(name: str, report: Report, held: int) -> str:
    row, run = ROWS[name], report["runs"][0]
    figure, target = run[row.figure], row.target(report)
    ceilings = "; ".join(
        f"{report[f'{kind}_ceiling_bytes_s'] / 1e9:.3g}" for kind in ("disk", "link", "memory")
    )
    cells = (
        name,
        f"{figure:.4g}",
        f"{target:.4g}{'' if figure >= target else ', **missed**'}",
        ceilings,
        f"{held} of {run['gpu_budget_bytes'] >> 20}",
        f"{run['peak_rss_bytes'] >> 20} of {run['budget_bytes'] >> 20}",
    )
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: {', '.join(ROWS)}, pytorch")
    parser.add_argument("--sluice", type=Path, default=ROOT / "build/sluice")
    parser.add_argument("--models", type=Path, default=ROOT / "build/stand-ins")
    parser.add_argument(
        "--results", type=Path, default=ROOT / "build/gpu.jsonl", help="each run is added to it"
    )
    args = parser.parse_args()
    names = args.rows or [*ROWS, "pytorch"]
    if unknown := set(names) - {*ROWS, "pytorch"}:
        parser.error(f"there is no row {unknown.pop()}")
    print("| Row | tok/s | Target | Disk; link; memory, GB/s | GPU, MiB | Host, MiB |\n" + "| --- " * 6 + "|")
    for name in (name for name in names if name in ROWS):
        report, held = run_row(ROWS[name], args.sluice, args.models)
        with args.results.open("a") as out:
            print(json.dumps({"row": name, "time": time.time(), "gpu_mib": held} | report), file=out)
        print(describe(name, report, held), flush=True)
    if "pytorch" in names:
        subprocess.run([sys.executable, Path(__file__).with_name("gpu_pytorch.py")], check=True)


if __name__ == "__main__":
    main()
