"""The expert cache on real models' routing."""

import runpy

import pytest
from harness import BUILD, ROOT, data

routing = runpy.run_path(ROOT / "bench/routing.py")
TRACES = ["qwen", "gemma", "gptoss", "trace_kimi_300", "trace_olmoe_299"]


@pytest.mark.parametrize("name", TRACES)
def test_hits_lie_between_lru_and_the_optimum(name):
    [path] = data("routing-traces").glob(f"*/{name}.*")
    trace = routing["read_trace"](path)
    for share in routing["SHARES"]:
        lru, ours, optimum = routing["hit_rates"](trace, share, BUILD / "tests/replay_routing")
        assert max(lru - 0.01, 0.2) < ours <= optimum
