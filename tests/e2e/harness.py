"""Running the program, and finding the data that tests need."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("SLUICE_BUILD", ROOT / "build")).resolve()
SLUICE = BUILD / "sluice"


def run(*arguments, stdin=b"", env=None, timeout=600):
    return subprocess.run(
        [SLUICE, *map(str, arguments)],
        input=stdin.encode() if isinstance(stdin, str) else stdin,
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=timeout,
        check=False,
    )


def output(*arguments, **options):
    """The standard output of a run that must succeed."""
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode()


def failure(*arguments, status=1, **options):
    """The one line that a run which must fail prints."""
    result = run(*arguments, **options)
    lines = result.stderr.decode(errors="replace").splitlines()
    assert (result.returncode, len(lines)) == (status, 1), (result.returncode, lines)
    return lines[0]


def data(name):
    """A path in the folder of third-party test data. Skips the test when there is none."""
    folder = os.environ.get("SLUICE_TEST_DATA")
    if not folder:
        pytest.skip("SLUICE_TEST_DATA is not set")
    return Path(folder) / name


def hub_model(repo, patterns=("*.json", "*.safetensors", "*.jinja", "*.txt")):
    """The folder of a real model, fetched by the official client. Skips the test when the hub refuses."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns)))
    except OSError as error:
        pytest.skip(f"{repo} is not available: {type(error).__name__}")
