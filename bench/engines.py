"""How each engine is started on a workload, and how its figures are read."""

import importlib.util
import json
import re
import shutil
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from results import FAILED, KILLED, TIMED_OUT, Run
from watch import Watched, watch
from workloads import Workload

SLUICE, IK, LLAMA = "sluice", "ik_llama.cpp", "llama.cpp"


@dataclass(frozen=True)
class Trial:
    workload: Workload
    model: Path
    prompt: Path
    threads: int
    peer_seconds: float
    peer_wait: float


class Engine(ABC):
    name: str

    @abstractmethod
    def variants(self, workload: Workload) -> list[str]:
        """The sets of flags that may be its best."""

    @abstractmethod
    def measure(self, trial: Trial, cap: list[str], run: Run) -> None:
        """Runs with run.flags behind the words of `cap`, and fills in the rest of `run`."""


def record_failure(seen: Watched, trial: Trial, run: Run) -> None:
    killed = seen.status == -signal.SIGKILL and trial.workload.cap_gib
    run.outcome = TIMED_OUT if seen.stopped else KILLED if killed else FAILED
    run.note = f"status {seen.status}: " + "".join(seen.stderr.strip().splitlines()[-1:])


class Sluice(Engine):
    name = SLUICE

    def __init__(self, program: Path) -> None:
        self.program = str(program)

    def variants(self, workload: Workload) -> list[str]:
        return [""]

    def fits(self, trial: Trial) -> bool:
        """Whether the free memory holds the whole model."""
        tokens = str(trial.workload.words + trial.workload.tokens)
        command = [self.program, "plan", str(trial.model), "--json", "--tokens", tokens]
        plan = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        return bool(plan["budget"] >= plan["resident_budget"])

    def measure(self, trial: Trial, cap: list[str], run: Run) -> None:
        work = trial.workload
        command = [
            self.program,
            "bench",
            str(trial.model),
            "--json",
            "--raw",
            f"--prompt-file={trial.prompt}",
        ]
        command += [f"--max-tokens={work.tokens}", f"--threads={trial.threads}"]
        command += [f"--max-seconds={trial.peer_seconds if work.steady else 60}"]
        command += [f"--budget={work.cap_gib}G" if work.cap_gib else "--quick"]
        command += [f"--prefill-chunk={work.pass_rows}"] if work.pass_rows else []
        command += [f"--kernels={work.kernels}"] if work.kernels else []
        command += ["--warm-up"] if work.warm_up else []
        seen = watch(cap + command)
        if seen.status != 0:
            record_failure(seen, trial, run)
            return
        report = json.loads(seen.stdout)
        figures = report | report["runs"][0]
        run.figures = {key: value for key, value in figures.items() if isinstance(value, int | float)}
        run.note = f"{report['sluice']} on {report['cpu']}, {report['threads']} threads, {report['io']}"


class Peer(Engine):
    """A member of the llama.cpp family. `cli` is the command that continues a raw prompt."""

    def __init__(self, name: str, cli: list[str], bench: Path | None) -> None:
        self.name, self.cli, self.bench = name, cli, bench

    def variants(self, workload: Workload) -> list[str]:
        if workload.pass_rows:
            return [] if not self.bench else ["-rtr 1", "-rtr 0"] if self.name == IK else ["-mmp 0"]
        if self.name == LLAMA:
            return ["--no-repack" if workload.cap_gib else "--no-mmap"]
        if workload.cap_gib:
            return ["--defer-experts", "--defer-experts --prefetch-experts"]
        # Wider passes give each expert more rows.
        return ["-rtr", "-rtr -ub 2048"] if workload.model == "moe" and workload.words > 2048 else ["-rtr"]

    def measure(self, trial: Trial, cap: list[str], run: Run) -> None:
        shared = ["-m", str(trial.model), "-t", str(trial.threads), *run.flags.split()]
        seen = (self.time_passes if trial.workload.pass_rows else self.time_reply)(trial, cap, shared, run)
        wanted = "decode_tok_s" if trial.workload.tokens > 1 else "prefill_tok_s"
        if wanted not in run.figures or (seen.status != 0 and not seen.stopped):
            run.figures.clear()
            record_failure(seen, trial, run)

    def time_reply(self, trial: Trial, cap: list[str], shared: list[str], run: Run) -> Watched:
        work = trial.workload
        context = (work.words + work.tokens) // 256 * 256 + 256
        command = [
            *cap,
            *self.cli,
            *shared,
            "-f",
            str(trial.prompt),
            "-n",
            str(work.tokens),
            "-c",
            str(context),
        ]
        seen = watch(command, trial.peer_wait if work.cap_gib else None, trial.peer_seconds)
        if rate := seen.decode_rate:
            run.figures |= {"decode_tok_s": rate, "decoded_tokens": len(seen.arrivals)}
        timing = re.search(r"prompt eval time = *([\d.]+) ms / *(\d+) tokens", seen.stderr)
        if timing and seen.stdout and float(timing[1]) > 0:
            run.figures["prefill_tok_s"] = 1000 * int(timing[2]) / float(timing[1])
        run.note = " ".join(
            dict.fromkeys(re.findall(r"\b((?:AVX|SSE|NEON|SVE|DOTPROD)\w*) = 1", seen.stderr))
        )
        return seen

    def time_passes(self, trial: Trial, cap: list[str], shared: list[str], run: Run) -> Watched:
        """One batch in passes of a few rows, so that, as in Sluice, only the last pass has logits."""
        words, rows = str(trial.workload.words), str(trial.workload.pass_rows)
        sizes = ["-p", words, "-n", "0", "-b", words, "-ub", rows, "-r", "1"]
        seen = watch([*cap, str(self.bench), *shared, *sizes, "-o", "json"])
        if rate := re.search(rb'"avg_ts": *([\d.]+)', seen.stdout):
            run.figures["prefill_tok_s"] = float(rate[1])
        return seen


def is_ik(program: str) -> bool:
    """Both projects give their programs the same names."""
    usage = subprocess.run([program, "--help"], stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return b"--run-time-repack" in usage.stdout + usage.stderr


def find_programs(name: str, folder: Path | None) -> Peer | None:
    # A recent llama.cpp's llama-cli only chats, and its llama-completion does what llama-cli did.
    found = (shutil.which(program, path=folder) for program in ("llama-completion", "llama-cli"))
    cli = next((program for program in found if program and is_ik(program) == (name == IK)), None)
    if not cli:
        if folder:
            raise SystemExit(f"{folder} has no llama-cli of {name}; name its bin folder")
        return None
    flags = ["--temp", "0", "--ignore-eos", "--no-display-prompt", "--no-warmup", "--simple-io"]
    bench = Path(cli).with_name("llama-bench")
    return Peer(
        name, [cli, *flags, *(["-no-cnv"] if name == LLAMA else [])], bench if bench.exists() else None
    )


def find_peers(ik_folder: Path | None, llama_folder: Path | None) -> list[Peer]:
    """In the folders if they are given, else on PATH. The Python package is llama.cpp's last resort."""
    llama = find_programs(LLAMA, llama_folder)
    if not llama and importlib.util.find_spec("llama_cpp"):
        llama = Peer(LLAMA, [sys.executable, str(Path(__file__).with_name("llama_python.py"))], None)
    return [peer for peer in (find_programs(IK, ik_folder), llama) if peer]
