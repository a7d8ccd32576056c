"""Whatever CUDAARCHS says, the GPU's image has code for every GPU from Turing on."""

import re
import subprocess

import pytest
from harness import ROOT

# What the nvcc of CUDA 12.8 lists, in no order, and the GPU of the machine that builds.
KNOWN, PRESENT = "50;61;70;75;80;86;89;90;100;120;101", "89"


def configure(tmp_path, wanted, known=KNOWN):
    script = tmp_path / "script.cmake"
    script.write_text(
        f"cmake_minimum_required(VERSION 3.19)\ninclude({ROOT}/cmake/gencode.cmake)\n"
        f'gencode_flags(flags "{wanted}" "{known}" "{PRESENT}")\nmessage("${{flags}}")\n'
    )
    return subprocess.run(["cmake", "-P", script], capture_output=True, text=True, check=False)


def targets(result):
    """The generations that get machine code, and those that get PTX."""
    assert result.returncode == 0, result.stderr
    flags = [
        re.fullmatch(r"-gencode=arch=compute_(\w+),code=(sm|compute)_\1", flag)
        for flag in result.stderr.strip().split(";")
    ]
    return tuple(" ".join(flag[1] for flag in flags if flag[2] == form) for form in ("sm", "compute"))


@pytest.mark.parametrize(
    ("wanted", "machine_code", "ptx"),
    [
        ("75;80;90;120", "75 80 90 120", "75 80 90 120"),
        ("86-real", "86", "75"),
        ("90-virtual", "", "75 90"),
        ("61;86-real;90a;86", "86 90a", "75 90a 86"),
        ("native", "89", "75 89"),
        ("all", "75 80 86 89 90 100 101 120", "75 80 86 89 90 100 101 120"),
        ("all-major", "75 80 90 100 120", "75 80 90 100 120"),
        ("OFF", "", "75"),
        ("", "", "75"),
    ],
)
def test_cmake_s_spellings(tmp_path, wanted, machine_code, ptx):
    assert targets(configure(tmp_path, wanted)) == (machine_code, ptx)


def test_a_gpu_that_is_newer_than_nvcc_gets_the_latest_ptx(tmp_path):
    assert targets(configure(tmp_path, "120", known="75;90;80")) == ("", "75 90")


@pytest.mark.parametrize("wanted", ["8.6", "sm_86", "75 80", "native;90"])
def test_other_spellings_are_refused(tmp_path, wanted):
    result = configure(tmp_path, wanted)
    assert result.returncode != 0
    assert "is no CUDA architecture" in result.stderr
