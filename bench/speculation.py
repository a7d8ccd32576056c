#!/usr/bin/env python3
"""Time speculation against plain decoding, pinned sizes and ik_llama.cpp, and record what each pass cost.

Each run is a fresh process that has learned nothing, and is saved as it ends, so the same command resumes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import replay_passes
from cap import capped, make_cold
from common import (
    BUILD,
    absolute,
    add_models_flag,
    add_sluice_flag,
    check_choices,
    make_parser,
    markdown_table,
    physical_cores,
    write_atomically,
)
from engines import Peer, Trial, find_peer
from results import IK, Run
from workloads import Workload, model_path, prompt

Reply = dict[str, Any]  # what --metrics-json writes, and "passes"

PEER_SECONDS, PEER_WAIT = 40, 300
SLOW_DISK = ("--read-limit", "500000000B")
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
PLAIN, AUTO = "plain", "auto"

COPY = '''Copy this file exactly, but rename the parameter `limit` to `capacity`. Reply with only the code.

```python
class Reservoir:
    """Water behind a gate."""

    def __init__(self, limit: float) -> None:
        self.level = 0.0
        self.most = limit

    def fill(self, amount: float) -> float:
        """Returns what spills over."""
        spilled = max(self.level + amount - self.most, 0.0)
        self.level += amount - spilled
        return spilled

    def drain(self, amount: float) -> float:
        """Returns what could be let out."""
        released = min(amount, self.level)
        self.level -= released
        return released

    def resize(self, limit: float) -> None:
        if limit < self.level:
            raise ValueError("the reservoir holds more than that")
        self.most = limit
```
'''


@dataclass(frozen=True)
class Case:
    model: Path
    drafter: Path | None
    prompts: list[str]
    tokens: int
    flags: tuple[str, ...] = ()
    cap_gib: int | None = None
    plain_tokens: int | None = None  # where every token costs the same, a few are enough
    chains: tuple[int, ...] = ()  # the draft lengths to pin
    trees: tuple[int, ...] = ()
    peer_flags: list[str] = field(default_factory=list)

    def policies(self) -> dict[str, list[str]]:
        drafter = ["--drafter", str(self.drafter)] if self.drafter else []
        alone = [*drafter, "--no-lookup-drafts"]
        return (
            {
                PLAIN: ["--mode", "baseline", "--max-tokens", str(self.plain_tokens or self.tokens)],
                AUTO: drafter,
            }
            | {f"chain-{n}": [*alone, "--tree", "off", "--max-draft", str(n)] for n in self.chains}
            | {f"tree-{n}": [*alone, "--tree", str(n)] for n in self.trees}
        )


@dataclass(frozen=True)
class Cases:
    """Makes each case only when it is asked for, because that writes or downloads its models."""

    sluice: Path
    stand_ins: Path
    prompts: Path | None
    prompt_count: int

    def run_sluice(self, *arguments: object) -> str:
        return subprocess.check_output([self.sluice, *map(str, arguments)], text=True).strip()

    def plan(self, model: Path, *flags: object) -> dict[str, Any]:
        return dict(json.loads(self.run_sluice("plan", model, "--json", *flags)))

    def download(self, name: str) -> Path:
        return Path(self.run_sluice("pull", name))

    def questions(self, kind: str) -> list[str]:
        if not self.prompts:
            raise SystemExit("the cases with real models need --prompts DIR")
        lines = (self.prompts / f"{kind}.jsonl").read_bytes().splitlines()
        step = max(len(lines) // self.prompt_count, 1)
        return [json.loads(line)["turns"][0] for line in lines[::step][: self.prompt_count]]

    def streaming_flags(self, model: Path, drafter: Path | None) -> tuple[str, ...]:
        """Returns a budget for the drafter and a third of the model, and a slow disk."""
        held = self.plan(model, "--drafter", drafter)["drafter"] if drafter else 0
        return ("--budget", f"{held + self.plan(model)['dense_bytes'] // 3}B", *SLOW_DISK)

    def pair(self, kind: str) -> Case:
        model, drafter = self.download(LARGE), self.download(SMALL)
        return Case(
            model, drafter, self.questions(kind), 48, self.streaming_flags(model, drafter), plain_tokens=3
        )

    def copy(self) -> Case:
        model = self.download(MEDIUM)
        return Case(model, None, [COPY], 256, self.streaming_flags(model, None), plain_tokens=8)

    def resident(self) -> Case:
        questions = [self.questions(kind)[0] for kind in ("chat", "code", "math")]
        return Case(
            self.download(MEDIUM), self.download(SMALL), questions, 128, chains=(1, 2, 3, 5, 8), trees=(8,)
        )

    def stand_in(self, name: str) -> Path:
        return model_path(self.stand_ins, name)

    def dense(self) -> Case:
        drafter = self.stand_in("draft")
        peer = [f"-md {drafter} --spec-type draft:n_max={n},p_min=0" for n in (4, 12)]
        return Case(
            self.stand_in("dense"),
            drafter,
            [prompt(16)],
            tokens=64,
            flags=("--raw",),
            cap_gib=8,
            plain_tokens=6,
            chains=(4, 7, 11, 16),
            trees=(11,),
            peer_flags=peer,
        )

    def moe(self, drafter: str) -> Case:
        models = self.stand_in("moe"), self.stand_in(drafter)
        return Case(*models, [prompt(512)], tokens=256, flags=("--raw",), cap_gib=4, chains=(1, 3))

    def all(self) -> dict[str, Callable[[], Case]]:
        return {
            "pair-chat": lambda: self.pair("chat"),
            "pair-code": lambda: self.pair("code"),
            "pair-maths": lambda: self.pair("math"),
            "copy": self.copy,
            "resident": self.resident,
            "dense": self.dense,
            "moe-0.3": lambda: self.moe("draft-poor"),
            "moe-0.75": lambda: self.moe("draft"),
            "moe-0.95": lambda: self.moe("draft-good"),
        }


def limits(case: Case) -> list[str]:
    return [*case.flags, *(["--budget", f"{case.cap_gib}G"] if case.cap_gib else [])]


def run_sluice(sluice: Path, case: Case, text: str, flags: list[str]) -> Reply:
    make_cold([case.model, case.drafter], case.cap_gib)
    with tempfile.TemporaryDirectory() as folder, capped(case.cap_gib) as cap:
        metrics, passes = Path(folder) / "metrics", Path(folder) / "passes"
        command = [*cap, str(sluice), "generate", str(case.model), "--prompt", text, "--temperature", "0"]
        command += ["--max-tokens", str(case.tokens), *limits(case), *flags]
        command += ["--metrics-json", str(metrics), "--passes-out", str(passes)]
        subprocess.run(
            command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True
        )
        lines = passes.read_text().splitlines()
        return dict(json.loads(metrics.read_text()), passes=list(map(json.loads, lines)))


def run_peer(peer: Peer, case: Case, text: str, flags: str) -> Reply:
    """Takes only a stand-in's prompt, which its length describes."""
    make_cold([case.model, case.drafter], case.cap_gib)
    run = Run("", peer.name, flags, 0)
    work = Workload("", "", len(text.split()), case.tokens, case.cap_gib)
    with tempfile.TemporaryDirectory() as folder, capped(case.cap_gib) as cap:
        trial = Trial(work, case.model, Path(folder), physical_cores(), PEER_SECONDS, PEER_WAIT, cap=cap)
        peer.measure(trial, run)
    if not run.figures:
        raise SystemExit(f"{peer.name} {flags}: {run.outcome}, {run.note}")
    return dict(run.figures)


def measure(args: argparse.Namespace, name: str, case: Case, saved: dict[str, Any]) -> None:
    peer = find_peer(IK, args.ik) if args.ik and case.peer_flags else None
    policies = case.policies()
    peer_policies = {f"{IK} {flags.split()[-1]}": flags for flags in case.peer_flags if peer}
    runs = saved.setdefault(name, {})
    for number in range(args.runs):
        order = [*policies, *peer_policies]
        for policy in reversed(order) if number % 2 else order:
            if len(runs.setdefault(policy, [])) > number:
                continue
            if peer and policy in peer_policies:
                replies = [run_peer(peer, case, text, peer_policies[policy]) for text in case.prompts]
            else:
                replies = [run_sluice(args.sluice, case, text, policies[policy]) for text in case.prompts]
            runs[policy].append(replies)
            write_atomically(args.results, json.dumps({"version": replay_passes.VERSION, "cases": saved}))
            print(f"round {number + 1}, {name}, {policy}: {speed([replies]):.3g} tok/s", file=sys.stderr)


def speed(runs: list[list[Reply]]) -> float:
    means = [statistics.harmonic_mean([r["decode_tok_s"] for r in replies]) for replies in runs]
    return float(statistics.median(means))


def passes_of(runs: list[list[Reply]]) -> list[dict[str, Any]]:
    return [one for replies in runs for reply in replies for one in reply.get("passes", [])]


def same_tokens(plain: list[Reply], runs: list[list[Reply]]) -> bool:
    pairs = (pair for replies in runs for pair in zip(plain, replies, strict=True))
    return all(b["token_ids"][: len(a["token_ids"])] == a["token_ids"] for a, b in pairs)


def report(saved: dict[str, Any]) -> str:
    lines = []
    for name, policies in saved.items():
        for policy, runs in filter(lambda item: item[1], policies.items()):
            passes = passes_of(runs)
            details = ["", "", ""]  # a peer reports no passes
            if passes:
                details = [f"{statistics.mean(p[key] for p in passes):.2f}" for key in ("rows", "tokens")]
                details.append("yes" if same_tokens(policies[PLAIN][0], runs) else "**no**")
            ratio = speed(runs) / speed(policies[PLAIN])
            lines.append([name, policy, str(len(runs)), f"{speed(runs):.3g}", f"{ratio:.2f}x", *details])
    heading = ["Case", "Policy", "Runs", "tok/s", "Of plain", "Rows a pass", "Tokens a pass", "Same tokens"]
    return markdown_table(heading, lines)


def record(cases: Cases, case: Case, policies: dict[str, Any]) -> replay_passes.Recording:
    """Returns what replay_passes.py needs, from the runs with pinned chains."""
    assert case.drafter
    replies = [reply for n in case.chains for replies in policies[f"chain-{n}"] for reply in replies]
    drafted = [one for one in passes_of([replies]) if one["rows"] - 1 in case.chains]
    accepted = sum(one["tokens"] - 1 for one in drafted)
    plan = cases.plan(case.model, "--drafter", case.drafter, *(f for f in limits(case) if f != "--raw"))
    # A reply's first pass also loads the drafter, which then prefills the prompt.
    firsts = [reply["passes"][0] for reply in replies]
    startup = statistics.median(one["draft_s"] - one["draft_steps_s"] for one in firsts)
    step = sum(one["draft_steps_s"] for one in drafted) / sum(one["draft_steps"] for one in drafted)
    prompt_tokens = round(statistics.median(reply["prompt_tokens"] for reply in replies))
    # Loading and prefill are timed together. A prefilled token takes about a fifth of a decoding step.
    token = min(step / 5, startup / prompt_tokens)
    floats = case.model.is_dir()
    return {
        key: plan[key] for key in ("streamed_bytes", "expert_cache", "drafter", "dense_bytes", "expert_bytes")
    } | {
        "prompt": prompt_tokens,
        "tokens": case.tokens,
        "agreement": round(accepted / (accepted + sum(one["tokens"] < one["rows"] for one in drafted)), 3),
        "step_s": round(step, 5),
        "load_s": round(startup - token * prompt_tokens, 3),
        "token_s": round(token, 5),
        "active_expert_bytes": plan["expert_bytes"] * plan["active_experts"] // max(plan["experts"], 1),
        "floats": int(floats),
        # A drafter in 16-bit floats is quantized to Q8_0 as it loads, which takes 34 bytes for every 64.
        "drafter_dense_bytes": cases.plan(case.drafter)["dense_bytes"] * (17 if floats else 32) // 32,
        "passes": [
            [rows, round(one["pass_s"], 4), round(one["disk_wait_s"], 4)]
            for rows, one in [(0, one) for one in passes_of(policies[PLAIN])]
            + [(one["rows"], one) for one in drafted]
        ],
    }


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all")
    add("--runs", type=int, default=3, metavar="N", help="rounds to take medians of; 0 only reports")
    add("--prompts", type=absolute, metavar="DIR", help='chat, code and math.jsonl, of {"turns": [PROMPT]}')
    add("--prompt-count", type=int, default=2, metavar="N", help="how many of each kind to use")
    add("--results", type=absolute, default=BUILD / "speculation.json", metavar="FILE")
    add("--record", type=absolute, metavar="FILE", help="write the pass times for replay_passes.py")
    add("--ik", type=absolute, metavar="DIR", help="ik_llama.cpp's programs")
    add_models_flag(parser)
    add_sluice_flag(parser)
    args = parser.parse_args()
    cases = Cases(args.sluice, args.models, args.prompts, max(args.prompt_count, 1))
    check_choices(parser, args.cases, cases.all())
    saved = replay_passes.load(args.results) if args.results.exists() else {}
    recordings = {}
    for name in args.cases or cases.all():
        case = cases.all()[name]()
        measure(args, name, case, saved)
        if args.record and case.chains:
            recordings[name] = record(cases, case, saved[name])
    if args.record:
        document = {"version": replay_passes.VERSION, "cases": recordings}
        write_atomically(args.record, json.dumps(document, separators=(",", ":")) + "\n")
    print(report(saved), end="")


if __name__ == "__main__":
    main()
