"""bench/compare.py: its schedule, its arithmetic, and how it watches a peer. The peers are small scripts."""

import importlib
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import ROOT

sys.path.append(str(ROOT / "bench"))
chart, engines, results, rows, schedule, table, workloads = map(
    importlib.import_module, ["chart", "engines", "results", "rows", "schedule", "table", "workloads"]
)
STREAM = """
import signal, sys, time
print("system_info: AVX2 = 1 | SVE = 0", file=sys.stderr)
signal.signal(signal.SIGINT, lambda *_: sys.exit("prompt eval time = 2000.00 ms / 512 tokens"))
while True:
    print(" kaa", end="", flush=True)
    time.sleep(0.05)
"""


def scripted(source, wait=20):
    work = workloads.MOE_CAPPED[2]
    run = results.Run(work.name, engines.IK, "", 1)
    trial = engines.Trial(work, Path("model"), Path("prompt"), 1, peer_seconds=0.5, peer_wait=wait)
    engines.Peer(engines.IK, [sys.executable, "-c", source], None).measure(trial, [], run)
    return run


def test_a_slow_peer_is_stopped_and_timed_from_its_tokens():
    run = scripted(STREAM)
    assert (run.outcome, run.note, run.figures["prefill_tok_s"]) == ("ok", "AVX2", 256)
    assert 8 < run.figures["decode_tok_s"] < 25


@pytest.mark.parametrize(
    ("source", "wait", "outcome"),
    [
        ("import os; os.kill(os.getpid(), 9)", 20, "killed at the cap"),
        ("import time; time.sleep(60)", 0.3, "timed out"),
        ("raise SystemExit('unknown flag')", 20, "failed"),
    ],
)
def test_a_peer_that_does_not_finish(source, wait, outcome):
    run = scripted(source, wait)
    assert (run.outcome, run.figures) == (outcome, {})


def test_prompts_are_consecutive_words():
    assert workloads.prompt(3) == " kaa kab kac"
    assert " zzz aaaa " in workloads.prompt(16384)


SPEEDS = {"": 9, "--defer-experts": 0.5, "--defer-experts --prefetch-experts": 0.75}


def play(path, rounds, most=None):
    """Goes through the schedule of one row with made-up figures."""
    saved, order = results.Results(path), []
    peers = [engines.Peer(name, [], None) for name in (engines.IK, engines.LLAMA)]
    for work, _, run in schedule.pending(
        [rows.ROWS["moe-4g"]], engines.Sluice("sluice"), peers, saved, rounds
    ):
        if len(order) == most:
            break
        if run.engine == engines.LLAMA:
            run.outcome = results.KILLED
        else:
            speed = SPEEDS[run.flags] if work.cap_gib else 12
            run.figures = {"decode_tok_s": speed, "disk_ceiling_bytes_s": 2.92e9 * run.round}
        saved.add(run)
        order.append((run.round, run.workload, run.flags))
    return order


def test_only_the_best_flags_are_repeated_and_engines_swap_places(tmp_path):
    assert play(tmp_path / "results", 2) == [
        (1, "moe-4g", ""),
        (1, "moe-4g", "--defer-experts"),
        (1, "moe-4g", "--defer-experts --prefetch-experts"),
        (1, "moe-4g", "--no-repack"),
        (1, "moe-resident", ""),
        (2, "moe-4g", "--defer-experts --prefetch-experts"),
        (2, "moe-4g", ""),
        (2, "moe-resident", ""),
    ]


def test_an_interrupted_comparison_resumes(tmp_path):
    assert play(tmp_path / "parts", 3, most=2) + play(tmp_path / "parts", 3) == play(tmp_path / "whole", 3)


@pytest.mark.parametrize(("rounds", "limit"), [(1, "10 tok/s | 90%"), (3, "12 tok/s | 75%")])
def test_the_limit_is_the_slower_of_the_disk_and_resident_decoding(tmp_path, rounds, limit):
    play(tmp_path / "results", rounds)
    saved = results.Results(tmp_path / "results")
    text = table.markdown([rows.ROWS["moe-4g"], rows.ROWS["dense-8g"]], saved)
    assert f"streaming limit: {limit} | 75% or more | yes |" in text
    assert "| 12.00x | 9.00x or more | yes |" in text
    assert "| not run | streaming limit |  | 85% or more | unknown |" in text
    assert "| llama.cpp | `--no-repack` | killed at the cap |" in text
    assert len(ElementTree.fromstring(chart.svg(saved)).findall("{*}circle")) == 4


def test_a_family_has_a_resident_speed_of_its_own(tmp_path):
    saved = results.Results(tmp_path / "results")
    for name, speed in {"gpt-oss-4g": 6, "gpt-oss-resident": 8, "moe-resident": 7}.items():
        saved.add(
            results.Run(name, "sluice", "", 1, figures={"decode_tok_s": speed, "disk_ceiling_bytes_s": 4e9})
        )
    assert "limit: 8 tok/s | 75% | 70% or more | yes |" in table.markdown([rows.ROWS["gpt-oss-4g"]], saved)


def test_a_missed_target_says_so(tmp_path):
    saved = results.Results(tmp_path / "results")
    figures = {"ttft_s": 2, "prefill_bytes_read": 4e9, "disk_ceiling_bytes_s": 4e9}
    saved.add(results.Run("moe-4g-16", "sluice", "", 1, figures=figures))
    assert "| 2.00x | 1.50x or less | **no** |" in table.markdown([rows.ROWS["first-token"]], saved)


def test_another_file_is_not_overwritten(tmp_path):
    path = tmp_path / "notes.json"
    path.write_text("[]")
    command = [sys.executable, ROOT / "bench/compare.py", "--runs", "0", "--results", path]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, len(result.stderr.splitlines()), path.read_text()) == (1, 1, "[]")
