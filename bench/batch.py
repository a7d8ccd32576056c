#!/usr/bin/env python3
"""Time `sluice batch` against single runs, on a dense stand-in that is streamed at 40% of its size."""

import json
import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cap import capped, make_cold
from common import add_models_flag, add_sluice_flag, make_parser, markdown_table
from workloads import model_path, prompt

FILES, PROMPT, REPLY, SHARE = 20, 64, 128, 0.4
MODELS = ["8b-5-layers", "8b", "dense"]  # twenty single runs of the first take only minutes


def timed(sluice: Path, command: str, model: Path, *words: str | Path) -> float:
    """Returns the seconds from a cold start to the program's exit."""
    budget = int(SHARE * model.stat().st_size)
    gib = math.ceil(budget / 2**30)
    make_cold([model], gib)
    flags = ["--budget", f"{budget}B", "--raw", "--temperature", "0", "--max-tokens", str(REPLY)]
    with capped(gib) as cap:
        start = time.monotonic()
        subprocess.run([*cap, sluice, command, model, *flags, *words], stdout=subprocess.DEVNULL, check=True)
        return time.monotonic() - start


def write_files(folder: Path) -> list[Path]:
    files = [folder / f"{n:02}.txt" for n in range(FILES)]
    for n, path in enumerate(files):
        path.write_text(prompt(PROMPT, skip=n * PROMPT))
    return files


def tokens_of(path: Path) -> list[int]:
    figures = json.loads(path.read_text())
    if (figures["prompt_tokens"], len(figures["token_ids"])) != (PROMPT, REPLY):
        raise SystemExit(f"{path.name} is not {PROMPT} tokens in and {REPLY} out")
    if figures["peak_rss_bytes"] > figures["budget_bytes"]:
        raise SystemExit(f"{path.name} went over the budget")
    return list(figures["token_ids"])


def measure(sluice: Path, model: Path, singles: int, folder: Path) -> list[str]:
    """Half of the single runs come before the batch, so that drift in the machine's speed favours neither."""
    files = write_files(folder)

    def alone(path: Path) -> float:
        return timed(sluice, "generate", model, "--prompt-file", path, "--metrics-json", f"{path}.json")

    seconds = [alone(path) for path in files[: singles // 2]]
    together = timed(sluice, "batch", model, *files, "--out", folder)
    seconds += [alone(path) for path in files[singles // 2 : singles]]
    replies = [tokens_of(path.with_suffix(".meta.json")) for path in files]
    if replies[:singles] != [tokens_of(Path(f"{path}.json")) for path in files[:singles]]:
        raise SystemExit("a reply in the batch differs from the same one alone")
    print("single runs:", *(f"{s:.1f}" for s in seconds), file=sys.stderr)
    apart = sum(seconds) / singles * FILES
    how = f"{apart:.0f} s" if singles == FILES else f"{apart:.0f} s, scaled up from {singles}"
    return [model.stem, f"{together:.1f} s", how, f"{apart / together:.1f}x"]


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", nargs="?", default="8b", choices=MODELS, help="default: 8b")
    add("--singles", type=int, default=FILES, choices=range(1, FILES + 1), metavar="N", help="time only N")
    add_models_flag(parser)
    add_sluice_flag(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        line = measure(args.sluice, model_path(args.models, args.model), args.singles, Path(folder))
    print(markdown_table(["Model", "Batch", f"{FILES} single runs", "Ratio"], [line]), end="")


if __name__ == "__main__":
    main()
