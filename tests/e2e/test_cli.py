"""The command line: help, flags, exit statuses, and the commands that run no model."""

import http.server
import json
import os
import pty
import re
import shlex
import shutil
import subprocess
import threading

import pytest
from generation import plan, started
from gguf_conversion import write_gguf
from harness import ROOT, SLUICE, failure, output
from terminal import at_terminal
from tiny_tokenizer import encode

COMMANDS = [
    "chat",
    "generate",
    "batch",
    "web",
    "serve",
    "claude",
    "codex",
    "plan",
    "bench",
    "pull",
    "pack",
    "models",
    "doctor",
    "tokenize",
    "template",
    "completion",
    "help",
]
CHAT = json.dumps({"messages": [{"role": "user", "content": "é"}], "add_generation_prompt": True})


def test_version():
    assert re.fullmatch(r"sluice \d+\.\d+\.\d+\n", output("--version"))


@pytest.mark.parametrize("word", ["--help", "-h", "help"])
def test_help_lists_the_commands(word):
    assert re.findall(r"^  (\w+)  ", output(word), re.M) == COMMANDS


def flags_of(command):
    return re.findall(r"^  (--[a-z-]+)", output("help", command), re.M)


def examples_of(command):
    text = output("help", command).partition("\nExamples:\n")[2].replace("\\\n", "")
    return re.findall(r"^  ([^#].*)", text, re.M)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_that_the_manual_covers(command):
    text = output(command, "--help")
    assert text == output("help", command) == output(command, "-h")
    assert text.startswith(f"Usage: sluice {command} ")
    assert max(map(len, text.splitlines())) <= 80
    assert not re.search(r"^  --\S+ [A-Z/]+[a-z]", text, re.M), "a flag runs into its help"
    manual = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    assert set(re.findall(r"--[a-z-]+", text)) <= set(re.findall(r"--[a-z-]+", manual))


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_examples_whose_flags_it_takes(command):
    uses = [re.search(f"sluice {command}( [^|<>)]*|$)", example) for example in examples_of(command)]
    assert any(uses)
    for use in filter(None, uses):
        words = shlex.split(use[1].replace("$SLURM_ARRAY_TASK_ID", "1").partition(" -- ")[0])
        assert output(command, *words, "--help").startswith("Usage")  # the flags before it are parsed


@pytest.mark.parametrize(
    ("env", "styled"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)]
)
def test_help_has_styles_only_where_they_are_wanted(env, styled):
    with at_terminal("--help", env=env) as terminal:
        assert ("\033" in terminal.until("--budget")) == styled
    assert "\033" not in output("--help")


def needs(program):
    return shutil.which(program) or pytest.skip(f"{program} is not installed")


def test_the_man_page_has_every_flag_and_example():
    command = [needs("groff"), "-man", "-ww", "-Tutf8", "-P-cbou"]
    page = subprocess.run(command, input=output("help", "--man"), capture_output=True, text=True, check=True)
    assert page.stderr == ""
    words = " ".join(page.stdout.replace("\\\n", "").split())
    for name in COMMANDS:
        assert f"SLUICE {name.upper()} sluice {name}" in words
        for part in flags_of(name) + examples_of(name):
            assert " ".join(part.split()) in words


SHELLS = {
    "bash": (["--norc", "--noprofile"], 'eval "$(sluice completion bash)"'),
    "zsh": (["-f"], "autoload compinit; compinit -Du; source <(sluice completion zsh)"),
    "fish": (["--no-config"], "sluice completion fish | source"),
}
COMPLETED = {
    "gene": "generate",
    "generate m --bud": "generate m --budget",
    "batch --sha": "batch --shard",
    "generate m --kernels ref": "generate m --kernels reference",
    "generate m --mode=dsp": "generate m --mode=dspark",
    "chat we": "chat weights.gguf",
    "generate m --prompt-file a": "generate m --prompt-file a note.txt",
    "generate m --prompt we": "generate m --prompt we",
    "batch m --out res": "batch m --out results",
    "help tok": "help tokenize",
    "completion z": "completion zsh",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_the_tab_key_completes(shell, tmp_path):
    """The shell completes each line and runs it, with a `sluice` that only shows its arguments."""
    for name in "weights.gguf", "a note.txt", "rest.txt":
        (tmp_path / name).touch()
    (tmp_path / "results").mkdir()
    (tmp_path / "bin").mkdir()
    program = tmp_path / "bin/sluice"
    flags, setup = SHELLS[shell]
    env = {
        "PATH": f"{program.parent}:{os.environ['PATH']}",
        "HOME": str(tmp_path),
        "XDG_CONFIG_HOME": str(tmp_path),
    }
    program.write_text(f'#!/bin/sh\nexec {SLUICE} "$@"\n')
    program.chmod(0o755)
    with at_terminal(*flags, program=needs(shell), env=env, cwd=tmp_path) as terminal:
        terminal.type(f"{setup}; echo re''ady\r")
        terminal.until("ready")
        program.write_text('#!/bin/sh\necho "got:$*:"\n')
        for typed, expected in COMPLETED.items():
            terminal.type(f"sluice {typed}\t\r")
            assert terminal.until("got:.*:").rpartition("got:")[2].rstrip(":=/") == expected


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("", "command"),
        ("generat", "generat"),
        ("help generat", "generat"),
        ("generate", "model"),
        ("bench --warm-up", "model"),
        ("bench m --max-seconds -1", "--max-seconds"),
        ("serve", "--no-model"),
        ("serve m --no-model", "--no-model"),
        ("serve m --cache-dir d --no-disk-cache", "--cache-dir"),
        ("serve m --reasoning-effort heroic", "xhigh"),
        ("pack m", "OUT.gguf"),
        ("pack m a.gguf b.gguf", "b.gguf"),
        ("pack m a.gguf --quantize q3", "q8_0 or q4_k_m"),
        ("models --families --json", "--json"),
        ("models m --families", "'m'"),
        ("codex exec", "after --"),
        ("claude --url localhost:1", "http://"),
        ("generate m hello", "'hello' is one argument too many; give the prompt with --prompt"),
        ("generate m --prompt hello there", "'there' is one argument too many; quote"),
        ("generate --model m hello", "hello"),
        ("generate hello --model m", "hello"),
        ("generate m --encoding klingon", "iconv -l"),
        ("generate m --prompt caf\udce9", "--prompt is not UTF-8"),
        ("generate m --kv-bits 5", "16, 8 or 4"),
        ("generate m --repetition-penalty 0", "from 0.1 to 10"),
        ("generate m --colour", "--colour"),
        ("generate m --temp 1", "--temp"),
        ("tokenize m --budget 1G", "--budget"),
        ("generate m --prompt", "--prompt TEXT"),
        ("generate m --raw=yes", "--raw"),
        ("generate m --stop=", "--stop"),
        ("generate m --logits-out=", "--logits-out"),
        ("generate m --raw --system a", "--system"),
        ("generate m --kernels mmx", "reference, avx2, avx512 or neon"),
        ("generate m --io mmap", "uring"),
        ("batch m --out d", "files"),
        ("batch m a.txt", "--out"),
        ("batch m - --out d", "standard input"),
        *[
            (f"batch m a --out d --shard {value}", "I/N")
            for value in ("3/2", "0/0", 1, "1/", "-1/2", "1/2/3")
        ],
        ("completion", "bash, zsh or fish"),
        ("help chat --man", "chat"),
        *[(f"generate m --threads={value}", "--threads") for value in ("", 0, -1, 1.5, "2x", 257, 2**32 + 1)],
        *[(f"generate m --seed {value}", "--seed") for value in (-1, 2**64, "0x10")],
        *[(f"generate m --top-p={value}", "--top-p") for value in ("", -0.1, 1.1, "nan", "0,9")],
        ("generate m --temperature inf", "--temperature"),
        ("generate m --max-new-tokens 0", "--max-tokens"),
    ],
)
def test_wrong_usage(words, named):
    line = failure(*words.split(), status=2)
    assert re.fullmatch(r"sluice: .+; .+", line)
    assert named in line


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        ("generat", "generate"),
        ("caht", "chat"),
        ("Batch", "batch"),
        ("gen", "generate"),
        ("version", "--version"),
        ("help tokenise", "tokenize"),
        ("generate m --bugdet=1G", "--budget"),
        ("generate m -budget 1G", "--budget"),
        ("generate m --temp 1", "--temperature"),
        ("generate m --top_k 1", "--top-k"),
        ("generate m --max-new-token 1", "--max-new-tokens"),
        ("generate m --mode basline", "baseline"),
        ("completion bsah", "bash"),
        ("dance", None),
        ("generate m -x", None),
        ("tokenize m --budget 1G", None),
        ("generate m --io mmap", None),
        ("generate m --" + "x" * 300, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_did_you_mean(words, meant):
    assert re.findall("did you mean '(.+?)'", failure(*words.split(), status=2)) == [meant] * bool(meant)


def test_a_message_is_one_line_whatever_the_arguments():
    assert "--a b [2J  2J?2Jé" in failure("generate", "m", "--a\nb\033[2J\x9b2J\udc9b2Jé", status=2)


def test_no_prompt_at_a_terminal_is_wrong_usage():
    ours, theirs = pty.openpty()
    with open(ours), open(theirs), started("generate", "m", stdin=theirs) as process:
        assert process.wait(10) == 2
        assert b"--prompt" in process.stderr.read()


@pytest.mark.parametrize(
    "size",
    ["4096", "G", "0G", "-1G", "1e3M", "0x10M", "infG", "1,5G", "1.2.3G", "2GG", "2Gi B", "9999999999T"],
)
def test_bad_sizes(size):
    assert "512M" in failure("plan", "m", "--budget", size, status=2)


@pytest.mark.parametrize(
    ("size", "mebibytes"),
    [("512M", 512), ("8GB", 8192), ("1.5GiB", 1536), ("2 gb", 2048), (".5g", 512), ("262144k", 256)],
)
def test_sizes(tiny, size, mebibytes):
    assert plan(tiny, "--budget", size)["budget"] == mebibytes << 20


def test_the_forms_of_a_flag(tiny):
    quick = ("plan", "--quick")
    expected = output(*quick, tiny, "--budget", "300M")
    assert output(*quick, "--budget=300M", "--", tiny) == expected
    assert (
        output(*quick, "--model", "other", "--budget", "1G", f"--model={tiny}", "--budget=300M") == expected
    )


def test_plan_accounts_for_every_byte(saved):
    model, flags = saved("qwen3_moe"), ("--budget", "300M", "--tokens", 500, "--threads", 2)
    figures = plan(model, *flags)
    shares = ["runtime", "text", "scratch", "state", "kept", "ring", "expert_cache", "unused"]
    assert sum(figures[share] for share in shares) == figures["budget"]
    assert [figures[key] for key in ("layers", "experts", "active_experts", "tokens")] == [2, 12, 3, 500]
    assert figures["expert_bytes"] == 2 * 12 * 3 * 96 * 128 * 4

    table = output("plan", model, *flags)
    assert re.search(r"^Budget +300\.0 MiB$", table, re.M)
    named = int(re.search(r"smallest budget is (\d+)M", table)[1])
    assert named - 1 < figures["smallest_budget"] / 2**20 <= named


def ids(*arguments, **options):
    return [int(word) for word in output("tokenize", *arguments, **options).split(" ")]


@pytest.mark.parametrize(
    "text", ["the gate", "\ufeffthe\r\ngate\n", "a\0b", "é" * 5000], ids=lambda t: repr(t[:12])
)
def test_tokenize_takes_the_exact_bytes(tiny, text):
    assert ids(tiny, stdin=text) == encode(text)


def test_tokenize_decodes_what_is_not_utf8(tiny):
    assert "--encoding" in failure("tokenize", tiny, stdin="café".encode("cp1252"))
    assert ids(tiny, "--encoding", "cp1252", stdin="café".encode("cp1252")) == encode("café")
    assert ids(tiny, stdin="café".encode("utf-16")) == encode("café")


def test_tokenize_flags(tiny):
    assert output("tokenize", tiny) == "\n"
    assert ids(tiny, "--bos", stdin=" the") == [0, *encode(" the")]
    assert ids(tiny, "--control", stdin="<|im_end|>") == [2]
    assert ids(tiny, stdin="<|im_end|>") == encode("<|im_") + encode("end|>")


def test_endless_input_is_refused(tiny):
    with open("/dev/zero", "rb") as zeros, started("tokenize", tiny, stdin=zeros) as process:
        assert process.wait(60) == 1
        assert b"longer than" in process.stderr.read()


def test_template_of_a_model(checkpoint, tiny, tmp_path):
    [gguf] = write_gguf(checkpoint("llama"), tmp_path / "no-extension")
    for model in (tiny, tiny / "model.safetensors", gguf):
        assert (
            output("template", model, stdin=CHAT) == "<|im_start|>user\né<|im_end|>\n<|im_start|>assistant\n"
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_template_of_a_file(tmp_path, encoding):
    flags = ("--encoding", encoding) if encoding == "cp1252" else ()
    path = tmp_path / "chat.txt"
    path.write_bytes("«{{ messages[0].content }}»".encode(encoding))
    assert output("template", path, *flags, stdin=CHAT.encode(encoding)) == "«é»"


def test_a_file_named_like_a_model_is_no_template(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("<!DOCTYPE html><html></html>")
    assert "model.gguf" in failure("template", path, stdin=CHAT)


def test_a_servers_url_may_end_as_openai_clients_write_it(server):
    assert f'base_url = "{server.url}/v1"' in output(
        "codex", "--url", f"{server.url}/v1/", "--print-settings"
    )


def test_a_servers_refusal_is_passed_on():
    class Refuser(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.end_headers()
            self.wfile.write(b'{"error": {"message": "give --allow-host"}}')

    with http.server.HTTPServer(("127.0.0.1", 0), Refuser) as refuser:
        threading.Thread(target=refuser.handle_request, daemon=True).start()
        assert "give --allow-host" in failure("claude", "--port", refuser.server_port, "--print-env")


def test_pull_prints_a_local_models_path(tiny):
    assert output("pull", tiny) == f"{tiny}\n"


def test_a_full_disk_under_standard_output_is_a_failure():
    with open("/dev/full", "wb") as full, started("--help", stdout=full) as process:
        assert process.wait(10) == 1
        assert b"No space left" in process.stderr.read()


def test_a_closed_pipe_ends_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe, started("--help", stdout=pipe) as process:
        assert (process.wait(10), process.stderr.read()) == (0, b"")
