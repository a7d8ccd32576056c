"""`sluice doctor`, on this machine and on ones that are made to lack something."""

import ctypes
import errno
import json
import os
import re
import shutil
import struct
import subprocess
import tempfile

import pytest
from harness import BUILD, SLUICE, failure, output
from test_plan import busy_core, on_one_core

pytestmark = pytest.mark.usefixtures("empty_hub")


def checks(*flags, program=SLUICE, before=None, **environment):
    command = [program, "doctor", "--json", "--quick", *map(str, flags)]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, check=True, preexec_fn=before
    )
    report = json.loads(result.stdout)
    assert not result.stderr
    assert all(check["ok"] == (check["advice"] is None) for check in report["checks"])
    assert report["ok"] == all(check["ok"] for check in report["checks"])
    return {check["name"]: check for check in report["checks"]}


def test_the_findings_agree_with_a_run(scripted_model, tmp_path):
    found = checks(scripted_model)
    run = json.loads(output("bench", scripted_model, "--quick", "--json", "--max-tokens", 1))
    assert (found["cpu"]["figure"], run["kernels"] in found["cpu"]["summary"]) == (run["threads"], True)
    assert found["io_uring"]["ok"] == run["io"].startswith("uring")
    assert ("has none" in found["direct_io"]["summary"]) == run["io"].endswith("buffered")
    assert found["disk"]["figure"] > 0
    assert "model.safetensors" in found["disk"]["summary"]
    assert 0 < found["memory"]["figure"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert found["space"]["figure"] == pytest.approx(shutil.disk_usage(tmp_path).free, rel=0.5)
    assert not list(tmp_path.rglob("speeds-*"))


def test_crowded_speeds_are_not_saved(scripted_model, tmp_path):
    with busy_core():
        table = subprocess.check_output([SLUICE, "doctor", scripted_model], preexec_fn=on_one_core, text=True)
    assert "other programs are using these cores" in table
    assert not list(tmp_path.rglob("speeds-*"))


def test_the_table_counts_what_to_change():
    table = output("doctor", "--quick", "--threads", os.cpu_count() + 1)
    assert re.search(r"^CHANGE +cpu .*\n +-> .*--threads", table, re.M)
    assert re.search(rf"^{table.count('CHANGE')} things? (is|are) worth changing", table, re.M)


def forbid_io_uring():
    """As Docker's default profile does."""
    io_uring_setup, no_new_privileges, seccomp = 425, 38, 22
    steps = [
        (0x20, 0, 0, 0),
        (0x15, 0, 1, io_uring_setup),
        (6, 0, 0, 0x50000 | errno.EPERM),
        (6, 0, 0, 0x7FFF0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(seccomp, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def test_without_io_uring(scripted_model):
    found = checks(scripted_model, before=forbid_io_uring)
    assert re.search(
        "not permitted.*seccomp|build.*liburing", "{summary} {advice}".format(**found["io_uring"])
    )
    assert found["disk"]["figure"] > 0


def test_places_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file/folder")
    found = checks(TMPDIR=nowhere, HF_HOME=nowhere, XDG_CACHE_HOME=nowhere)
    for topic, variable in {"disk": "TMPDIR", "space": "HF_HOME", "cache": "XDG_CACHE_HOME"}.items():
        assert nowhere in found[topic]["summary"]
        assert variable in found[topic]["advice"]


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no folder in memory")
def test_a_cache_in_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert "is in memory" in checks(XDG_CACHE_HOME=folder)["cache"]["summary"]


@pytest.mark.skipif(not (BUILD / "sluice-emulated").exists(), reason="there is no emulator on this CPU")
def test_a_gpu(scripted_model):
    program = BUILD / "sluice-emulated"
    gpu = checks(scripted_model, program=program)["gpu"]
    assert "compute capability" in gpu["summary"]
    command = [program, "plan", scripted_model, "--device", "cuda", "--json"]
    result = subprocess.run(command, capture_output=True, check=True)
    plan = json.loads(result.stdout)
    assert 0.8 * gpu["figure"] < plan["budget"] <= gpu["figure"]
    assert plan["measured"]
    assert 0 < plan["decode_tok_s_range"][0] < plan["decode_tok_s"] < plan["decode_tok_s_range"][1]
    assert plan["prefill_tok_s"] > 0


@pytest.mark.skipif(not (BUILD / "sluice-emulated").exists(), reason="there is no emulator on this CPU")
def test_a_slow_link_sets_a_gpu_s_pace(saved):
    def plan(*flags):
        command = [BUILD / "sluice-emulated", "plan", saved("dense-large", "BF16"), "--device=cuda", "--json"]
        return json.loads(
            subprocess.check_output([*command, *flags], env=os.environ | {"EMULATED_GPU_LINK": "50000000"})
        )

    figures = plan(f"--gpu-budget={plan('--quick')['smallest_budget']}B", "--budget=1G")
    assert figures["streamed_bytes"] == figures["host_kept"] > figures["decode_bytes_read_per_token"] == 0
    assert figures["decode_read_s"] > 0.9 * figures["streamed_bytes"] / 50e6
    assert figures["decode_tok_s"] <= 1.001 / figures["decode_read_s"]


def test_a_model_that_is_not_there():
    assert "absent.gguf" in failure("doctor", "absent.gguf", "--json")
