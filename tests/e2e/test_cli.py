"""The command line: help, flags, exit statuses, and the commands that run no model."""

import json
import os
import pty
import re

import pytest
from generation import plan, started
from gguf_conversion import write_gguf
from harness import ROOT, failure, output
from tiny_tokenizer import encode

COMMANDS = [
    "generate",
    "serve",
    "claude",
    "codex",
    "plan",
    "bench",
    "pull",
    "pack",
    "models",
    "tokenize",
    "template",
]
CHAT = json.dumps({"messages": [{"role": "user", "content": "é"}], "add_generation_prompt": True})


def test_version():
    assert re.fullmatch(r"sluice \d+\.\d+\.\d+\n", output("--version"))


@pytest.mark.parametrize("word", ["--help", "-h", "help"])
def test_help_lists_the_commands(word):
    assert re.findall(r"^  (\w+)  ", output(word), re.M) == COMMANDS


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_that_the_manual_covers(command):
    text = output(command, "--help")
    assert (
        text
        == output("help", command)
        == output(command, *["model"] * (command not in ("claude", "codex", "models")), "-h")
    )
    assert text.startswith(f"Usage: sluice {command} ")
    assert max(map(len, text.splitlines())) <= 80
    manual = "".join(
        (ROOT / f"docs/{page}.md").read_text() for page in ("commands", "speculation", "server", "clients")
    )
    assert set(re.findall(r"--[a-z-]+", text)) <= set(re.findall(r"--[a-z-]+", manual))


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
        ("models", "--families"),
        ("models m --families", "'m'"),
        ("codex exec", "after --"),
        ("generate m hello", "hello"),
        ("generate --model m hello", "hello"),
        ("generate m --colour", "--colour"),
        ("generate m --temp 1", "--temp"),
        ("tokenize m --budget 1G", "--budget"),
        ("generate m --prompt", "--prompt TEXT"),
        ("generate m --raw=yes", "--raw"),
        ("generate m --stop=", "--stop"),
        ("generate m --logits-out=", "--logits-out"),
        ("generate m --prompt a --prompt-file b", "--prompt-file"),
        ("generate m --raw --system a", "--system"),
        ("generate m --kernels mmx", "reference, avx2, avx512 or neon"),
        ("generate m --io mmap", "uring"),
        *[
            (f"generate m --threads={value}", "--threads")
            for value in ("", 0, -1, 1.5, "2x", 1025, 2**32 + 1)
        ],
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


def test_a_message_is_one_line_whatever_the_arguments():
    assert "\033" not in failure("generate", "m", "--a\nb\033[2J", status=2)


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
    expected = output("plan", tiny, "--budget", "300M")
    assert output("plan", "--budget=300M", "--", tiny) == expected
    assert (
        output("plan", "--model", "other", "--budget", "1G", f"--model={tiny}", "--budget=300M") == expected
    )


def test_plan_accounts_for_every_byte(saved):
    model, flags = saved("qwen3_moe"), ("--budget", "300M", "--tokens", 500)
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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_template_of_a_file(tmp_path, encoding):
    path = tmp_path / "chat.txt"
    path.write_bytes("«{{ messages[0].content }}»".encode(encoding))
    assert output("template", path, stdin=CHAT.encode(encoding)) == "«é»"


def test_a_file_named_like_a_model_is_no_template(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_text("<!DOCTYPE html><html></html>")
    assert "model.gguf" in failure("template", path, stdin=CHAT)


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
