"""What surrounds a generation: prompt files, output files, terminals, pipes and Ctrl-C."""

import codecs
import contextlib
import json
import os
import pty
import re
import resource
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import scripted
from generation import SAMPLED, generate, in_mid_run, started
from gguf_conversion import write_gguf
from harness import data, failure, output, run
from tiny_tokenizer import TOKENIZER, prompt_of

SHORT = ("--raw", "--prompt", "the gate", *SAMPLED, "--max-tokens", 8)
TEXT = "“Café” costs 3 €\n\n  and the gate\n"


def prompt_seen(model, *flags, **options):
    result = generate(model, "--raw", "--max-tokens", 1, *flags, **options)
    return TOKENIZER.decode(result.prompt)


SAVED_AS = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16le": codecs.BOM_UTF16_LE + TEXT.replace("\n", "\r\n").encode("utf-16le"),
    "utf-16be": codecs.BOM_UTF16_BE + TEXT.encode("utf-16be"),
    "utf-32": TEXT.encode("utf-32"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_prompts_in_any_unicode_form_and_line_end(tiny, tmp_path, form):
    path = tmp_path / "prompt.txt"
    path.write_bytes(SAVED_AS[form])
    assert prompt_seen(tiny, "--prompt-file", path) == prompt_seen(tiny, stdin=SAVED_AS[form]) == TEXT


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1252", TEXT),
        ("shift_jis", "水門を開ける"),
        ("gbk", "打开水闸"),
        ("cp1251", "Открой шлюз"),
        ("utf-16le", "the gate"),
        ("cp1258", "é a"),  # its decoder holds the last letter back, in case an accent follows
    ],
)
def test_another_encoding_is_read_only_if_it_is_named(tiny, encoding, text):
    line = failure("generate", tiny, stdin=text.encode(encoding))
    assert ("not UTF-8" in line, "--encoding" in line) == (True, True)
    assert prompt_seen(tiny, "--encoding", encoding, stdin=text.encode(encoding)) == text


def test_a_byte_order_mark_outranks_the_flag(tiny):
    assert prompt_seen(tiny, "--encoding", "cp1252", stdin=TEXT.encode("utf-16")) == TEXT


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (b"one\ntwo\nthree\0", "line 3 has a zero byte"),
        ("é, €, 水\n".encode() * 50 + b"caf\xe9 au lait", "line 51 has other bytes"),
        ("é, €, 水".encode()[:-2], "middle of a character"),
        ("the gate".encode("utf-16")[:-1], "not UTF-16LE"),
        (b"", "empty"),
        (None, "No such"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_prompt_files(tmp_path, content, cause):
    path = tmp_path / "prompt"
    if content is not None:
        path.write_bytes(content)
    line = failure("generate", "absent.gguf", "--prompt-file", path)
    assert str(path) in line
    assert cause in line.replace(str(path), "")


def test_a_prompt_and_a_file_go_together(tiny, tmp_path):
    (tmp_path / "lock.txt").write_text("Closed in June.\n")
    flags = ("--prompt", "When?", "--prompt-file", tmp_path / "lock.txt")
    assert prompt_seen(tiny, *flags) == "When?\n\nClosed in June.\n"
    assert (
        prompt_seen(tiny, "--prompt", "<{text}> When?", "--prompt-file", "-", stdin="June") == "<June> When?"
    )


def test_input_that_is_left_unread_gets_a_notice(tiny, tmp_path):
    def noticed(*flags, **options):
        with started("generate", tiny, *SHORT, *flags, **options) as process:
            assert process.wait(60) == 0
            return b"standard input is not part of the prompt" in process.stderr.read()

    def pipe_of(content):
        reader, writer = os.pipe()
        os.write(writer, content)
        os.close(writer)
        return open(reader, "rb")

    (tmp_path / "text").write_text("June")
    with pipe_of(b"June") as full, pipe_of(b"") as empty, open(tmp_path / "text") as file:
        assert [noticed(stdin=stdin) for stdin in (full, empty, file, subprocess.DEVNULL)] == [
            True,
            False,
            True,
            False,
        ]
        assert not noticed("--prompt-file", "/dev/stdin", stdin=file)
        assert full.read() == b"June"
    assert noticed(stdin=subprocess.PIPE)  # its writer may only be slow


def test_reasoning_goes_to_standard_error(scripted_model):
    result = generate(scripted_model, "--prompt", "@think")
    assert result.text == "Forty-two.\n"
    assert "[thinking]\nLet me ponder.\n[done thinking]\n" in result.stderr
    result = generate(scripted_model, "--prompt", "@think", "--max-tokens", 5)
    assert (result.text, "before any answer" in result.stderr) == ("\n", True)


def test_harmony_reasoning_goes_to_standard_error_without_its_markup(tmp_path):
    """A script has each token once, so its first header is one ordinary token."""
    script = [b"<|channel|>analysis<|message|>", b"User greets.", "<|end|>", "<|start|>", b"assistant"]
    script += ["<|channel|>", b"final", "<|message|>", b"Hello!"]
    template = data("chat-templates/gpt-oss.jinja").read_text(encoding="utf-8")
    markup = [piece for piece in script if isinstance(piece, str)]
    result = generate(scripted.write_model(tmp_path, {"t": script}, template, markup), "--prompt", "Hi")
    assert (result.text, "User greets." in result.stderr) == ("Hello!\n", True)


def test_logits_are_not_written_to_memory():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path, command = Path(folder) / "logits", ("generate", "absent.gguf", *SHORT, "--logits-out")
        assert "kept in memory" in failure(*command, path)
        with path.open("wb") as file, started(*command, "/dev/stdout", stdout=file) as process:
            assert (process.wait(10), b"kept in memory" in process.stderr.read()) == (1, True)


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_a_prompt_that_the_budget_cannot_hold_is_not_read_to_its_end(tiny, tmp_path, command):
    (tmp_path / "long").write_text("the gate " * (1 << 19))
    with open(tmp_path / "long") as text, started(command, tiny, "--budget", "40M", stdin=text) as process:
        assert process.wait(60) == 1
        assert b"1.0 MiB that the budget has room to tokenize" in process.stderr.read()
        assert os.lseek(text.fileno(), 0, os.SEEK_CUR) < 2 << 20


def test_metrics(saved):
    result = generate(
        saved("qwen3_moe"), *SHORT, "--budget", "300M", "--threads", 2, "--metrics", ceilings=True
    )
    figures = result.metrics
    assert figures["prompt_tokens"] == len(result.prompt)
    assert figures["prefill_tok_s"] == pytest.approx(len(result.prompt) / figures["ttft_s"], rel=1e-4)
    assert min(figures[key] for key in ("decode_tok_s", "load_s", "peak_rss_bytes")) > 0
    assert figures["prefill_bytes_read"] + figures["decode_bytes_read"] > 0
    assert 0 <= figures["expert_hit_rate"] <= 1
    expected = {"version": 1, "tokens_per_pass": 1, "budget_bytes": 300 << 20, "threads": 2, "seed": 7}
    assert {key: figures[key] for key in expected} == expected
    assert re.search(r"^decode +7 tokens", result.stderr, re.M)
    assert "temperature 1.5, top-k 40, top-p 1, min-p 0\n" in result.stderr
    assert f"kernels {figures['kernels']}, io {figures['io']}" in result.stderr


def test_undefined_rates_are_null(tiny):
    figures = generate(tiny, *SHORT, "--max-new-tokens", 1).metrics
    assert [figures[key] for key in ("decode_tok_s", "expert_hit_rate", "tokens_per_pass")] == [None] * 3


@pytest.mark.parametrize("flag", ["--logits-out", "--metrics-json"])
def test_an_unwritable_path_is_found_before_the_model_is_opened(tmp_path, flag):
    for path in (tmp_path / "absent" / "out", tmp_path, f"{tmp_path}/absent/"):
        assert f"cannot write {path}" in failure("generate", "absent.gguf", *SHORT, flag, path)


def test_the_two_outputs_need_two_files(tmp_path):
    flags = ("--logits-out", tmp_path / "out", "--metrics-json", f"{tmp_path}/./out")
    assert "both" in failure("generate", "absent.gguf", *SHORT, *flags)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("flag", ["--logits-out", "--metrics-json"])
def test_outputs_never_replace_inputs(checkpoint, tmp_path, flag):
    folder = checkpoint("llama").save(tmp_path / "model", shards=2)
    shards = write_gguf(checkpoint("llama"), tmp_path / "model.gguf", shards=2)
    prompt, link = tmp_path / "prompt.txt", tmp_path / "link"
    prompt.write_text("the gate")
    link.symlink_to(folder / "config.json")

    cases = [(folder, path) for path in (*folder.iterdir(), link, prompt)] + [
        (shards[0], path) for path in shards
    ]
    for model, path in cases:
        before = path.read_bytes()
        assert str(path) in failure("generate", model, "--prompt-file", prompt, flag, path, status=2)
        assert path.read_bytes() == before
    with prompt.open() as stdin, started("generate", folder, flag, prompt, stdin=stdin) as process:
        assert process.wait(10) == 2


def test_an_old_output_is_replaced_through_its_link_and_keeps_its_mode(tiny, tmp_path):
    path, link = tmp_path / "metrics.json", tmp_path / "link"
    path.write_text("old")
    path.chmod(0o600)
    link.symlink_to(path)
    output("generate", tiny, *SHORT, "--metrics-json", link)
    assert len(json.loads(path.read_text())["token_ids"]) == 8
    assert (link.is_symlink(), path.stat().st_mode & 0o777, len(os.listdir(tmp_path))) == (True, 0o600, 2)


def test_a_failed_write_leaves_the_old_file(tiny, tmp_path):
    path = tmp_path / "logits"
    path.write_text("old")

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    with started("generate", tiny, *SHORT, "--logits-out", path, preexec_fn=limit_files) as process:
        assert process.wait(60) == 1
        assert f"cannot write {path}" in process.stderr.read().decode()
    assert (os.listdir(tmp_path), path.read_text()) == (["logits"], "old")


def test_outputs_may_be_streams(tiny, tmp_path):
    expected = generate(tiny, *SHORT)
    flags = ("--logits-out", "/dev/stdout", "--metrics-json", "/dev/null")
    assert run("generate", tiny, *SHORT, *flags).stdout == expected.logits.tobytes()

    path = tmp_path / "out"
    with (
        path.open("wb") as out,
        started("generate", tiny, *SHORT, "--metrics-json=/dev/stdout", stdout=out) as p,
    ):
        assert p.wait(60) == 0
    assert json.loads(path.read_bytes().removeprefix(expected.text.encode()))["token_ids"] == expected.tokens

    fifo = tmp_path / "fifo"
    os.mkfifo(fifo)
    with started("generate", tiny, *SHORT, "--logits-out", fifo):
        assert fifo.read_bytes() == expected.logits.tobytes()


def test_logits_leave_the_page_cache(tiny, tmp_path):
    path = tmp_path / "logits"
    output("generate", tiny, *SHORT, "--max-tokens", 900, "--logits-out", path)
    assert path.stat().st_size > 1 << 20
    assert int(subprocess.check_output(["fincore", "--bytes", "--noheadings", "--output", "RES", path])) == 0


def test_a_closed_pipe_ends_the_generation_quietly(tiny, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    flags = (*SHORT, "--max-tokens", 900, "--io", "threads-buffered", "--metrics-json", tmp_path / "metrics")
    with open(writer, "wb") as pipe, started("generate", tiny, *flags, stdout=pipe) as process:
        assert (process.wait(60), process.stderr.read()) == (0, b"")
    figures = json.loads((tmp_path / "metrics").read_text())
    assert figures["finish_reason"] == "cancelled"
    assert len(figures["token_ids"]) < 10


def test_ctrl_c_stops_cleanly_and_writes_no_file(tiny, tmp_path):
    with in_mid_run(tiny, "--metrics", "--metrics-json", tmp_path / "metrics") as process:
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == -signal.SIGINT
    assert b"finish cancelled" in stderr
    assert os.listdir(tmp_path) == []


def test_ctrl_c_ends_a_wait_for_the_prompt():
    with started("generate", "absent.gguf", stdin=subprocess.PIPE) as process:
        while (
            process.poll() is None and "S (sleeping)" not in Path(f"/proc/{process.pid}/status").read_text()
        ):
            time.sleep(0.01)
        process.send_signal(signal.SIGINT)
        assert (process.wait(10), process.stderr.read()) == (-signal.SIGINT, b"")


def test_a_killed_run_leaves_nothing(tiny, tmp_path):
    with in_mid_run(tiny, "--metrics-json", tmp_path / "metrics"):
        pass
    assert os.listdir(tmp_path) == []


def test_progress_shows_only_on_a_terminal(tiny):
    arguments = ("generate", tiny, *SHORT, "--prompt", prompt_of(200), "--prefill-chunk", 10)
    assert b"reading the prompt" not in run(*arguments).stderr

    ours, theirs = pty.openpty()
    shown = b""
    with (
        open(ours, "rb", 0) as terminal,
        started(*arguments, stderr=theirs, env=os.environ | {"TERM": "xterm"}),
    ):
        os.close(theirs)
        with contextlib.suppress(OSError):  # a terminal's end of file is an error
            while part := terminal.read(4096):
                shown += part
    assert re.search(rb"reading the prompt \[=* +\] \d+ of 200 tokens", shown)
    assert shown.endswith(b"\r\033[K")
