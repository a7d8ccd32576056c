"""The speculation controller on recorded pass times. Nothing here is timed."""

import importlib
import sys

import pytest
from harness import BUILD, ROOT

sys.path.append(str(ROOT / "bench"))
replay_passes = importlib.import_module("replay_passes")
RECORDINGS = replay_passes.load(ROOT / "bench/passes.json")


@pytest.mark.parametrize("case", ["dense", "moe-0.3", "moe-0.75", "moe-0.95", "resident"])
def test_auto_is_near_the_best_pinned_size_and_never_far_below_plain(case):
    speeds = replay_passes.replay(BUILD / "tests/replay_speculation", RECORDINGS[case])
    for auto in (speeds.first, speeds.later):
        assert auto >= 0.95 * speeds.best
        assert auto >= 0.97 * speeds.plain
