"""The speeds behind the page's "Will it fit": a disturbed measurement is never kept or shown."""

import os
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from browser import chromium
from serving import COMPLETIONS, KEY, own_home, serve
from test_plan import busy_core, on_one_core


@pytest.fixture
def server(tiny, tmp_path):
    with serve(tiny, "--budget", "1G", "--no-disk-cache", env=own_home(tmp_path), admin=True) as running:
        yield running
    assert not list(tmp_path.rglob("speeds-*"))


def assert_not_measured(plan, reason):
    assert plan["speed"] is None
    assert reason in plan["speed_unknown"]
    low, high = plan["typical_speed"]["decode_tok_s_range"]
    assert 0 < low < plan["typical_speed"]["decode_tok_s"] < high


def crowd(server):
    """The server's threads share one core with a rival. Later threads inherit that."""
    for thread in os.listdir(f"/proc/{server.process.pid}/task"):
        on_one_core(int(thread))
    return busy_core()


def test_a_measurement_beside_other_programs_is_dropped(server, tiny):
    with crowd(server):
        for _ in range(2):
            assert_not_measured(server.reply("/admin/plan", {"model": str(tiny)}), "too busy to measure")


def test_a_measurement_that_the_engine_interrupts_is_dropped(server, tiny):
    """The requests are short, so the engine is idle most of the time, and probably when measuring starts."""
    with ThreadPoolExecutor() as pool:
        plan = pool.submit(server.reply, "/admin/plan", {"model": str(tiny)})
        while not wait([plan], timeout=0.1).done:
            server.reply(COMPLETIONS, {"prompt": [5, 70], "max_tokens": 1})
    assert_not_measured(plan.result(), "while the server works")


def test_the_page_says_whose_speed_it_shows(server, tiny, tmp_path):
    with chromium(tmp_path) as page, crowd(server):
        page.go(f"{server.url}/web/base.css")
        page.run("(key) => sessionStorage.setItem('sluice.key', key)", KEY)
        page.open(f"{server.url}/#models")
        page.fill("#model-name", str(tiny))
        page.press("Enter")
        note = page.wait("#fit-note", "a typical CPU, not this one")
        for words in "too busy to measure", "The budget holds", "would gain nothing":
            assert words in note
        assert " to " in page.wait("#fit-speed dd.hint")
        assert page.problems == []
