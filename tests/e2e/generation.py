"""Runs `sluice generate` and `sluice plan`, and reads back what they wrote."""

import contextlib
import functools
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from harness import SLUICE, data, output, run

# Varied tokens, the same on every run, and never a random model's end of text.
SAMPLED = ("--temperature", 1.5, "--top-k", 40, "--seed", 7)
# Unless a test says otherwise. Tests run side by side, and on tiny models a second thread mostly spins.
ONE_THREAD = ("--threads", 1)


@dataclass
class Generation:
    text: str
    stderr: str
    metrics: dict
    logits: np.ndarray

    @property
    def prompt(self):
        return self.metrics["prompt_token_ids"]

    @property
    def tokens(self):
        return self.metrics["token_ids"]


def generate(model, *flags, ceilings=False, status=0, **options):
    """Measuring the machine's ceilings adds half to a run's time, so it is done only when asked for."""
    with tempfile.TemporaryDirectory() as folder:
        logits, metrics = Path(folder) / "logits", Path(folder) / "metrics"
        result = run(
            "generate",
            model,
            *ONE_THREAD,
            *flags,
            *([] if ceilings else ["--no-ceilings"]),
            "--logits-out",
            logits,
            "--metrics-json",
            metrics,
            **options,
        )
        assert result.returncode == status, result.stderr.decode(errors="replace")
        figures = json.loads(metrics.read_text())
        rows = np.fromfile(logits, np.float32).reshape(len(figures["token_ids"]), -1)
    return Generation(result.stdout.decode(), result.stderr.decode(), figures, rows)


def plan(model, *flags):
    return json.loads(output("plan", model, "--json", "--quick", *ONE_THREAD, *flags))


def smallest_budget(model, tokens, *flags):
    """The flags for a run of that many tokens with not a byte to spare."""
    return (*flags, "--budget", f"{plan(model, '--tokens', tokens, *flags)['smallest_budget']}B")


@contextlib.contextmanager
def started(*arguments, **options):
    """A process that does not outlive the block."""
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([SLUICE, *map(str, arguments)], **streams | options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def in_mid_run(model, *flags):
    """A generation that has begun and cannot end until its standard output is read: logits fill that pipe."""
    endless = ("--raw", "--prompt", "the gate", *SAMPLED, "--max-tokens", 900, "--logits-out", "/dev/stdout")
    with started("generate", model, *ONE_THREAD, *endless, *flags, bufsize=0) as process:
        assert process.stdout.read(1), process.stderr.read()
        yield process


@functools.cache
def sanitized():
    """Sanitizers take memory that no budget knows of."""
    program = SLUICE.read_bytes()
    return b"__asan_init" in program or b"__tsan_init" in program


def shared_prompts():
    return [
        json.loads(line)["turns"][0]
        for path in sorted(data("prompts").glob("*.jsonl"))
        for line in path.read_text(encoding="utf-8").splitlines()
    ]
