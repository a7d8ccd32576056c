"""bench/compare.py and bench/table.py: the schedule, the arithmetic, how a peer is watched, and the tables.

The peers are small scripts.
"""

import dataclasses
import importlib
import json
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest
from harness import ROOT, SLUICE

sys.path.append(str(ROOT / "bench"))
cap, chart, compare, engines, results, standin, table, workloads = map(
    importlib.import_module,
    ["cap", "chart", "compare", "engines", "results", "standin", "table", "workloads"],
)
SETUP = results.Setup("abc1234", results.Machine("Z80", 24), results.Method("cpu", 2, 60, 60, cgroups=True))
STREAM = """
import signal, sys, time
print("system_info: AVX2 = 1 | SVE = 0", file=sys.stderr)
signal.signal(signal.SIGINT, lambda *_: sys.exit("prompt eval time = 2000.00 ms / 512 tokens"))
while True:
    print(" kaa", end="", flush=True)
    time.sleep(0.05)
"""


def run_peer(source, folder, **limits):
    work = workloads.MOE_CAPPED[2]
    run = results.Run(work.name, results.IK, "", 1)
    trial = engines.Trial(work, Path("model"), folder, threads=1, seconds=0.5, **limits)
    engines.Peer(results.IK, [sys.executable, "-c", source]).measure(trial, run)
    return run


def test_a_slow_peer_is_stopped_and_timed_from_its_tokens(tmp_path):
    run = run_peer(STREAM, tmp_path, token_wait=20)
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
def test_a_peer_that_does_not_finish(tmp_path, source, wait, outcome):
    run = run_peer(source, tmp_path, token_wait=wait)
    assert (run.outcome, run.figures) == (outcome, {})


def test_the_deadline_is_not_held_against_a_peer(tmp_path):
    with pytest.raises(engines.OutOfTime):
        run_peer("import time; time.sleep(60)", tmp_path, token_wait=20, deadline=time.monotonic() + 0.1)


def test_prompts_are_consecutive_words():
    assert (workloads.prompt(3), workloads.prompt(2, skip=3)) == (" kaa kab kac", " kad kae")
    assert " zzz aaaa " in workloads.prompt(16384)


def test_requests_that_take_turns_do_not_add_up():
    def replies(*starts):
        return [{"token_ids": range(11), "decode_tok_s": 5, "ttft_s": start} for start in starts]

    assert engines.total_decode_rate(replies(1, 1)) == 10
    assert engines.total_decode_rate(replies(1, 3)) == 5


SPEEDS = {"": 9, "--defer-experts": 0.5, "--defer-experts --prefetch-experts": 0.75, "-rtr": 1234.5}
ENTRIES = compare.list_entries(
    [workloads.CPU_ROWS[name] for name in ("moe-4g", "moe-resident", "prefill-512")],
    engines.Sluice("sluice"),
    [engines.Peer(name, []) for name in (results.IK, results.LLAMA)],
)


def new_results():
    versions = {results.IK: "1 (aaa)", results.LLAMA: "2 (bbb)"}
    return results.Results(SETUP, "2030-01-02", {"moe": 18_600_000_000}, versions)


def play(saved, rounds, most=None):
    """Goes through the schedule with made-up figures. Returns the order of the runs."""
    order = []
    for work, _, run in compare.pending(ENTRIES, saved, rounds):
        if len(order) == most:
            break
        if run.engine == results.LLAMA:
            run.outcome = results.KILLED
        else:
            speed = 12 if run.engine == results.SLUICE and not work.cap_gib else SPEEDS[run.flags]
            run.figures = {
                "decode_tok_s": speed,
                "prefill_tok_s": 30,
                "disk_ceiling_bytes_s": 2.92e9 * run.round,
            }
        run.seconds = 20
        saved.runs.append(run)
        order.append((run.round, run.workload, run.flags))
    return order


def played(rounds, most=None):
    saved = new_results()
    play(saved, rounds, most)
    return saved


def test_only_the_best_flags_are_repeated_and_engines_swap_places():
    assert play(new_results(), 2) == [
        (1, "moe-4g", ""),
        (1, "moe-4g", "--defer-experts"),
        (1, "moe-4g", "--no-repack"),
        (1, "moe-resident", ""),
        (1, "moe-resident", "-rtr"),
        (1, "moe-resident", "--no-mmap"),
        (1, "moe-4g", "--defer-experts --prefetch-experts"),
        (2, "moe-4g", "--defer-experts --prefetch-experts"),
        (2, "moe-4g", ""),
        (2, "moe-resident", "-rtr"),
        (2, "moe-resident", ""),
    ]


def test_an_interrupted_comparison_resumes(tmp_path):
    start = new_results()
    order = play(start, 3, most=2)
    start.save(tmp_path / "results")
    assert order + play(results.Results.load(tmp_path / "results"), 3) == play(new_results(), 3)


@pytest.mark.parametrize(
    ("engine", "left", "allowed"),
    [("sluice", 100, 100), ("sluice", 25, 0), ("llama.cpp", 100, 70), ("llama.cpp", 55, 0)],
)
def test_a_run_starts_only_with_time_for_itself_and_for_sluices_other_rows(engine, left, allowed):
    work, saved = workloads.MOE_CAPPED[4], played(1, most=1)
    assert compare.time_allowed(left, work, results.Run(work.name, engine, "", 2), ENTRIES, saved) == allowed


@pytest.mark.parametrize(("rounds", "limit"), [(1, 10), (3, 12)])
def test_the_limit_is_the_slower_of_the_disk_and_resident_decoding(rounds, limit):
    saved = played(rounds)
    assert saved.streaming_limit(workloads.MOE_CAPPED[4]) == limit
    assert f"| moe-4g | sluice | {rounds} | 30.0 | 9.00 | {limit}.0 |" in table.details(saved)
    assert "| moe-4g | llama.cpp --no-repack | 1 | killed at the cap |" in table.details(saved)
    assert len(ElementTree.fromstring(chart.svg(saved)).findall("{*}circle")) == 5


def test_the_moe_does_not_limit_another_model():
    saved = played(1)
    saved.runs.append(results.Run("gpt-oss-4g", "sluice", "", 1, figures={"disk_ceiling_bytes_s": 5.86e9}))
    assert saved.streaming_limit(workloads.GPT_OSS_CAPPED) == 20


TABLE = """\
| Tokens a second | Sluice | ik_llama.cpp | llama.cpp |
| --- | ---: | ---: | ---: |
| MoE decode in 4 GiB | 9.00 | 0.750 | killed at the cap |
| MoE decode, all in memory | 12.0 | 1,234 | killed at the cap |
| MoE prefill of 512 tokens in 4 GiB | 30.0 | 30.0 | killed at the cap |
| MoE prefill of 512 tokens, all in memory | 30.0 | 30.0 | killed at the cap |

Measured on 2030-01-02 with Sluice abc1234, ik_llama.cpp 1 (aaa), llama.cpp 2 (bbb).
Machine: 2 cores of Z80, 24 GiB of RAM, a disk of 5.8 GB/s.
The weights are synthetic: the MoE has the shapes of qwen3-30b-a3b (18.6 GB).
Each figure is the median of 1 to 3 interleaved runs.
RAM is capped by a cgroup, which counts the page cache.
"""
PAGE = "Before `<!-- speeds:cpu -->`\n<!-- speeds:cpu -->\n{}<!-- /speeds:cpu -->\nAfter\n"


def script(name, *arguments):
    command = [sys.executable, ROOT / "bench" / name, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_tables_are_checked_and_rewritten(tmp_path):
    played(3).save(tmp_path / "cpu.json")
    page, picture = tmp_path / "page.md", tmp_path / "chart.svg"
    page.write_text(PAGE.format("old\n") * 2)
    arguments = ["--results", tmp_path, page, picture]

    stale = script("table.py", "--check", *arguments)
    assert (stale.returncode, page.read_text(), picture.exists()) == (1, PAGE.format("old\n") * 2, False)
    assert f"{page} {picture}" in stale.stderr
    assert script("table.py", *arguments).returncode == 0
    assert page.read_text() == PAGE.format(f"\n{TABLE}\n") * 2
    assert script("table.py", "--check", *arguments).returncode == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<!-- speeds:cpu -->\nProse\n", "without its pair"),
        ("<!-- speeds:cpu -->\n<!-- /speeds:gpu -->\n", "without its pair"),
        ("<!-- speeds:cpu -->\nProse\n" + PAGE.format(""), "without its pair"),
        (PAGE.format(""), "cpu.json does not hold results"),
    ],
)
def test_a_table_that_cannot_be_made(tmp_path, text, cause):
    (tmp_path / "page.md").write_text(text)
    with pytest.raises(SystemExit, match=cause):
        table.regenerate(tmp_path / "page.md", tmp_path)


@pytest.mark.parametrize("flags", [["--runs", "0"], ["--fresh", "--commit", "a", "--sluice", SLUICE]])
def test_another_file_is_not_overwritten(tmp_path, flags):
    path = tmp_path / "notes.json"
    path.write_text("[]")
    result = script("compare.py", "--results", path, *flags)
    assert (result.returncode, len(result.stderr.splitlines()), path.read_text()) == (1, 1, "[]")


def test_runs_of_two_commits_are_never_mixed(tmp_path):
    played(1).save(tmp_path / "results")

    def engines_kept(*flags):
        args = compare.parse_arguments("cpu", ["--runs=0", f"--results={tmp_path / 'results'}", *flags])
        return {
            run.engine for run in compare.open_results(args, dataclasses.replace(SETUP, commit="new")).runs
        }

    with pytest.raises(SystemExit, match="another commit, abc1234; add --fresh"):
        engines_kept()
    assert engines_kept("--fresh") == set()
    assert engines_kept("--redo=sluice") == {results.IK, results.LLAMA}


def test_a_run_on_tiny_stand_ins_without_cgroups(tmp_path, monkeypatch, capsys):
    """Its rows are one for each of the commands that time Sluice: bench, generate and batch."""
    family, shape = standin.SHAPES["qwen3-32b"]
    tiny = dataclasses.replace(shape, hidden_size=512, heads=2, kv_heads=1, intermediate_size=256, vocab=8000)
    monkeypatch.setitem(standin.SHAPES, "tiny", (family, tiny))
    standin.write("tiny", tmp_path / "dense.gguf", layers=1)
    for name in "draft", "8b":
        (tmp_path / f"{name}.gguf").symlink_to("dense.gguf")
    monkeypatch.setattr(compare, "has_cgroups", lambda: False)
    monkeypatch.setattr(cap, "warm_memory", lambda _: None)

    rows = ["pass-4", "dense-8g-drafted", "dense-8g-concurrent"]
    flags = [f"--models={tmp_path}", f"--results={tmp_path / 'cpu.json'}", f"--sluice={SLUICE}"]
    compare.main("cpu", [*rows, *flags, "--commit=abc", "--runs=1", "--threads=1"])
    saved = json.loads((tmp_path / "cpu.json").read_text())
    assert (saved["setup"]["commit"], [run["outcome"] for run in saved["runs"]]) == ("abc", ["ok"] * 3)
    printed = capsys.readouterr().out
    assert all(f"| {workloads.CPU_ROWS[name].title} | " in printed for name in rows)
    assert "Each figure is one run.\nRAM is capped by Sluice's `--budget` alone.\n" in printed


def test_the_docs_have_the_saved_results():
    pages = ("README.md", "docs/guide/performance.md", "docs/guide/performance.svg")
    result = script("table.py", "--check", *(ROOT / page for page in pages))
    assert result.returncode == 0, result.stderr
