#!/usr/bin/env python3
"""Load a server for a long time, and fail if its replies change or it leaks memory, descriptors or threads.

The run is a number of rounds of requests, and the server is sampled at rest between them. Caches would hide
a leak of many megabytes, so there are two series of samples that leave them out:

* In the first half of the run the model is reloaded every other round, and sampled while it is unloaded.
  The run ends with one more such sample. These show what the process never gives back.
* In the second half one engine stays loaded, and is sampled after each round, less its KV cache. These show
  what piles up in an engine, which a reload would wipe.
"""

import argparse
import collections
import contextlib
import http.client
import itertools
import json
import os
import random
import re
import secrets
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common import absolute, add_sluice_flag, make_parser, markdown_table, serving

CHAT, COMPLETIONS, RESPONSES, MESSAGES = PATHS = [
    f"/v1/{name}" for name in ("chat/completions", "completions", "responses", "messages")
]
STATUS_PATHS = ["/health", "/metrics", "/engine", "/machine", "/v1/models", "/admin/models", "/"]
WORDS = ["the", "gate", "water", "opens", "lock", "river", "falls", "and", "mill", "wheel", "turns", "slowly"]
CLIENTS, CASES, BUDGET_MIB = 6, 400, 96
ROUNDS_PER_RELOAD = 2
MIN_ROUNDS = 8  # gives each series the three samples that has_grown() needs
MIN_READINGS, READING_INTERVAL = 5, 0.02
KEY = secrets.token_hex()

Json = dict[str, Any]


class Sample(NamedTuple):
    memory_mib: float
    descriptors: int
    threads: int


def largest_step(values: Sequence[float]) -> float:
    return max((abs(after - before) for before, after in itertools.pairwise(values)), default=0)


def has_grown(values: Sequence[float], slack: float, allow_step: bool = False) -> bool:
    """Whether a series ends above its middle third, the baseline. The first third is warm-up.

    Two tests are needed. A leak that starts late moves no median, but lifts the last sample above the whole
    baseline. A slow leak stays within the noise of any one sample, but lifts the last third as a whole.
    `allow_step` excuses the largest change between two samples.
    """
    third = len(values) // 3
    baseline, recent = values[third:-third], values[-third:]
    step = largest_step(values[third:]) if allow_step else 0

    noise = largest_step(baseline)
    ends_high = values[-1] > max(baseline) + slack + max(noise, step)

    # Noise alone can part two medians, but seldom puts three quarters of all pairs in order.
    ordered = statistics.fmean(after > before for before, after in itertools.product(baseline, recent))
    stays_high = statistics.median(recent) > statistics.median(baseline) + slack + step and ordered >= 0.75
    return ends_high or stays_high


def find_leaks(unloaded: list[Sample], loaded: list[Sample], slack_mib: float) -> list[str]:
    """Describes each figure that grew.

    An engine loads its drafter when it likes, which takes memory, descriptors and threads in one step. So
    one step is allowed while the model is loaded. If it was a leak, it is still there after the unload.
    """
    leaks = []
    for state, samples, allow_step in ("unloaded", unloaded, False), ("loaded", loaded, True):
        series = zip(*samples, strict=True)
        for name, values, slack in zip(Sample._fields, series, [slack_mib, 0, 0], strict=True):
            if has_grown(values, slack, allow_step):
                start = values[len(values) // 3]
                leaks.append(f"{name} grew from {start:.4g} to {values[-1]:.4g} with the model {state}")
    return leaks


def count_threads(process: Path) -> int:
    """Leaves out io_uring's workers, which the kernel starts and ends as it likes."""
    count = 0
    for task in (process / "task").iterdir():
        with contextlib.suppress(OSError):  # the thread has just ended
            if not (task / "comm").read_text().startswith("iou-"):
                count += 1
    return count


def read_process(pid: int) -> Sample:
    process = Path(f"/proc/{pid}")
    pages = int((process / "statm").read_text().split()[1])
    rss_mib = pages * os.sysconf("SC_PAGESIZE") / 2**20
    return Sample(rss_mib, len(os.listdir(process / "fd")), count_threads(process))


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise SystemExit(f"soak failed: {complaint}")


def make_case(number: int) -> tuple[str, Json]:
    """Returns the path and body of a request whose answer never changes. Many cases share a prefix."""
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
    """Returns the text and the logits' hash of a whole reply or a stream."""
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


@dataclass
class Soak:
    pid: int
    port: int
    load_request: Json  # the body for /admin/load
    settle_seconds: float
    first_answers: dict[int, tuple[str, str]] = field(default_factory=dict)
    counts: collections.Counter[str] = field(default_factory=collections.Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @contextlib.contextmanager
    def send(self, path: str, body: Json | str | None = None) -> Iterator[http.client.HTTPConnection]:
        with contextlib.closing(
            http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        ) as connection:
            text = json.dumps(body) if isinstance(body, dict) else body
            connection.request("GET" if body is None else "POST", path, text, {"x-api-key": KEY})
            yield connection

    def fetch(self, path: str, body: Json | str | None = None, status: int = 200) -> bytes:
        with self.send(path, body) as connection, connection.getresponse() as response:
            reply = response.read()
        require(response.status == status, f"{path} answered {response.status}: {reply[:300]!r}")
        return reply

    def metric(self, name: str) -> float:
        [value] = re.findall(rf"^sluice_{name} (\S+)$", self.fetch("/metrics").decode(), re.M)
        return float(value)

    def check_reply(self, rng: random.Random, stream: bool) -> None:
        number = rng.randrange(CASES)
        path, body = make_case(number)
        options = {"logits_hash": True, "speculation": rng.random() < 0.7}
        reply = self.fetch(path, body | {"stream": stream, "x_sluice": options})
        events = re.findall(rb"^data: ({.*)$", reply, re.M) if stream else [reply]
        answer = answer_of(path, [json.loads(event) for event in events])
        with self.lock:
            if number in self.first_answers:
                self.counts["Replies compared with their first"] += 1
            first = self.first_answers.setdefault(number, answer)
        require(answer == first, f"case {number} was {first} and is now {answer}")

    def drop_stream(self, rng: random.Random) -> None:
        path, body = make_case(rng.randrange(CASES))
        with (
            self.send(path, body | {"stream": True, "seed": -1}) as connection,
            connection.getresponse() as response,
        ):
            require(response.status == 200 and response.read(rng.randrange(1, 1500)), "a stream did not open")

    def drop_request(self, rng: random.Random) -> None:
        """The prompt is new each time, so that the disk cache keeps evicting."""
        with self.send(COMPLETIONS, {"prompt": rng.randbytes(rng.randrange(1, 200)).hex()}):
            time.sleep(rng.random() / 20)

    def drop_upload(self, rng: random.Random) -> None:
        headers = {"Content-Length": "50000", "x-api-key": KEY}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", CHAT, bytes(rng.randrange(50_000)), headers)

    def send_bad_request(self, rng: random.Random) -> None:
        path, body = make_case(rng.randrange(CASES))
        text = json.dumps(body)
        wrong: list[tuple[str, Json | str, int]] = [
            (path, text[: rng.randrange(len(text))], 400),
            (path, body | {"temperature": "warm"}, 400),
            (path, body | {"padding": [{}] * 20_000}, 413),
            (COMPLETIONS, {"prompt": [1] * 3000}, 400),
            (path + "s", body, 404),
        ]
        self.fetch(*rng.choice(wrong))

    def run_client(self, seed: int, requests: int, seconds: float) -> None:
        """Sends one client's requests for a round, at random moments. A slow machine makes the round longer
        and not lighter, so the samples do not depend on its speed."""
        rng = random.Random(seed)
        kinds: dict[str, tuple[int, Callable[[], object]]] = {
            "Whole replies": (6, lambda: self.check_reply(rng, stream=False)),
            "Streams": (6, lambda: self.check_reply(rng, stream=True)),
            "Dropped streams": (2, lambda: self.drop_stream(rng)),
            "Dropped requests": (2, lambda: self.drop_request(rng)),
            "Dropped uploads": (1, lambda: self.drop_upload(rng)),
            "Bad requests": (2, lambda: self.send_bad_request(rng)),
            "Status requests": (1, lambda: self.fetch(rng.choice(STATUS_PATHS))),
        }
        start = time.monotonic()
        for due in sorted(start + rng.uniform(0, seconds) for _ in range(requests)):
            time.sleep(max(due - time.monotonic(), 0))
            [kind] = rng.choices(list(kinds), [weight for weight, _ in kinds.values()])
            _, send = kinds[kind]
            send()
            with self.lock:
                self.counts[kind] += 1

    def run_round(self, number: int, requests: int, seconds: float) -> None:
        # Every round repeats one case, so that even the shortest run compares replies across reloads.
        self.check_reply(random.Random(0), stream=False)
        self.counts["Whole replies"] += 1
        seeds = range(number * CLIENTS, (number + 1) * CLIENTS)
        each = max(requests // CLIENTS, 1)
        with ThreadPoolExecutor(CLIENTS) as pool:
            for client in [pool.submit(self.run_client, seed, each, seconds) for seed in seeds]:
                client.result()

    def wait_until_idle(self) -> None:
        while self.metric("requests_running") + self.metric("requests_waiting"):
            time.sleep(0.05)

    def read_at_rest(self, earlier: list[Sample]) -> Sample:
        """Returns the least of several readings. A connection's thread outlives it for a moment, and a file
        may still be being written, so the readings go on while either count is above the last sample's."""
        deadline = time.monotonic() + self.settle_seconds
        least = read_process(self.pid)
        for readings in itertools.count(1):
            last = earlier[-1] if earlier else least
            settled = least.descriptors <= last.descriptors and least.threads <= last.threads
            if readings >= MIN_READINGS and (settled or time.monotonic() > deadline):
                break
            time.sleep(READING_INTERVAL)
            least = Sample._make(map(min, least, read_process(self.pid)))
        return least

    def sample_loaded(self, earlier: list[Sample]) -> Sample:
        self.wait_until_idle()
        kv_mib = json.loads(self.fetch("/engine"))["memory"]["kv"] / 2**20
        sample = self.read_at_rest(earlier)
        return sample._replace(memory_mib=sample.memory_mib - kv_mib)

    def sample_unloaded(self, earlier: list[Sample]) -> Sample:
        """Unloads the model, samples, and loads it again. Two times in three, a load that succeeds or one
        that is refused comes first, while the model is still in use."""
        turn = self.counts["Reloads"] % 3
        if turn == 1:
            self.fetch("/admin/load", self.load_request)
        elif turn == 2:
            self.fetch("/admin/load", self.load_request | {"budget": "1M"}, 400)
        self.fetch("/admin/unload", "")
        self.wait_until_idle()
        sample = self.read_at_rest(earlier)
        self.fetch("/admin/load", self.load_request)
        self.counts["Reloads"] += 1
        return sample


def run(soak: Soak, args: argparse.Namespace) -> tuple[list[Sample], list[Sample]]:
    """Returns the samples with the model unloaded, and those with it loaded."""
    unloaded: list[Sample] = []
    loaded: list[Sample] = []
    seconds = args.minutes * 60 / args.rounds
    for number in range(1, args.rounds + 1):
        soak.run_round(number, round(args.rate * seconds), seconds)
        first_half = number <= args.rounds // 2
        if not first_half:
            loaded.append(soak.sample_loaded(loaded))
            print(f"round {number}, loaded: {loaded[-1]}", file=sys.stderr)
        if (first_half and number % ROUNDS_PER_RELOAD == 0) or number == args.rounds:
            unloaded.append(soak.sample_unloaded(unloaded))
            print(f"round {number}, unloaded: {unloaded[-1]}", file=sys.stderr)
    return unloaded, loaded


def print_report(soak: Soak, unloaded: list[Sample], loaded: list[Sample]) -> None:
    counts = dict(soak.counts)
    counts["Prompt tokens from the cache"] = int(soak.metric("cached_tokens_total"))
    counts["Tokens generated"] = int(soak.metric("generated_tokens_total"))
    rows = [[name, f"{count:,}"] for name, count in sorted(counts.items())]
    print(markdown_table(["Load", "Count"], rows, numeric=True))

    rows = []
    for state, samples in ("Unloaded", unloaded), ("Loaded, less the KV cache", loaded):
        for moment, sample in ("after warm-up", samples[len(samples) // 3]), ("at the end", samples[-1]):
            rows.append([f"{state}, {moment}", *(f"{figure:.4g}" for figure in sample)])
    print(markdown_table(["At rest", "RSS, MiB", "File descriptors", "Threads"], rows, numeric=True))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("model", type=absolute, help="a model of a few megabytes, with a chat template")
    add("--drafter", type=absolute, metavar="MODEL", help="default: the model itself")
    add("--max-draft", default="auto", metavar="N", help="the server's; a number keeps the drafter loaded")
    add("--minutes", type=float, default=30)
    add("--rate", type=float, default=30, help="requests a second, on average")
    add("--rounds", type=int, default=60)
    add("--slack", type=float, default=1, metavar="MIB", help="by which memory may grow")
    add("--settle", type=float, default=10, metavar="S", help="to wait for threads and descriptors to go")
    add_sluice_flag(parser)
    args = parser.parse_args(argv)
    if args.rounds < MIN_ROUNDS or args.minutes <= 0 or args.rate <= 0:
        parser.error(f"give at least {MIN_ROUNDS} rounds, and minutes and a rate above zero")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    models = {"model": str(args.model), "drafter": str(args.drafter or args.model)}
    command = [
        args.sluice,
        "serve",
        args.model,
        "--drafter",
        models["drafter"],
        "--max-draft",
        args.max_draft,
    ]
    command += ["--threads", 1, "--budget", f"{BUDGET_MIB}M", "--context-window", 1024, "--cache-size", "8M"]
    # The prefix cache goes under HOME, which must be on a disk.
    with (
        tempfile.TemporaryDirectory(dir=args.sluice.parent) as home,
        serving(command, {"HOME": home, "HF_HUB_OFFLINE": "1", "SLUICE_API_KEY": KEY}) as (pid, port),
    ):
        soak = Soak(pid, port, models, args.settle)
        start = time.monotonic()
        unloaded, loaded = run(soak, args)
        seconds, peak_mib = time.monotonic() - start, soak.metric("peak_rss_bytes") / 2**20
        print_report(soak, unloaded, loaded)
        print(f"{seconds:.0f} s at {cpu_seconds(pid) / seconds:.0%} of a core; peak RSS {peak_mib:.1f} MiB")

    failures = find_leaks(unloaded, loaded, args.slack)
    if peak_mib > BUDGET_MIB:
        failures.append("the server went over its budget")
    require(not failures, "; ".join(failures))


if __name__ == "__main__":
    main()
