"""bench/soak.py, for a few seconds, or for SLUICE_SOAK_MINUTES."""

import importlib
import os
import subprocess
import sys

import pytest
from generation import sanitized
from harness import ROOT, SLUICE

sys.path.append(str(ROOT / "bench"))
soak = importlib.import_module("soak")


@pytest.mark.parametrize(
    ("slopes", "found"),
    [((0, 0, 0), []), ((0.1, 0, 0), ["memory"]), ((0, 0.1, 0), ["descriptors"]), ((0, 0, 0.1), ["threads"])],
)
def test_growth_is_told_from_warming_up(slopes, found):
    warming = [min(n, 15) + 3 * (n % 4 == 0) for n in range(60)]
    samples = [soak.Sample(*(int(level + n * slope) for slope in slopes)) for n, level in enumerate(warming)]
    assert [line.split()[0] for line in soak.growth(samples, 1)] == found


def test_a_drafter_that_comes_and_goes_is_no_growth():
    samples = [soak.Sample(40, 10, 4)] * 55 + [soak.Sample(45, 12, 8)] * 5
    assert soak.growth(samples, 1) == []


def test_a_soak(saved, near_copy):
    if sanitized():
        pytest.skip("sanitizers take memory of their own")
    minutes = os.environ.get("SLUICE_SOAK_MINUTES")
    # Four samples cannot tell a leak from a drafter that `auto` has just loaded.
    brief = ["--minutes", "0.05", "--rounds", "4", "--slack", "64", "--max-draft", "3"]
    length = ["--minutes", minutes] if minutes else brief
    models = [saved("qwen3_moe"), "--drafter", near_copy("qwen3_moe")]
    subprocess.run([sys.executable, ROOT / "bench/soak.py", *models, "--sluice", SLUICE, *length], check=True)
