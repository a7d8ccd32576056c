#!/usr/bin/env python3
"""Time the server's prefix cache and its batching on the stand-ins, cold and under a memory cap."""

import argparse
import contextlib
import json
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cap import capped, evict, make_cold
from common import add_models_flag, add_sluice_flag, check_choices, make_parser, markdown_table, serving
from workloads import model_path

PREFIX, SUFFIX, PROMPT, REPLY = 8000, 32, 16, 64  # in tokens
# A stand-in's routing follows a token's id, so prompts from these ids have few experts in common.
STARTS = (10_000, 45_000, 80_000, 115_000)

Line = list[str]


def tokens(first: int, count: int) -> list[int]:
    return list(range(first, first + count))


@contextlib.contextmanager
def capped_server(sluice: Path, model: Path, gib: int, *flags: str) -> Iterator[str]:
    """Starts a server cold, without speculation. Yields its URL."""
    make_cold([model], gib)
    command = [sluice, "serve", model, "--budget", f"{gib}G", "--mode", "baseline", *flags]
    with capped(gib) as cap, serving([*cap, *command]) as (_, port):
        yield f"http://127.0.0.1:{port}"


def complete(url: str, prompt: list[int], count: int) -> str:
    body = json.dumps({"prompt": prompt, "max_tokens": count, "temperature": 0}).encode()
    with urllib.request.urlopen(url + "/v1/completions", body) as response:
        reply = json.load(response)
    if reply["usage"]["completion_tokens"] != count:
        raise SystemExit(f"a reply ended early: {reply}")
    print(reply["x_sluice"], file=sys.stderr)
    return str(reply["choices"][0]["text"])


def timed(url: str, prompts: list[list[int]], count: int) -> tuple[float, list[str]]:
    """Sends the prompts together. Returns the seconds until all are answered, and the replies."""
    start = time.monotonic()
    with ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(lambda prompt: complete(url, prompt, count), prompts))
    return time.monotonic() - start, texts


def time_prefix_cache(args: argparse.Namespace) -> list[Line]:
    model = model_path(args.models, "moe")

    def first_token(url: str, start: int) -> float:
        return timed(url, [tokens(STARTS[0], PREFIX) + tokens(start, SUFFIX)], 1)[0]

    with tempfile.TemporaryDirectory(dir=args.models) as folder:
        with capped_server(args.sluice, model, 4, "--cache-dir", folder) as url:
            cold, warm = first_token(url, STARTS[1]), first_token(url, STARTS[2])
        for page in Path(folder).iterdir():
            evict(page)
        with capped_server(args.sluice, model, 4, "--cache-dir", folder) as url:
            restarted = first_token(url, STARTS[3])
    cases = {"cached": warm, "cached, after a restart": restarted}
    return [
        [f"MoE at 4G, first token, {name}", f"{s:.2f} s", f"{cold:.1f} s cold", f"{cold / s:.1f}x"]
        for name, s in cases.items()
    ]


def time_batching(args: argparse.Namespace, name: str, gib: int) -> list[Line]:
    prompts = [tokens(start, PROMPT) for start in STARTS]
    with capped_server(args.sluice, model_path(args.models, name), gib, "--no-prefix-cache") as url:
        complete(url, tokens(140_000, PROMPT), 2)  # loads the resident weights before either is timed
        alone, [text] = timed(url, prompts[:1], REPLY)
        together, texts = timed(url, prompts, REPLY)
    if texts[0] != text:
        raise SystemExit("a reply in the batch differs from the same one alone")
    one, four = REPLY / alone, len(prompts) * REPLY / together
    return [
        [
            f"{name} at {gib}G, four requests",
            f"{four:.3g} tok/s",
            f"{one:.3g} tok/s for one",
            f"{four / one:.2f}x",
        ]
    ]


CASES: dict[str, Callable[[argparse.Namespace], list[Line]]] = {
    "prefix": time_prefix_cache,
    "dense": lambda args: time_batching(args, "dense", 8),
    "moe": lambda args: time_batching(args, "moe", 4),
}


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; default: all")
    add_models_flag(parser)
    add_sluice_flag(parser)
    args = parser.parse_args()
    check_choices(parser, args.cases, CASES)
    lines = [line for name in args.cases or CASES for line in CASES[name](args)]
    print(markdown_table(["Case", "Measured", "Against", "Ratio"], lines), end="")


if __name__ == "__main__":
    main()
