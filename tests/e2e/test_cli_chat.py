"""`sluice chat`, at a terminal and through pipes."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import termios
from pathlib import Path

import pytest
import scripted
from generation import ONE_THREAD, SAMPLED, generate, smallest_budget
from harness import failure, output, run
from scripted import HELLO
from serving import eventually
from terminal import at_terminal
from tiny_tokenizer import prompt_of

UP, LEFT, HOME, INTERRUPT, END_OF_INPUT = "\033[A", "\033[D", "\1", "\3", "\4"


class Chat:
    def __init__(self, terminal, folder):
        self.terminal, self.folder = terminal, folder

    def prompt(self):
        """What is shown before the editor next waits for a key."""
        shown = self.terminal.until(r">>> |\.\.\. ")
        eventually(lambda: not termios.tcgetattr(self.terminal.fd)[3] & termios.ICANON)
        return shown

    def press(self, keys):
        self.terminal.type(keys)
        return self.prompt()

    def say(self, keys):
        self.terminal.type(keys + "\r")
        self.terminal.until(r"\033\[\?2004l")  # the editor has the line, and draws its prompt no more
        return self.prompt()

    def interrupt(self):
        # Ctrl-C is sure to interrupt the editor only once it is blocked in read().
        eventually(lambda: "S (sleeping)" in Path(f"/proc/{self.terminal.process.pid}/status").read_text())
        return self.press(INTERRUPT)

    def messages(self):
        path = self.folder / "saved.md"
        self.say(f"/save {path}")
        text = path.read_text()
        path.unlink()
        return [part.removesuffix("\n\n") for part in re.split(r"^## \w+\n\n", text, flags=re.M)[1:]]


@pytest.fixture
def chat(scripted_model, tmp_path):
    @contextlib.contextmanager
    def start(*flags, model=scripted_model, env=None, **options):
        env = {"XDG_STATE_HOME": str(tmp_path / "state")} | (env or {})
        with at_terminal("chat", model, *ONE_THREAD, *flags, env=env, **options) as terminal:
            started = Chat(terminal, tmp_path)
            started.banner = started.prompt()
            yield started
            terminal.type(END_OF_INPUT)
            assert terminal.process.wait(60) == 0
            assert termios.tcgetattr(terminal.fd)[3] & termios.ECHO

    return start


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_turn_reuses_the_kv_cache_and_equals_a_fresh_run(saved, family):
    model, flags = saved(family), ("--temperature", 0, "--max-tokens", 1)
    questions = [prompt_of(150), "and the mill"]
    messages, replies = [{"role": "system", "content": "Be brief."}], ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        prompt = output(
            "template", model, stdin=json.dumps({"messages": messages, "add_generation_prompt": True})
        )
        afresh = generate(model, *flags, "--raw", stdin=prompt)
        messages.append({"role": "assistant", "content": afresh.text[:-1]})
        replies += afresh.text
    script = "\ufeff" + "\r\n".join(questions)
    result = run("chat", model, *ONE_THREAD, *flags, "--system", "Be brief.", "--metrics", stdin=script)
    assert (result.returncode, result.stdout.decode()) == (0, replies)
    first, second = re.findall(r"(\d+) prompt tokens \((\d+) cached", result.stderr.decode())
    assert (int(first[1]), int(second[0])) == (0, len(afresh.prompt))
    assert int(second[1]) > 150


def test_editing_pasting_and_long_messages(chat):
    with chat() as c:
        assert HELLO in c.say(f"caf水 gate{LEFT * 5}\x7fé{HOME}le ")
        c.say("\033[200~one\r\ttwo\rthree\033[201~!")
        c.say("first\\")
        c.say("second")
        c.say("/etc/hosts is what?")
        assert c.messages()[::2] == [
            "le café gate",
            "one\n\ttwo\nthree!",
            "first\nsecond",
            "/etc/hosts is what?",
        ]


def test_history_is_saved_unless_it_is_switched_off(chat, tmp_path):
    with chat() as c:
        c.say("é @done")
        assert "answered" in c.say(UP)
    with chat("--no-history") as c:
        assert "answered" not in c.say(UP + "secret")
    with chat() as c:
        c.say(UP)
        assert c.messages()[0] == "é @done"
    history = tmp_path / "state/sluice/history"
    assert (history.stat().st_mode & 0o777, "secret" in history.read_text()) == (0o600, False)


def test_reasoning_is_dim(chat):
    with chat() as c:
        shown = c.say("@think")
        assert "".join(re.findall(r"\033\[2m(.*?)\033\[0m", shown)) == "Let me ponder."
        assert re.search(r"\033\[0m\s+Forty-two\.", shown)
        assert c.messages() == ["@think", "Forty-two."]


def test_reasoning_is_marked_under_no_color(chat):
    with chat("--metrics", env={"NO_COLOR": "1"}) as c:
        shown = c.say("@think")
        assert "[thinking]\r\nLet me ponder.\r\n[done thinking]\r\nForty-two." in shown
        assert not re.search(r"\033\[\d*m", shown)


def test_only_answers_go_to_standard_output(chat):
    with chat(stdout=subprocess.PIPE) as c:
        assert "Forty" not in c.say("@think")
        assert os.read(c.terminal.process.stdout.fileno(), 100) == b"Forty-two.\n"


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(chat):
    with chat() as c:
        c.say("Hi")
        for _ in range(2):
            c.terminal.type("@forever\r")
            c.terminal.until("again and again")
            c.press(INTERRUPT)
        c.terminal.type("a slip")
        c.terminal.until("slip")
        c.interrupt()
        c.say("@done")
        messages = c.messages()
        assert messages[::2] == ["Hi", "@forever", "@forever", "@done"]
        assert (messages[1], messages[-1]) == (HELLO, "The tool has answered.")
        assert messages[3].startswith(" again and again")


def test_a_prompt_shows_time_left_and_can_be_stopped(chat, tmp_path):
    (tmp_path / "long.txt").write_text("the gate " * 20_000)
    with chat("--prefill-chunk", 8) as c:
        c.say("Hi")
        c.say(f"/file {tmp_path}/long.txt")
        c.terminal.type("Why?\r")
        c.terminal.until(r"reading the prompt \[=* +\] \d+ of \d+ tokens, \d+ \w+ left")
        assert "as it was" in c.press(INTERRUPT)
        assert c.messages() == ["Hi", HELLO]


def test_slash_commands(chat, tmp_path):
    (tmp_path / "a note.txt").write_bytes("café\r\n".encode("utf-16"))
    (tmp_path / "paper.pdf").write_bytes(b"%PDF-1.7\n%\xe2\xe3\xcf\xd3\n")
    with chat("--metrics", env={"HOME": str(tmp_path)}) as c:
        assert "/retry" in c.say("/help")
        assert "did you mean '/clear'" in c.say("/claer")
        assert "empty" in c.say("/undo")
        assert "a PDF" in c.say("/file ~/paper.pdf")
        assert "already" in c.say("/save ~/paper.pdf")
        c.say("/file '~/a note.txt' ")
        c.say("Why?")
        c.say("@think")
        c.say("/undo")
        c.say("/system Be brief.")
        assert c.messages() == ["Be brief.", "café\n\nWhy?", HELLO]

        def prompt_tokens():
            c.say("/clear")
            return int(re.search(r"(\d+) prompt tokens", c.say("Hi"))[1])

        usual = prompt_tokens()
        c.say("/think off")
        assert prompt_tokens() > usual


def test_a_file_and_piped_lines_are_in_the_named_encoding(scripted_model, tmp_path):
    (tmp_path / "note").write_bytes("шлюз".encode("cp1251"))
    script = f"/file {tmp_path}/note\nЧто это?\n/save {tmp_path}/saved\n".encode("cp1251")
    assert "--encoding" in failure("chat", scripted_model, *ONE_THREAD, stdin=script)
    output("chat", scripted_model, *ONE_THREAD, "--encoding", "cp1251", stdin=script)
    assert "шлюз\n\nЧто это?" in (tmp_path / "saved").read_text()


def test_think_on_overrides_an_effort_of_none(scripted_model):
    def prompt_tokens(*flags, before=""):
        said = run("chat", scripted_model, *ONE_THREAD, "--metrics", *flags, stdin=f"{before}Hi\n").stderr
        return int(re.search(rb"(\d+) prompt tokens", said)[1])

    none = ("--reasoning-effort", "none")
    assert prompt_tokens(*none, before="/think on\n") == prompt_tokens() < prompt_tokens(*none)


def test_a_retry_replaces_the_reply_with_that_of_the_next_seed(tiny, tmp_path):
    flags = (*SAMPLED, "--max-tokens", 8)
    first, second = (generate(tiny, *flags, "--seed", seed, "--prompt", "Hi").text for seed in (7, 8))
    script = f"Hi\n/retry\n/save {tmp_path}/saved\n/exit\nnever sent\n"
    shown = output("chat", tiny, *ONE_THREAD, *flags, stdin=script)
    assert shown == first + second
    assert (tmp_path / "saved").read_bytes().decode() == f"## User\n\nHi\n\n## Assistant\n\n{second}\n"


def test_a_retry_differs_by_default_and_says_when_it_cannot(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("generation_config.json"))
    script = f"Hi\n/save {tmp_path}/a\n/retry\n/save {tmp_path}/b\n/set temperature 0\n/retry\n"
    said = run("chat", model, *ONE_THREAD, "--max-tokens", 20, stdin=script).stderr
    assert (tmp_path / "a").read_bytes() != (tmp_path / "b").read_bytes()
    assert said.count(b"try /set temperature") == 1


def test_set_does_what_the_flags_do(tiny):
    settings = {"temperature": 1.5, "top_k": 30, "top-p": 0.9, "min-p": 0.01, "repetition-penalty": 1.3}
    settings |= {
        "presence-penalty": 1,
        "frequency-penalty": 0.5,
        "seed": 9,
        "max-tokens": 12,
        "system": "Be brief.",
    }
    flags = [part for name, value in settings.items() for part in (f"--{name.replace('_', '-')}", value)]
    expected = generate(tiny, *flags, "--no-thinking", "--prompt", "Hi").text
    script = (
        "".join(f"/set {name} {value}\n" for name, value in settings.items())
        + "/set thinking off\n/set\nHi\n"
    )
    result = run("chat", tiny, *ONE_THREAD, stdin=script)
    assert result.stdout.decode() == expected
    shown = dict(re.findall(r"^  (\S+) +(.*)", result.stderr.decode(), re.M))
    assert shown.items() >= {name.replace("_", "-"): str(value) for name, value in settings.items()}.items()


def test_a_bad_setting_changes_nothing_and_default_undoes_one(chat, scripted_model):
    with chat("--top-k", 5, "--budget", "300M") as c:
        assert f"{scripted_model}, in a budget of 300.0 MiB" in c.banner
        assert "from 0 to 100" in c.say("/set temperature 200")
        assert "did you mean 'temperature'" in c.say("/set temp 1")
        assert "needs a value" in c.say("/set seed")
        c.say("/set top-k default")
        assert re.search(r"temperature +0\s+top-k +0\s", c.say("/set"))
        c.say("/set stop ,")
        c.say("Hi")
        c.say("/set stop default")
        c.say("Hi")
        assert c.messages()[1::2] == ["Hello there", HELLO]


def test_a_loaded_conversation_goes_on_as_the_saved_one_would(scripted_model, tmp_path):
    """The first message has what looks like the file's own headings."""
    first = "\\\n".join(["A", "", "## Assistant", "", "\\## User", "", "## User", ""])
    start = f"/system Be brief.\n{first}\n@done\n/save {tmp_path}/early\n"
    left = run("chat", scripted_model, *ONE_THREAD, "--metrics", stdin=f"{start}Hi\n/save {tmp_path}/a\n")
    script = f"Other\n/load {tmp_path}/early\nHi\n/save {tmp_path}/b\n"
    loaded = run("chat", scripted_model, *ONE_THREAD, "--metrics", stdin=script)
    assert b"the 4 messages" in loaded.stderr
    assert (tmp_path / "a").read_text() == (tmp_path / "b").read_text()
    assert len({re.findall(rb"(\d+) prompt tokens", result.stderr)[-1] for result in (left, loaded)}) == 1


def test_load_takes_the_first_releases_files_and_refuses_others(chat, tmp_path):
    saved = "## System\n\nBe brief.\n\n## User\n\nA\n\n## User\n\nB\n\n\n## Assistant\n\n\n\n"
    for name, text in {"old": saved, "notes": "# Notes\n", "open": "## User\n\nHi\n", "blank": ""}.items():
        (tmp_path / name).write_text(text)
    with chat() as c:
        c.say(f"/load {tmp_path}/old")
        for name, cause in {
            "notes": "use /file",
            "open": "no reply",
            "blank": "is empty",
            "absent": "No such",
        }.items():
            assert cause in c.say(f"/load {tmp_path}/{name}")
        assert c.messages() == ["Be brief.", "A\n\n\\## User\n\nB\n", ""]


def test_a_full_context_is_refused_and_never_cut(chat, scripted_model):
    with chat("--context-window", 100) as c:
        c.say("Hi")
        assert "/clear" in c.say("x" * 80)
        assert c.messages() == ["Hi", HELLO]
        assert "context window is full" in c.say("@forever")
    assert "context window" in failure(
        "chat", scripted_model, "--context-window", 100, stdin="x" * 200 + "\nHi\n"
    )


def test_a_reply_cannot_send_escape_sequences_to_the_terminal(chat, tmp_path):
    model = scripted.write_model(
        tmp_path / "model", {"<|hello|>": "before\033]0;title\a\x9b after"}, scripted.TEMPLATE
    )
    with chat(model=model) as c:
        assert "before]0;title after" in c.say("Hi")
    with at_terminal("generate", model, "--prompt", "Hi") as terminal:
        assert "before]0;title after" in terminal.until("after")
    assert output("generate", model, "--prompt", "Hi") == "before\033]0;title\a\x9b after\n"


def test_what_cannot_work_is_refused_before_the_first_message(tiny, tmp_path):
    assert "smallest" in failure("chat", tiny, *smallest_budget(tiny, 16))
    model = scripted.write_model(tmp_path / "model", {"<|hello|>": HELLO}, "")
    (model / "chat_template.jinja").unlink()
    assert "generate --raw" in failure("chat", model)
