#!/usr/bin/env python3
"""Hold a server under a mixed load, and fail unless its replies stay the same and its memory stays flat."""

import argparse
import collections
import contextlib
import http.client
import json
import os
import random
import re
import secrets
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from compare import BUILD, absolute
from table import table

CHAT, COMPLETIONS, RESPONSES, MESSAGES = PATHS = [
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
]
STATUS_PATHS = ["/health", "/metrics", "/engine", "/machine", "/v1/models", "/admin/models", "/"]
WORDS = ["the", "gate", "water", "opens", "lock", "river", "falls", "and", "mill", "wheel", "turns", "slowly"]
LOOKS, LOOKS_AT_MOST = 5, 200
CLIENTS, CASES, BUDGET_MIB = 6, 400, 96
ROUNDS, ROUNDS_A_MODEL = 60, 4
KEY = secrets.token_hex()

Json = dict[str, Any]


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SystemExit(f"soak failed: {complaint}")


def case(number: int) -> tuple[str, Json]:
    """A request that always has the same answer. Many share the start of their prompts."""
    rng = random.Random(number)
    start = random.Random(number % 7).choices(WORDS, k=rng.randrange(80))
    text = " ".join(start + rng.choices(WORDS, k=rng.randrange(1, 30)))
    path, messages = PATHS[number % len(PATHS)], [{"role": "user", "content": text}]
    tool = {"name": "open_gate"}
    forms: dict[str, Json] = {
        CHAT: {"messages": messages, "tools": [{"type": "function", "function": tool}], "logprobs": True},
        COMPLETIONS: {"prompt": text, "logprobs": 2},
        RESPONSES: {"input": messages, "tools": [{"type": "function"} | tool]},
        MESSAGES: {"messages": messages, "tools": [tool]},
    }
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": rng.randrange(1, 60)}
    return path, forms[path] | limit | {"seed": number, "temperature": rng.choice([0, 0.8])}


def answer_of(path: str, events: list[Json]) -> tuple[str, str]:
    """The text and the logits' hash, of a whole reply or a stream."""
    if path == RESPONSES:
        events = [events[-1].get("response", events[-1])]
        parts = [part for item in events[0]["output"] for part in item.get("content", [])]
    elif path == MESSAGES:
        parts = [part for event in events for part in event.get("content") or [event.get("delta", {})]]
    else:
        choices = (event["choices"][0] for event in events)
        parts = [choice.get("message", choice.get("delta", choice)) for choice in choices]
    [figures] = (event["x_sluice"] for event in events if "x_sluice" in event)
    return "".join(part.get("text") or part.get("content") or "" for part in parts), figures["logits_hash"]


class Sample(NamedTuple):
    rss_mib: float
    descriptors: int
    threads: int


def count_threads(process: Path) -> int:
    """Without io_uring's workers, which the kernel starts and ends as it likes."""
    count = 0
    for task in (process / "task").iterdir():
        with contextlib.suppress(OSError):
            count += not (task / "comm").read_text().startswith("iou-")
    return count


@dataclass
class Soak:
    pid: int
    port: int
    order: Json
    first_answers: dict[int, tuple[str, str]] = field(default_factory=dict)
    compared: int = 0
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def send(self, path: str, body: Json | str | None = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)) as link:
            text = json.dumps(body) if isinstance(body, dict) else body
            link.request("GET" if body is None else "POST", path, text, {"x-api-key": KEY})
            yield link

    def ask(self, path: str, body: Json | str | None = None, status: int = 200) -> bytes:
        with self.send(path, body) as link, link.getresponse() as response:
            reply = response.read()
        require(response.status == status, f"{path} answered {response.status}: {reply[:300]!r}")
        return reply

    def metric(self, name: str) -> float:
        [value] = re.findall(rf"^sluice_{name} (\S+)$", self.ask("/metrics").decode(), re.M)
        return float(value)

    def check_reply(self, rng: random.Random, stream: bool) -> None:
        path, body = case(number := rng.randrange(CASES))
        own = {"logits_hash": True, "speculation": rng.random() < 0.7}
        reply = self.ask(path, body | {"stream": stream, "x_sluice": own})
        events = re.findall(rb"^data: ({.*)$", reply, re.M) if stream else [reply]
        answer = answer_of(path, [json.loads(event) for event in events])
        with self.lock:
            self.compared += number in self.first_answers
            first = self.first_answers.setdefault(number, answer)
        require(answer == first, f"case {number} was {first} and is now {answer}")

    def drop_stream(self, rng: random.Random) -> None:
        path, body = case(rng.randrange(CASES))
        with self.send(path, body | {"stream": True, "seed": -1}) as link, link.getresponse() as response:
            require(response.status == 200 and response.read(rng.randrange(1, 1500)), "a stream did not open")

    def drop_request(self, rng: random.Random) -> None:
        """Its prompt is new, so that the cache on the disk keeps turning over."""
        with self.send(COMPLETIONS, {"prompt": rng.randbytes(rng.randrange(1, 200)).hex()}):
            time.sleep(rng.random() / 20)

    def drop_upload(self, rng: random.Random) -> None:
        headers = {"Content-Length": "50000", "x-api-key": KEY}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("POST", CHAT, bytes(rng.randrange(50_000)), headers)

    def send_nonsense(self, rng: random.Random) -> None:
        path, body = case(rng.randrange(CASES))
        text = json.dumps(body)
        wrong: list[tuple[str, Json | str, int]] = [
            (path, text[: rng.randrange(len(text))], 400),
            (path, body | {"temperature": "warm"}, 400),
            (path, body | {"padding": [{}] * 20_000}, 413),
            (COMPLETIONS, {"prompt": [1] * 3000}, 400),
            (path + "s", body, 404),
        ]
        self.ask(*rng.choice(wrong))

    def visit(self, seed: int, until: float, rate: float) -> list[str]:
        """One client's work for a round. Returns the kind of each request."""
        rng = random.Random(seed)
        kinds: dict[str, tuple[int, Callable[[], object]]] = {
            "Whole replies": (6, lambda: self.check_reply(rng, False)),
            "Streams": (6, lambda: self.check_reply(rng, True)),
            "Dropped streams": (2, lambda: self.drop_stream(rng)),
            "Dropped requests": (2, lambda: self.drop_request(rng)),
            "Dropped uploads": (1, lambda: self.drop_upload(rng)),
            "Bad requests": (2, lambda: self.send_nonsense(rng)),
            "Status requests": (1, lambda: self.ask(rng.choice(STATUS_PATHS))),
        }
        done = []
        while (now := time.monotonic()) < until:
            due = min(now + rng.expovariate(rate), until)
            done += rng.choices(list(kinds), [weight for weight, _ in kinds.values()])
            kinds[done[-1]][1]()
            time.sleep(max(due - time.monotonic(), 0))
        return done

    def reload(self, number: int) -> None:
        if number % 3 == 1:
            self.ask("/admin/unload", "")
        if number % 3 == 2:
            self.ask("/admin/load", self.order | {"budget": "1M"}, 400)
        self.ask("/admin/load", self.order)

    def look(self) -> Sample:
        process = Path(f"/proc/{self.pid}")
        pages = int((process / "statm").read_text().split()[1])
        rss = pages * os.sysconf("SC_PAGESIZE") / 2**20
        return Sample(rss, len(os.listdir(process / "fd")), count_threads(process))

    def sample(self, earlier: list[Sample]) -> Sample:
        """At rest, and the least of a few looks. A connection's thread outlives it for a moment, and a file
        may still be being written, so it looks for longer while there are more of them than last time."""
        while self.metric("requests_running") + self.metric("requests_waiting"):
            time.sleep(0.05)
        least = self.look()
        for looks in range(LOOKS_AT_MOST):
            last = earlier[-1] if earlier else least
            if looks >= LOOKS and least.descriptors <= last.descriptors and least.threads <= last.threads:
                break
            time.sleep(0.05)
            least = Sample._make(map(min, least, self.look()))
        return least

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def medians(samples: list[Sample]) -> list[Sample]:
    """Of each third. A drafter that is loaded for a while holds memory and descriptors, and is no growth."""
    third = len(samples) // 3
    parts = samples[:third], samples[third : 2 * third], samples[2 * third :]
    return [Sample._make(map(statistics.median, zip(*part, strict=True))) for part in parts]


def growth(samples: list[Sample], slack_mib: float) -> list[str]:
    """What is not flat. The first third warms the caches up, and the last is held against the second."""
    _, earlier, later = medians(samples)
    figures = zip(["memory in MiB", "descriptors", "threads"], earlier, later, [slack_mib, 0, 0], strict=True)
    return [
        f"{name} grew from {was:.4g} to {now:.4g}" for name, was, now, slack in figures if now > was + slack
    ]


@contextlib.contextmanager
def serving(args: argparse.Namespace, folder: Path) -> Iterator[Soak]:
    order = {"model": str(args.model), "drafter": str(args.drafter or args.model)}
    command = [args.sluice, "serve", args.model, "--drafter", order["drafter"], "--max-draft", args.max_draft]
    command += ["--port", "0", "--threads", "1"]
    command += ["--budget", f"{BUDGET_MIB}M", "--context-window", "1024", "--cache-size", "8M"]
    home = {"HOME": str(folder), "HF_HUB_OFFLINE": "1"}  # which is where the prefix cache goes
    log = folder / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen(command, stderr=errors, env=home | {"SLUICE_API_KEY": KEY}) as process,
    ):
        try:
            while not (found := re.search(r"listening on \S+:(\d+)", log.read_text())):
                require(process.poll() is None, f"the server did not start: {log.read_text()}")
                time.sleep(0.05)
            yield Soak(process.pid, int(found[1]), order)
        finally:
            process.terminate()
    require(process.returncode == 0, f"the server ended with {process.returncode}")


def run(soak: Soak, args: argparse.Namespace) -> None:
    counts: collections.Counter[str] = collections.Counter()
    samples: list[Sample] = []
    start = time.monotonic()
    with ThreadPoolExecutor(CLIENTS) as pool:
        for number in range(args.rounds):
            until = time.monotonic() + args.minutes * 60 / args.rounds
            if number % ROUNDS_A_MODEL == ROUNDS_A_MODEL - 1:
                soak.reload(counts["Reloads"])
                counts["Reloads"] += 1
            # However few requests the clients manage, this one is asked again.
            soak.check_reply(random.Random(0), stream=False)
            counts["Whole replies"] += 1
            seeds = range(number * CLIENTS, (number + 1) * CLIENTS)
            for client in [pool.submit(soak.visit, seed, until, args.rate / CLIENTS) for seed in seeds]:
                counts.update(client.result())
            samples.append(soak.sample(samples))
            print(f"{time.monotonic() - start:6.0f} s  {samples[-1]}", file=sys.stderr)

    seconds, peak = time.monotonic() - start, soak.metric("peak_rss_bytes") / 2**20
    counts["Replies held against their first"] = soak.compared
    counts["Prompt tokens from the cache"] = int(soak.metric("cached_tokens_total"))
    counts["Tokens generated"] = int(soak.metric("generated_tokens_total"))
    print(table(["Load", "Count"], [[name, f"{count:,}"] for name, count in sorted(counts.items())]))
    rows = zip(["RSS, MiB", "File descriptors", "Threads"], *medians(samples), strict=True)
    lines = [[name, *(f"{figure:.4g}" for figure in thirds)] for name, *thirds in rows]
    print(table(["Median at rest", "First third", "Second", "Last"], lines))
    print(f"{seconds:.0f} s at {soak.cpu_seconds() / seconds:.0%} of a core; peak RSS {peak:.1f} MiB")
    require(peak <= BUDGET_MIB, "the server went over its budget")
    grown = growth(samples, args.slack)
    require(not grown, "; ".join(grown))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=absolute, help="a model of a few megabytes, with a chat template")
    add("--drafter", type=absolute, metavar="MODEL", help="default: the model itself")
    add("--max-draft", default="auto", metavar="N", help="the server's; a number keeps the drafter loaded")
    add("--minutes", type=float, default=30)
    add("--rate", type=float, default=30, help="requests a second, on average")
    add("--rounds", type=int, default=ROUNDS, help="each ends with a sample; at least 3")
    add("--slack", type=float, default=1, metavar="MIB", help="by which memory may grow")
    add("--sluice", type=absolute, default=BUILD / "sluice", metavar="PROGRAM")
    args = parser.parse_args()
    if args.rounds < 3 or args.minutes <= 0 or args.rate <= 0:
        parser.error("give at least 3 rounds, and minutes and a rate above zero")
    with tempfile.TemporaryDirectory(dir=args.sluice.parent) as folder, serving(args, Path(folder)) as soak:
        run(soak, args)


if __name__ == "__main__":
    main()
