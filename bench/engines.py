"""How each engine is started on a workload, how it is watched, and how its figures are read."""

import json
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from results import FAILED, IK, KILLED, LLAMA, SLUICE, TIMED_OUT, Run
from workloads import DECODE, FIRST_TOKEN, PREFILL, Workload, prompt

# The time that an interrupted program gets to print its timings.
GRACE_SECONDS = 20
# By a GPU budget in GiB: the MiB of llama.cpp's expert cache that bring its total to about the same, and the
# shares of the misses to try computing on the CPU, likeliest first.
LLAMA_EXPERT_CACHE = {4: (1900, (0.5, 0, 0.95)), 8: (6000, (0, 0.5, 0.95)), 12: (7500, (0, 0.5, 0.95))}


class OutOfTime(Exception):
    """A run reached its deadline, and says nothing about the engine."""


@dataclass(frozen=True)
class Trial:
    """What one run is given."""

    workload: Workload
    model: Path
    folder: Path  # an empty one, for its prompts, logs and caches
    threads: int
    seconds: float  # of decoding, at most
    token_wait: float = math.inf  # the seconds that a peer may take over one token
    deadline: float = math.inf  # by time.monotonic()
    cap: Sequence[str] = ()  # words that go before the command
    drafter: Path | None = None

    def prompt_file(self, request: int = 0) -> Path:
        path = self.folder / f"{request}.txt"
        path.write_text(prompt(self.workload.words, skip=request * self.workload.words))
        return path


@dataclass
class Output:
    stdout: bytes = b""
    stderr: str = ""
    status: int = 0
    interrupted: bool = False
    arrivals: list[float] = field(default_factory=list)  # the time of each token, which starts with a space

    @property
    def decode_rate(self) -> float | None:
        """Tokens that arrived together with the first do not count, because their time was not seen."""
        later = [arrival for arrival in self.arrivals if arrival > self.arrivals[0]]
        return len(later) / (later[-1] - self.arrivals[0]) if later else None


def read_output(pipe: int, output: Output, trial: Trial, streams: bool) -> bool:
    """Reads until the program ends or has to be interrupted. Returns whether it has to be."""
    token_deadline = time.monotonic() + trial.token_wait
    while True:
        timeout = max(min(token_deadline, trial.deadline) - time.monotonic(), 0)
        if not select.select([pipe], [], [], timeout if timeout < math.inf else None)[0]:
            if trial.deadline <= token_deadline:
                raise OutOfTime
            return True
        text, now = os.read(pipe, 1 << 16), time.monotonic()
        if not text:
            return False
        output.stdout += text
        if streams and b" " in text:
            output.arrivals += [now] * text.count(b" ")
            # The clock is checked only after a token, so that even the slowest engine gets a rate.
            if now - output.arrivals[0] >= trial.seconds:
                return True
            token_deadline = now + trial.token_wait


def run_command(command: Sequence[object], trial: Trial, streams: bool = False) -> Output:
    """Runs a command under the trial's cap and limits. If it `streams` tokens, each one is timed."""
    output = Output()
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            [*trial.cap, *map(str, command)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=trial.folder,  # ik_llama.cpp leaves a log there
            env=os.environ | {"XDG_CACHE_HOME": str(trial.folder)},  # Sluice starts with nothing learned
        ) as process,
    ):
        assert process.stdout
        try:
            output.interrupted = read_output(process.stdout.fileno(), output, trial, streams)
            if output.interrupted:
                process.send_signal(signal.SIGINT)
            process.wait(GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            output.interrupted = True
        finally:
            process.kill()
        output.status = process.wait()
        log.seek(0)
        output.stderr = log.read().decode(errors="replace")
    return output


def record_failure(output: Output, trial: Trial, run: Run) -> None:
    if output.interrupted:
        run.outcome = TIMED_OUT
    elif output.status == -signal.SIGKILL and trial.workload.cap_gib:
        run.outcome = KILLED
    else:
        run.outcome = FAILED
    run.figures.clear()
    run.note = f"status {output.status}: " + "".join(output.stderr.strip().splitlines()[-1:])


def total_decode_rate(replies: list[dict[str, Any]]) -> float:
    """Returns the tokens a second of concurrent replies, from the earliest first token to the last end."""
    counts = [len(reply["token_ids"]) - 1 for reply in replies]
    ends = [reply[FIRST_TOKEN] + n / reply[DECODE] for reply, n in zip(replies, counts, strict=True)]
    return float(sum(counts) / (max(ends) - min(reply[FIRST_TOKEN] for reply in replies)))


class Engine(ABC):
    name: str

    @abstractmethod
    def variants(self, workload: Workload) -> list[str]:
        """Returns the sets of flags that may be the engine's best, likeliest first."""

    @abstractmethod
    def measure(self, trial: Trial, run: Run) -> None:
        """Runs the trial with run.flags, and fills in the rest of `run`."""


class Sluice(Engine):
    name = SLUICE

    def __init__(self, program: Path) -> None:
        self.program = program

    def variants(self, workload: Workload) -> list[str]:
        return [""]

    def fits(self, workload: Workload, model: Path) -> bool:
        """Whether the host's free memory holds the whole model."""
        tokens = workload.words + workload.tokens
        command = [self.program, "plan", model, "--json", "--quick", "--device=cpu", f"--tokens={tokens}"]
        plan = json.loads(subprocess.check_output([*map(str, command)]))
        return bool(plan["budget"] >= plan["resident_budget"])

    def measure(self, trial: Trial, run: Run) -> None:
        work = trial.workload
        if work.requests > 1:
            output, metrics = self.run_batch(trial)
        elif work.drafter and not work.warm_up:
            output, metrics = self.run_generate(trial)
        else:
            output, metrics = self.run_bench(trial)
        if output.status != 0:
            record_failure(output, trial, run)
            return
        run.figures = {key: value for key, value in metrics.items() if isinstance(value, int | float)}
        run.note = f"{metrics['kernels']}, {metrics['io']}"

    def command(self, name: str, trial: Trial) -> list[object]:
        work = trial.workload
        values = {
            "--device": work.device,
            "--threads": trial.threads,
            "--max-tokens": work.tokens,
            "--budget": work.cap_gib and f"{work.cap_gib}G",
            "--gpu-budget": work.gpu_gib and f"{work.gpu_gib}G",
            "--link-limit": work.link_limit and f"{work.link_limit:.0f}B",
            "--mode": "auto" if trial.drafter else "baseline",
            "--drafter": trial.drafter,
            "--prefill-chunk": work.prefill_chunk,
            "--kernels": work.kernels,
        }
        flags = [f"{flag}={value}" for flag, value in values.items() if value]
        return [self.program, name, trial.model, "--raw", *flags]

    def run_bench(self, trial: Trial) -> tuple[Output, dict[str, Any]]:
        command = [*self.command("bench", trial), "--json", f"--prompt-file={trial.prompt_file()}"]
        command.append(f"--max-seconds={trial.seconds}")
        if trial.workload.warm_up:
            command.append("--warm-up")
        if not trial.workload.cap_gib:  # only the streaming limit needs an exact ceiling
            command.append("--quick")
        output = run_command(command, trial)
        if output.status != 0:
            return output, {}
        report = json.loads(output.stdout)
        return output, report | report["runs"][0]

    def run_generate(self, trial: Trial) -> tuple[Output, dict[str, Any]]:
        """Times a whole reply. A streamed model with a drafter makes too few passes within the time limit
        for a steady figure, and `bench` would then repeat the reply without the drafter."""
        metrics = trial.folder / "metrics.json"
        flags = [f"--prompt-file={trial.prompt_file()}", "--temperature=0", f"--metrics-json={metrics}"]
        output = run_command([*self.command("generate", trial), *flags], trial)
        return output, json.loads(metrics.read_text()) if output.status == 0 else {}

    def run_batch(self, trial: Trial) -> tuple[Output, dict[str, Any]]:
        files = [trial.prompt_file(request) for request in range(trial.workload.requests)]
        output = run_command([*self.command("batch", trial), *files, "--temperature=0", "--out=."], trial)
        if output.status != 0:
            return output, {}
        replies = [json.loads(file.with_suffix(".meta.json").read_text()) for file in files]
        return output, replies[0] | {DECODE: total_decode_rate(replies)}


@dataclass
class Peer(Engine):
    """llama.cpp or ik_llama.cpp."""

    name: str
    completion: list[str]  # the command that continues a raw prompt
    bench: Path | None = None  # its llama-bench
    no_mmap: str = "--no-mmap"  # its flag for reading the file whole
    version: str = ""

    def variants(self, workload: Workload) -> list[str]:
        if workload.device == "cuda":
            return self.gpu_variants(workload) if self.name == LLAMA else []
        if workload.prefill_chunk:
            if not self.bench:
                return []
            return ["-rtr 1", "-rtr 0"] if self.name == IK else ["-mmp 0"]
        if self.name == LLAMA:
            flags = "--no-repack" if workload.cap_gib else self.no_mmap
            return [f"{flags} --lazy-mode on" if workload.ngram_table else flags]
        if workload.cap_gib:
            return ["--defer-experts", "--defer-experts --prefetch-experts"]
        # A wider batch gives each expert more rows.
        return ["-rtr", "-rtr -ub 2048"] if workload.model == "moe" and workload.words > 2048 else ["-rtr"]

    def gpu_variants(self, workload: Workload) -> list[str]:
        flags = "-ngl 99 -fa on -fit off"
        if workload.gpu_gib:
            flags += f" -cmoe {self.no_mmap}"  # mapped weights are not pinned, and upload slowly
        if workload.figure == PREFILL:
            return [f"{flags} -b {workload.words} -ub {workload.words}"]
        if not workload.gpu_gib:
            return [flags]
        mib, shares = LLAMA_EXPERT_CACHE[workload.gpu_gib]
        return [f"{flags} --moe-cache-mib {mib} --moe-cache-cpu-share {share}" for share in shares]

    def measure(self, trial: Trial, run: Run) -> None:
        flags = ["-m", trial.model, "-t", trial.threads, *run.flags.split()]
        if trial.workload.prefill_chunk:
            output = self.time_passes(trial, flags, run)
        else:
            output = self.time_reply(trial, flags, run)
        if trial.workload.figure not in run.figures or (output.status != 0 and not output.interrupted):
            record_failure(output, trial, run)

    def time_reply(self, trial: Trial, flags: list[object], run: Run) -> Output:
        work = trial.workload
        context = (work.words + work.tokens) // 256 * 256 + 256
        command = [*self.completion, *flags, "-f", trial.prompt_file(), "-n", work.tokens, "-c", context]
        if work.device == "cpu":  # on a GPU, the warm-up keeps CUDA's start out of the prefill's time
            command.append("--no-warmup")
        output = run_command(command, trial, streams=True)
        if rate := output.decode_rate:
            run.figures |= {DECODE: rate, "decoded_tokens": len(output.arrivals)}
        timing = re.search(r"prompt eval time = *([\d.]+) ms / *(\d+) tokens", output.stderr)
        if timing and output.stdout and float(timing[1]) > 0:
            run.figures[PREFILL] = 1000 * int(timing[2]) / float(timing[1])
        instruction_sets = re.findall(r"\b((?:AVX|SSE|NEON|SVE|DOTPROD)\w*) = 1", output.stderr)
        run.note = " ".join(dict.fromkeys(instruction_sets))
        return output

    def time_passes(self, trial: Trial, flags: list[object], run: Run) -> Output:
        """Runs one batch in passes of a few rows, so that, as in Sluice, only the last pass has logits."""
        words, rows = trial.workload.words, trial.workload.prefill_chunk
        sizes = ["-p", words, "-n", 0, "-b", words, "-ub", rows, "-r", 1]
        output = run_command([self.bench, *flags, *sizes, "-o", "json"], trial)
        if rate := re.search(rb'"avg_ts": *([\d.]+)', output.stdout):
            run.figures[PREFILL] = float(rate[1])
        return output


def printed_by(program: str, flag: str) -> str:
    result = subprocess.run([program, flag], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return (result.stdout + result.stderr).decode(errors="replace")


def find_peer(name: str, folder: Path) -> Peer:
    # A recent llama.cpp's llama-cli only chats, and its llama-completion does what llama-cli did.
    for program in filter(None, (shutil.which(n, path=folder) for n in ("llama-completion", "llama-cli"))):
        usage = printed_by(program, "--help")
        # Both projects give their programs the same names.
        if name != (IK if "--run-time-repack" in usage else LLAMA):
            continue
        command = [program, "--temp", "0", "--ignore-eos", "--no-display-prompt", "--simple-io"]
        if name == LLAMA:
            command.append("-no-cnv")
        bench = folder / "llama-bench"
        version = re.search(r"^version: (.+)", printed_by(program, "--version"), re.M)
        return Peer(
            name,
            command,
            bench=bench if bench.exists() else None,
            no_mmap="-lm none" if "--load-mode" in usage else "--no-mmap",
            version=version[1] if version else "",
        )
    raise SystemExit(f"{folder} has no llama-completion or llama-cli of {name}; name its bin folder")


def python_peer() -> Peer:
    """Returns llama.cpp as the llama-cpp-python package holds it."""
    script = Path(__file__).with_name("llama_python.py")
    return Peer(LLAMA, [sys.executable, str(script)], version="in llama-cpp-python")
