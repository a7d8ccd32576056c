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
from pathlib import Path
from typing import Any

import replay_passes
from cap import capped, evict, warm_memory
from compare import BUILD, absolute, physical_cores
from engines import IK, Peer, Trial, find_programs
from results import Run, write_whole
from speculation_cases import PLAIN, Case, Cases
from table import table
from workloads import Workload

Reply = dict[str, Any]  # what --metrics-json writes, and "passes"
PEER_SECONDS = 40


def limits(case: Case) -> list[str]:
    return [*case.flags, *(["--budget", f"{case.cap_gib}G"] if case.cap_gib else [])]


def make_cold(case: Case) -> None:
    if case.cap_gib:
        for path in filter(None, (case.model, case.drafter)):
            evict(path)
        warm_memory(case.cap_gib)


def run_sluice(sluice: Path, case: Case, prompt: str, flags: list[str]) -> Reply:
    make_cold(case)
    with tempfile.TemporaryDirectory() as folder, capped(case.cap_gib) as cap:
        metrics, passes = Path(folder) / "metrics", Path(folder) / "passes"
        command = [*cap, str(sluice), "generate", str(case.model), "--prompt", prompt, "--temperature", "0"]
        command += ["--max-tokens", str(case.tokens), *limits(case), *flags]
        command += ["--metrics-json", str(metrics), "--passes-out", str(passes)]
        subprocess.run(
            command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": folder}, check=True
        )
        lines = passes.read_text().splitlines()
        return dict(json.loads(metrics.read_text()), passes=list(map(json.loads, lines)))


def run_peer(peer: Peer, case: Case, prompt: str, flags: str) -> Reply:
    make_cold(case)
    run = Run("", peer.name, flags, 0)
    with tempfile.NamedTemporaryFile("w") as words, capped(case.cap_gib) as cap:
        words.write(prompt)
        words.flush()
        work = Workload("", "", len(prompt.split()), case.tokens, case.cap_gib)
        peer.measure(Trial(work, case.model, Path(words.name), physical_cores(), PEER_SECONDS, 300), cap, run)
    if not run.figures:
        raise SystemExit(f"{peer.name} {flags}: {run.outcome}, {run.note}")
    return dict(run.figures)


def measure(args: argparse.Namespace, name: str, case: Case, saved: dict[str, Any]) -> None:
    peer = find_programs(IK, args.ik) if case.peer_flags else None
    policies = case.policies()
    theirs = {f"{IK} {flags.split()[-1]}": flags for flags in case.peer_flags if peer}
    runs = saved.setdefault(name, {})
    for number in range(args.runs):
        for policy in [*policies, *theirs][:: -1 if number % 2 else 1]:
            if len(runs.setdefault(policy, [])) > number:
                continue
            replies = [
                run_peer(peer, case, prompt, theirs[policy])
                if peer and policy in theirs
                else run_sluice(args.sluice, case, prompt, policies[policy])
                for prompt in case.prompts
            ]
            runs[policy].append(replies)
            write_whole(args.results, json.dumps({"version": replay_passes.VERSION, "cases": saved}))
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
            means = [
                f"{statistics.mean(p[key] for p in passes):.2f}" if passes else ""
                for key in ("rows", "tokens")
            ]
            same = ("yes" if same_tokens(policies[PLAIN][0], runs) else "**no**") if passes else ""
            ratio = speed(runs) / speed(policies[PLAIN])
            lines.append([name, policy, str(len(runs)), f"{speed(runs):.3g}", f"{ratio:.2f}x", *means, same])
    heading = ["Case", "Policy", "Runs", "tok/s", "Of plain", "Rows a pass", "Tokens a pass", "Same tokens"]
    return table(heading, lines)


def record(cases: Cases, case: Case, policies: dict[str, Any]) -> replay_passes.Recording:
    """The pinned chains' passes. Each reply's first also loads the drafter, which then reads the prompt."""
    assert case.drafter
    replies = [reply for n in case.chains for replies in policies[f"chain-{n}"] for reply in replies]
    drafted = [one for one in passes_of([replies]) if one["rows"] - 1 in case.chains]
    right = sum(one["tokens"] - 1 for one in drafted)
    plan = cases.plan(case.model, "--drafter", case.drafter, *(f for f in limits(case) if f != "--raw"))
    firsts = [reply["passes"][0] for reply in replies]
    waking = statistics.median(one["draft_s"] - one["draft_steps_s"] for one in firsts)
    step = sum(one["draft_steps_s"] for one in drafted) / sum(one["draft_steps"] for one in drafted)
    prompt = round(statistics.median(reply["prompt_tokens"] for reply in replies))
    # The two parts of waking are timed together. A token in a batch takes about a fifth of a step.
    token = min(step / 5, waking / prompt)
    floats = case.model.is_dir()
    return {
        key: plan[key] for key in ("streamed_bytes", "expert_cache", "drafter", "dense_bytes", "expert_bytes")
    } | {
        "prompt": prompt,
        "tokens": case.tokens,
        "agreement": round(right / (right + sum(one["tokens"] < one["rows"] for one in drafted)), 3),
        "step_s": round(step, 5),
        "load_s": round(waking - token * prompt, 3),
        "token_s": round(token, 5),
        "active_expert_bytes": plan["expert_bytes"] * plan["active_experts"] // max(plan["experts"], 1),
        "floats": int(floats),
        "drafter_dense_bytes": cases.plan(case.drafter)["dense_bytes"] * (17 if floats else 32) // 32,
        "passes": [
            [rows, round(one["pass_s"], 4), round(one["disk_wait_s"], 4)]
            for rows, one in [(0, one) for one in passes_of(policies[PLAIN])]
            + [(one["rows"], one) for one in drafted]
        ],
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="default: all")
    add("--runs", type=int, default=3, metavar="N", help="rounds to take medians of; 0 only reports")
    add("--models", type=absolute, default=BUILD / "stand-ins", metavar="DIR", help="where the stand-ins go")
    add("--prompts", type=absolute, metavar="DIR", help='chat, code and math.jsonl, of {"turns": [PROMPT]}')
    add("--prompt-count", type=int, default=2, metavar="N", help="how many of each kind to use")
    add("--results", type=absolute, default=BUILD / "speculation.json", metavar="FILE")
    add("--record", type=absolute, metavar="FILE", help="write the pass times for replay_passes.py")
    add("--sluice", type=absolute, default=BUILD / "sluice", metavar="PROGRAM")
    add("--ik", type=absolute, metavar="DIR", help="ik_llama.cpp's programs; default: on PATH")
    return parser.parse_args()


def main() -> None:
    args = parse()
    cases = Cases(args.sluice, args.models, args.prompts, max(args.prompt_count, 1))
    if unknown := set(args.cases) - set(cases.all()):
        raise SystemExit(f"there is no case {min(unknown)}; choose from {', '.join(cases.all())}")
    saved = replay_passes.load(args.results) if args.results.exists() else {}
    recordings = {}
    for name in args.cases or cases.all():
        case = cases.all()[name]()
        measure(args, name, case, saved)
        if args.record and case.chains:
            recordings[name] = record(cases, case, saved[name])
    if args.record:
        document = {"version": replay_passes.VERSION, "cases": recordings}
        write_whole(args.record, json.dumps(document, separators=(",", ":")) + "\n")
    print(report(saved), end="")


if __name__ == "__main__":
    main()
