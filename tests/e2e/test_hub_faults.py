"""Downloads that go wrong. The command says why, no damaged file can be used, and the next one works."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from generation import sanitized
from harness import failure, run
from mock_hub import OFFLINE, PULL, REPO, MockHub, files_in, pull

WEIGHTS = random.Random(0).randbytes(3000)
SHARDS = [f"model-0000{i}-of-00002.safetensors" for i in (1, 2)]
INDEX = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
OLD = {"config.json": b"{}", "model.safetensors.index.json": INDEX, SHARDS[0]: WEIGHTS, SHARDS[1]: b"old"}
NEW = OLD | {"config.json": b'{"new": 1}', SHARDS[1]: WEIGHTS[::-1]}


@pytest.fixture
def hub(empty_hub):
    empty_hub.files = {"m.gguf": WEIGHTS}
    return empty_hub


def usable_files():
    """Returns the files that an offline run would load, or None."""
    result = run(*PULL, REPO, env=OFFLINE)
    return files_in(Path(result.stdout.decode().rstrip("\n"))) if result.returncode == 0 else None


def assert_recovers(hub, old=None):
    """However a pull of a checkpoint ended, the cache holds no damaged file and the next pull works."""
    assert usable_files() in (old, hub.files)
    contents = {hub.etag(name, content): content for name, content in (*OLD.items(), *NEW.items())}
    for blob in hub.folder.glob("blobs/*"):
        assert blob.suffix == ".incomplete" or blob.read_bytes() == contents[blob.name]
    assert files_in(pull()) == hub.files


# Wrong answers


def endless(start, piece, pause=0):
    def fault(handler, _):
        handler.close_connection = True
        handler.wfile.write(start)
        while not handler.server.mock.closing.wait(pause):
            handler.wfile.write(piece)

    return fault


def raw(text):
    def fault(handler, _):
        handler.close_connection = True
        handler.wfile.write(text)

    return fault


def answer(*arguments, **options):
    return lambda handler, _: handler.answer(*arguments, **options)


OK, MOVED = b"HTTP/1.1 200 OK\r\n", b"HTTP/1.1 302 Found\r\nLocation: /\r\n"
FATAL = {
    "an endless body": (endless(OK + b"\r\n", bytes(4096)), "sent more of m.gguf"),
    "endless headers": (endless(OK, b"A: b\r\n" * 500), "bytes of headers"),
    "endless interim answers": (endless(b"", b"HTTP/1.1 102 Soon\r\n\r\n" * 100), "bytes of headers"),
    "an endless redirect": (endless(MOVED + b"\r\n", bytes(4096)), "bytes of headers and redirects"),
    "a redirect to nowhere": (answer(302), "HTTP 302"),
    "no content": (answer(204), "HTTP 204"),
    "not modified": (answer(304), "HTTP 304"),
    "a bad request": (answer(400, body=WEIGHTS), "HTTP 400"),
    "storage that refuses": (answer(403), "to a host that refuses it (HTTP 403)"),
    "a day's wait": (answer(429, {"Retry-After": 86400}), "HTTP 429"),
}
TRANSIENT = {
    "nothing": raw(b""),
    "no HTTP": raw(b"SSH-2.0\r\n"),
    "half the headers": raw(OK + b"Content-Le"),
    "a broken chunk": raw(OK + b"Transfer-Encoding: chunked\r\n\r\n5\r\nabcdeXYZ\r\n"),
    "too little": answer(200, body=WEIGHTS[:100]),
    "a huge length": answer(200, {"Content-Length": 2**62}, WEIGHTS[:100], cut=100),
    "a negative length": answer(200, {"Content-Length": -5}, WEIGHTS[:100], cut=100),
    "a part with no range": answer(206, body=WEIGHTS[100:]),
    "a range past the end": answer(206, {"Content-Range": f"bytes {2**64}-/1"}, WEIGHTS),
    "other bytes than the range says": answer(206, {"Content-Range": "bytes 0-2999/3000"}, WEIGHTS[::-1]),
    "a failure with the right body": answer(500, body=WEIGHTS),
}


@pytest.mark.parametrize(("fault", "named"), FATAL.values(), ids=FATAL)
def test_a_fatal_response_ends_the_download(hub, fault, named):
    hub.faults = [fault]
    assert named in failure(*PULL, REPO, timeout=20)
    assert run(*PULL, REPO, env=OFFLINE).returncode == 1
    assert pull().read_bytes() == WEIGHTS


@pytest.mark.parametrize("fault", TRANSIENT.values(), ids=TRANSIENT)
def test_a_transient_fault_is_retried(hub, fault):
    hub.faults = [fault]
    assert pull().read_bytes() == WEIGHTS
    assert len(hub.ranges()) > 1


@pytest.mark.parametrize(
    ("headers", "named"),
    [
        ({"X-Linked-Size": 0}, "does not match"),
        ({"X-Linked-Size": 2999}, "sent more"),
        ({"X-Linked-Size": -1}, "no valid size"),
        ({"X-Linked-Size": 2**64}, "no valid size"),
        ({"X-Linked-ETag": "a" * 64}, "does not match"),
        ({"X-Linked-ETag": "a" * 4000}, "no valid hash"),
        ({"X-Repo-Commit": None}, "no valid commit"),
    ],
)
def test_a_wrong_description_does_not_harm_the_cached_file(hub, headers, named):
    path = pull()
    hub.headers = {"X-Repo-Commit": "b" * 40} | headers
    assert named in failure(*PULL, REPO)
    assert (pull(env=OFFLINE), path.read_bytes()) == (path, WEIGHTS)


def test_listings_and_small_files_are_bounded(hub):
    hub.intrusions = {0: endless(OK + b"\r\n", bytes(1 << 16))}
    assert "list of files is over" in failure(*PULL, REPO)
    hub.listing = json.dumps({"siblings": [{"rfilename": f"{n:05}.gguf"} for n in range(20_001)]}).encode()
    assert "over 20000 model files" in failure(*PULL, REPO)
    hub.listing, hub.files, hub.headers = None, OLD, {"X-Linked-Size": 129 << 20}
    assert "config.json of org/repo is over 128 MiB" in failure(*PULL, REPO)


def test_a_listing_that_trickles_is_retried(hub):
    hub.intrusions = {0: endless(OK + b"\r\n", b" ", pause=0.1)}
    assert pull(env={"HF_HUB_ETAG_TIMEOUT": "1"}, timeout=20).read_bytes() == WEIGHTS


@pytest.mark.parametrize("header", [{"Retry-After": 1}, {"RateLimit": '"resolvers";r=0;t=1'}])
def test_a_rate_limit_is_waited_out(hub, header):
    hub.faults, start = [answer(429, header)], time.monotonic()
    result = run(*PULL, REPO)
    assert (result.returncode, b"asks for a wait of 1 s" in result.stderr) == (0, True)
    assert time.monotonic() - start > 1


def test_a_file_over_50_gb_comes_in_ranges(hub):
    edge, partial = 50 * 10**9, hub.folder / "blobs" / f"{hub.etag('m.gguf')}.incomplete"
    partial.parent.mkdir(parents=True)
    with partial.open("wb") as file:
        file.truncate(edge - 10)
    hub.headers = {"X-Linked-Size": edge + 20}
    hub.faults = [answer(206, {"Content-Range": f"bytes {edge - 10}-{edge - 1}/*"}, bytes(10)), answer(404)]
    failure(*PULL, REPO)
    partial.unlink()
    assert hub.ranges() == [f"bytes={edge - 10}-{edge - 1}", f"bytes={edge}-{edge + 19}"]


def test_wrong_answers_at_random_moments(hub):
    """Set SLUICE_HUB_ROUNDS for more rounds."""
    faults, endings = [*TRANSIENT.values(), *(fault for fault, _ in FATAL.values())], Counter()
    for seed in range(int(os.environ.get("SLUICE_HUB_ROUNDS", 8))):
        rng = random.Random(seed)
        shutil.rmtree(hub.cache, ignore_errors=True)
        hub.files, hub.direct = OLD, rng.random() < 0.3
        old = files_in(pull()) if rng.random() < 0.5 else None
        hub.files = NEW
        hub.requests.clear()
        hub.intrusions = planned = {rng.randrange(16): rng.choice(faults) for _ in range(rng.randint(1, 4))}
        count, result = len(planned), run(*PULL, REPO, timeout=60)
        assert (result.returncode, len(result.stderr.splitlines())) in ((0, 0), (1, 1)), (seed, result)
        endings.update({"faults": count - len(planned), "failed": result.returncode, "pulls": 1})
        planned.clear()
        assert_recovers(hub, old)
    print(dict(endings))
    assert 0 < endings["failed"] < endings["pulls"]


# Names and the token


@pytest.mark.parametrize(
    "name", ["/m.gguf", "../m.gguf", "a/../../m.gguf", "a//m.gguf", "..\\m.gguf", "m\0.gguf", "a\n../m.gguf"]
)
def test_names_that_could_leave_the_snapshot_are_skipped(hub, name):
    hub.files = {name: b"x"}
    assert "neither GGUF files nor safetensors" in failure(*PULL, REPO)
    hub.files = OLD | {"model.safetensors.index.json": json.dumps({"weight_map": {"t": name}}).encode()}
    for command in PULL, ["plan"]:
        assert "not in its folder" in failure(*command, REPO)


def test_what_the_cache_records_cannot_lead_out_of_it(hub, tmp_path):
    path = pull()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/m.gguf").write_bytes(WEIGHTS)
    outside = os.path.relpath(tmp_path / "elsewhere", path.parent.parent)
    for name, text in ("refs/main", outside), (f".sluice/{hub.commit}", f"../{outside}/m.gguf"):
        (hub.folder / name).write_text(text)
        assert "unset HF_HUB_OFFLINE" in failure(*PULL, REPO, env=OFFLINE)
        assert pull() == path


@pytest.fixture
def other(hub):
    with contextlib.closing(MockHub()) as second:
        second.files = hub.files
        yield second


@pytest.mark.parametrize("moment", [0, 1, 2], ids=["listing", "description", "bytes"])
def test_the_token_does_not_follow_a_redirect_to_another_hub(hub, other, moment):
    disguised = other.url.replace("//", f"//{hub.url.removeprefix('http://')}@")
    for target in other.url, other.url.removeprefix("http:"), disguised:
        shutil.rmtree(hub.cache, ignore_errors=True)
        for mock in hub, other:
            mock.requests.clear()
        hub.intrusions = {moment: lambda h, _, to=target: h.answer(307, {"Location": to + h.path})}
        assert pull(env={"HF_TOKEN": "hf_test"}).read_bytes() == WEIGHTS
        assert hub.requests[moment].authorization == "Bearer hf_test"
        assert other.requests
        assert not any("Bearer" in (request.authorization or "") for request in other.requests)


def test_a_listing_s_next_page_is_never_asked_for(hub, other):
    """The hub does not paginate this listing, so a Link header must not be followed."""
    link = {"Link": f'<{other.url}/api/models/{REPO}/revision/main>; rel="next"'}
    hub.intrusions = {0: answer(200, link, b'{"siblings": [{"rfilename": "m.gguf"}]}')}
    pull(env={"HF_TOKEN": "hf_test"})
    assert not other.requests


def test_the_implicit_token_can_be_disabled(hub):
    pull(env={"HF_TOKEN": "hf_test", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"})
    assert {request.authorization for request in hub.requests} == {None}


# The disk


@pytest.fixture(scope="module")
def preload(tmp_path_factory):
    if sys.platform != "linux" or sanitized():
        pytest.skip("needs to preload a library")
    library, source = tmp_path_factory.mktemp("disk") / "disk.so", Path(__file__).with_name("failing_disk.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", source, "-o", library], check=True
    )
    return {"LD_PRELOAD": str(library)}


@pytest.mark.parametrize("old", [None, OLD], ids=["first", "update"])
@pytest.mark.parametrize("fault", ["KILL_AT", "FULL_AT"])
def test_a_fault_at_each_change_to_the_disk(hub, preload, tmp_path, fault, old):
    before = tmp_path / "before"
    before.mkdir()
    if old:
        hub.files = old
        pull(env={"HF_HUB_CACHE": str(before)})
    hub.files = NEW
    for nth in itertools.count(1):
        shutil.rmtree(hub.cache, ignore_errors=True)
        shutil.copytree(before, hub.cache, symlinks=True)
        result = run(*PULL, REPO, env=preload | {fault: str(nth)})
        if result.returncode == 0:
            break
        if fault == "KILL_AT":
            assert result.returncode == -signal.SIGKILL
        else:
            [line] = result.stderr.decode().splitlines()
            assert (result.returncode, "No space left on device; make room" in line) == (1, True), line
        assert_recovers(hub, old)
    print(f"{nth - 1} faults")
    assert nth > 20


def test_without_locks_two_downloads_do_not_share_a_file(hub, preload):
    """One download's wrong bytes must not reach the file that the other has verified."""
    env = preload | {"NO_LOCKS": "1"}

    def let_another_finish(handler, name):
        pull(env=env)
        handler.send_content(name, WEIGHTS[::-1])

    hub.faults = [let_another_finish, lambda handler, name: handler.send_content(name), answer(404)]
    failure(*PULL, REPO, env=env)
    assert pull(env=OFFLINE).read_bytes() == WEIGHTS
    assert [blob for blob in files_in(hub.folder / "blobs").values() if blob] == [WEIGHTS]
