#!/usr/bin/env python3
"""Is what `sluice pack --quantize` writes as good as what llama-quantize does?

Both start from the same weights. The script prints each weight type's error, and the perplexity that
llama-perplexity finds for each file. It fails when Sluice's perplexity is more than 2% above llama.cpp's.

Needs the gguf package, and llama.cpp's programs on PATH.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
from common import add_sluice_flag, make_parser
from numpy.typing import NDArray

LIMIT = 1.02
SAMPLED_ROWS = 256  # of each tensor


def run(*command: object) -> str:
    result = subprocess.run(
        [*map(str, command)], capture_output=True, text=True, errors="replace", check=False
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def perplexity(model: Path, args: argparse.Namespace) -> float:
    flags = ("--ctx-size", 512, "--batch-size", 512, "--chunks", args.chunks, "--threads", args.threads)
    report = run("llama-perplexity", "--model", model, "--file", args.text, "--no-warmup", *flags)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", report)[0])


def sample(tensor: gguf.ReaderTensor) -> NDArray[np.float64]:
    rows = tensor.data.reshape(-1, tensor.data.shape[-1])
    chosen = np.ascontiguousarray(rows[:: max(len(rows) // SAMPLED_ROWS, 1)])
    return np.asarray(gguf.quants.dequantize(chosen, tensor.tensor_type), np.float64)


def print_errors(*files: Path) -> None:
    """Prints the relative RMS error of each type, over the tensors to which both gave that type."""
    originals, ours, theirs = ({t.name: t for t in gguf.GGUFReader(file).tensors} for file in files)
    squares: dict[str, list[list[np.float64]]] = defaultdict(list)
    for name, original in originals.items():
        kind, their_kind = ours[name].tensor_type.name, theirs[name].tensor_type.name
        if kind != their_kind:
            print(f"  {name} is {kind}, and {their_kind} for llama.cpp")
        elif kind.startswith("Q"):
            truth = sample(original)
            errors = [np.sum((sample(side[name]) - truth) ** 2) / np.sum(truth**2) for side in (ours, theirs)]
            squares[kind].append(errors)
    for kind, rows in sorted(squares.items()):
        our_error, their_error = np.sqrt(np.mean(rows, axis=0))
        print(f"  {kind}, {len(rows)} tensors: error {our_error:.3%}, llama.cpp's {their_error:.3%}")


def compare(original: Path, mixture: str, args: argparse.Namespace) -> bool:
    ours, theirs = original.with_name("sluice.gguf"), original.with_name("llama.gguf")
    run(args.sluice, "pack", args.model, ours, "--quantize", mixture, "--force")
    run("llama-quantize", original, theirs, mixture, args.threads)
    print(mixture)
    print_errors(original, ours, theirs)
    our_figure, their_figure = perplexity(ours, args), perplexity(theirs, args)
    ratio = our_figure / their_figure
    print(f"  perplexity {our_figure:.4f}, llama.cpp's {their_figure:.4f}: {ratio - 1:+.2%}", flush=True)
    return ratio <= LIMIT


def main() -> int:
    parser = make_parser(__doc__)
    parser.add_argument("model", help="a checkpoint folder, or org/repo")
    parser.add_argument("text", type=Path, help="a file of prose")
    parser.add_argument("--quantize", nargs="+", default=["q8_0", "q4_k_m"], metavar="NAME")
    parser.add_argument("--chunks", type=int, default=8, help="of 512 tokens")
    parser.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    add_sluice_flag(parser)
    parser.add_argument("--scratch", default="/var/tmp", help="a folder with room for twice the model")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder:
        original = Path(folder) / "original.gguf"
        run(args.sluice, "pack", args.model, original)
        passed = [compare(original, mixture, args) for mixture in args.quantize]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
