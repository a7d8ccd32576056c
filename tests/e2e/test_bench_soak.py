"""bench/soak.py: its rule on made-up series, then short runs of a server with and without a leak.

SLUICE_SOAK_MINUTES makes the run without a leak a full one.
"""

import importlib
import os
import random
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from generation import sanitized
from harness import ROOT, SLUICE

sys.path.append(str(ROOT / "bench"))
soak = importlib.import_module("soak")

SEEDS = range(1000)
# The lengths of the two series in a full run.
UNLOADED, LOADED = 16, 30
FLAT = [soak.Sample(14, 5, 4)] * UNLOADED


def series(seed, length, noise, trend=lambda _: 0):
    """`trend` maps the share of the run that has passed to MiB."""
    rng = random.Random(seed)
    return [30 + trend(n / (length - 1)) + rng.gauss(0, noise) for n in range(length)]


def leak(start, total):
    return lambda share: total * max(share - start, 0) / (1 - start)


def cache(full_at, size):
    return lambda share: size * min(share / full_at, 1)


def alarms(length, noise, trend, allow_step=False):
    """The share of the seeds whose series has grown."""
    return sum(soak.has_grown(series(s, length, noise, trend), 1, allow_step) for s in SEEDS) / len(SEEDS)


def leaked(unloaded, loaded):
    return [(line.split()[0], line.split()[-1]) for line in soak.find_leaks(unloaded, loaded, 1)]


@pytest.mark.parametrize("start", [0, 0.5, 0.8, 0.9, 0.99])
def test_a_leak_is_found_whenever_it_starts(start):
    assert alarms(UNLOADED, 0.1, leak(start, 4)) == 1


@pytest.mark.parametrize("start", [0, 0.5, 0.8, 0.9])
def test_a_leak_of_several_steps_is_found_where_one_step_is_allowed(start):
    assert alarms(LOADED, 0.2, leak(start, 8), allow_step=True) == 1


def test_a_slow_leak_is_found_in_noise_that_hides_each_sample():
    assert alarms(60, 1, leak(0, 6)) > 0.95


@pytest.mark.parametrize(("length", "allow_step"), [(UNLOADED, False), (LOADED, True)])
@pytest.mark.parametrize("trend", [cache(0.1, 0), cache(0.1, 20), cache(0.3, 20), cache(0.45, 20)])
def test_a_cache_that_levels_off_is_no_leak(length, allow_step, trend):
    assert alarms(length, 0.2, trend, allow_step) == 0


@pytest.mark.parametrize("noise", [1, 10])
def test_noise_far_above_the_slack_is_seldom_taken_for_a_leak(noise):
    assert alarms(60, noise, lambda _: 0) < 0.01
    assert alarms(LOADED, noise, lambda _: 0, allow_step=True) == 0


@pytest.mark.parametrize("field", [None, *soak.Sample._fields])
def test_growth_is_told_from_warming_up(field):
    warming = [min(n, 15) + 3 * (n % 4 == 0) for n in range(60)]
    samples = [
        soak.Sample(*(level + n // 10 if name == field else level for name in soak.Sample._fields))
        for n, level in enumerate(warming)
    ]
    assert leaked(samples, FLAT) == ([(field, "unloaded")] if field else [])


@pytest.mark.parametrize(("field", "value"), [("memory_mib", 15.1), ("descriptors", 6), ("threads", 5)])
def test_one_loss_in_the_last_round_is_a_leak(field, value):
    assert leaked([*FLAT, FLAT[0]._replace(**{field: value})], FLAT) == [(field, "unloaded")]


@pytest.mark.parametrize("field", soak.Sample._fields)
def test_a_late_leak_that_an_unload_would_wipe(field):
    late = [FLAT[0]._replace(**{field: getattr(FLAT[0], field) + 2 * n}) for n in (1, 2)]
    assert leaked(FLAT, FLAT + late) == [(field, "loaded")]


@pytest.mark.parametrize("awake", [range(29, 30), range(25, 30), range(18, 30), [12, 13, 22, 23, 28, 29]])
def test_a_drafter_that_comes_and_goes_is_no_leak(awake):
    loaded = [soak.Sample(45, 12, 8) if n in awake else soak.Sample(40, 10, 4) for n in range(LOADED)]
    assert leaked(FLAT, loaded) == []


# So few samples say little of the noise, which the slack makes up for.
SHORT_ROUNDS = 16
SHORT = ["--rounds", SHORT_ROUNDS, "--minutes", 0.02, "--rate", 160, "--slack", 4, "--max-draft", 3]


@pytest.fixture
def models(saved, near_copy):
    if sys.platform != "linux" or sanitized():
        pytest.skip("needs /proc, and sanitizers take memory of their own")
    return [saved("qwen3_moe"), "--drafter", near_copy("qwen3_moe")]


def test_a_sound_server_passes(models):
    minutes = os.environ.get("SLUICE_SOAK_MINUTES")
    flags = [*models, "--sluice", SLUICE, *(["--minutes", minutes] if minutes else SHORT)]
    subprocess.run([sys.executable, ROOT / "bench/soak.py", *map(str, flags)], check=True)


def test_a_server_that_leaks_in_the_last_eighth_fails(models, tmp_path, monkeypatch):
    library, trigger, program = tmp_path / "leak.so", tmp_path / "trigger", tmp_path / "sluice"
    source = Path(__file__).with_name("leaky_server.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-pthread", "-Wall", "-Wextra", "-Werror", source, "-o", library],
        check=True,
    )
    command = shlex.join(["env", f"LD_PRELOAD={library}", f"LEAK_TRIGGER={trigger}", str(SLUICE)])
    program.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    program.chmod(0o755)

    # The leak starts with a round and not at a time, so the machine's speed cannot move it.
    run_round = soak.Soak.run_round

    def run_round_or_leak(self, number, *arguments):
        if number == SHORT_ROUNDS - 1:
            trigger.touch()
        run_round(self, number, *arguments)

    monkeypatch.setattr(soak.Soak, "run_round", run_round_or_leak)
    with pytest.raises(SystemExit) as failure:
        soak.main([*map(str, [*models, "--sluice", program, *SHORT, "--settle", 0.2])])
    found = re.findall(r"(\w+) grew from \S+ to \S+ with the model (\w+)", str(failure.value))
    assert found == [(field, state) for state in ("unloaded", "loaded") for field in soak.Sample._fields]
