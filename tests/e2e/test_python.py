"""The Python package, on this build's library."""

import ctypes
import gc
import importlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import pytest
from generation import SAMPLED, generate
from harness import BUILD, ROOT
from scripted import HELLO
from tiny_tokenizer import encode, prompt_of

ENVIRONMENT = {"PYTHONPATH": str(ROOT / "python"), "SLUICE_LIBRARY": str(BUILD / "libsluice.so")}
SAMPLING = {"temperature": 1.5, "top_k": 40, "seed": 7}

pytestmark = pytest.mark.skipif(not (BUILD / "libsluice.so").exists(), reason="there is no shared library")


@pytest.fixture(scope="module")
def sluice():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ENVIRONMENT["PYTHONPATH"])
        patch.setenv("SLUICE_LIBRARY", ENVIRONMENT["SLUICE_LIBRARY"])
        return importlib.import_module("sluice")


@pytest.fixture(scope="module")
def parrot(sluice, scripted_model):
    with sluice.load(scripted_model, threads=1, budget="200M", held=0, mode="baseline") as model:
        yield model


def script(code, *arguments, **options):
    command = [sys.executable, "-c", f"import sluice, sys\n{code}", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | ENVIRONMENT, text=True, **streams | options)


def test_structs_and_enums_are_those_of_the_header(sluice, tmp_path):
    lines = [f'#include "{header}"' for header in (ROOT / "include").glob("*.h")]
    for name, struct in vars(sluice._native).items():
        if not (isinstance(struct, type) and hasattr(struct, "_fields_")):
            continue
        ours = "sl" + re.sub("[A-Z]", lambda capital: "_" + capital[0].lower(), name)
        for field, kind in struct._fields_:
            member, real = f"(({ours} *)0)->{field}", int(kind in (ctypes.c_float, ctypes.c_double))
            facts = [
                f"offsetof({ours}, {field}) == {getattr(struct, field).offset}",
                f"sizeof {member} == {ctypes.sizeof(kind)}",
                f"_Generic({member}, float: 1, double: 1, default: 0) == {real}",
            ]
            lines.append(f'_Static_assert({" && ".join(facts)}, "{ours}.{field}");')
    for enum in ("Status", "Stage", "Finish", "Role"):
        for number, word in enumerate(typing.get_args(getattr(sluice._values, enum))):
            constant = f"SL_{enum}_{word}".upper().replace("STATUS_OK", "OK").replace("STATUS", "ERROR")
            lines.append(f'_Static_assert({constant} == {number}, "{constant}");')
    headers = "".join(path.read_text() for path in (ROOT / "include").glob("*.h"))
    for constant in re.findall(r"\bSL_(?:ERROR|STAGE|FINISH|ROLE)_\w+", headers):
        assert f"_Static_assert({constant} ==" in "".join(lines)
    assert len(lines) > 100
    (tmp_path / "check.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", tmp_path / "check.c"], check=True)


@pytest.mark.parametrize("drafted", [False, True])
def test_it_gives_the_programs_tokens(sluice, tiny, near_copy, drafted):
    speculation = {"drafter": near_copy("llama"), "max_draft": 4, "tree": "off"} if drafted else {}
    prompt, penalties = prompt_of(30), {"repetition_penalty": 1.3, "presence_penalty": 0.5, "min_p": 0.02}
    flags = [word for name, value in penalties.items() for word in ("--" + name.replace("_", "-"), value)]
    with sluice.load(tiny, threads=1, kv_bits=8, **speculation) as model:
        for options, form in ({"raw": True}, ["--raw"]), ({"system": "the mill"}, ["--system", "the mill"]):
            expected = generate(
                tiny, "--prompt", prompt, *form, *SAMPLED, *flags, "--max-tokens", 40, "--kv-bits", 8
            )
            reply = model.generate(prompt, **options, **SAMPLING, **penalties, max_tokens=40)
            assert (reply.prompt_tokens, reply.tokens) == (expected.prompt, expected.tokens)
            assert (reply.finish, reply.seed) == ("max_tokens", 7)


def test_a_reply_reports_its_random_seed(sluice, tiny):
    with sluice.load(tiny, threads=1) as model:
        first, second = (model.generate("the gate", temperature=2, max_tokens=20) for _ in range(2))
        assert first.tokens != second.tokens
        assert (
            model.generate("the gate", temperature=2, max_tokens=20, seed=first.seed).tokens == first.tokens
        )
        assert model.generate("a\0b", raw=True, max_tokens=1).prompt_tokens == encode("a\0b")


def test_text_comes_in_whole_characters(parrot):
    stream = parrot.stream("@bytes")
    assert list(stream) == ["caf", "é", " 🌊\ufffd!"]
    assert (stream.reply().text, stream.reply().finish) == ("café 🌊\ufffd!", "end_of_text")


def test_reasoning_and_progress_are_apart_from_the_answer(parrot):
    thoughts, steps, threads = [], [], set()

    def note(thought):
        thoughts.append(thought)
        threads.add(threading.current_thread())

    reply = parrot.generate("@think", on_reasoning=note, on_progress=steps.append)
    assert (reply.text, reply.reasoning, "".join(thoughts)) == ("Forty-two.", *["Let me ponder."] * 2)
    assert threads == {threading.current_thread()}
    assert (steps[0].stage, steps[0].total) == ("prefill", len(reply.prompt_tokens))


@pytest.mark.parametrize("stop", [" how", ["never", " how"]])
def test_stop_strings(parrot, stop):
    reply = parrot.generate("hi", stop=stop)
    assert (reply.text, reply.finish) == ("Hello there,", "stop_string")


def test_a_chat_remembers_and_computes_only_what_is_new(sluice, parrot):
    chat = parrot.chat(system="Be brief. " * 20)
    first = chat.send("@think")
    assert "".join(chat.stream("@hello")) == HELLO
    said = [("user", "@think"), ("assistant", "Forty-two.", "Let me ponder."), ("user", "@hello")]
    assert chat.messages[1:] == [sluice.Message(*message) for message in (*said, ("assistant", HELLO))]

    again = parrot.chat(chat.messages)
    del chat.messages[3:]
    short, long = chat.send("more"), again.send("more")
    assert len(first.prompt_tokens) < len(short.prompt_tokens) < len(long.prompt_tokens)
    assert short.cached_tokens >= len(first.prompt_tokens) - 1


def test_leaving_the_loop_stops_the_reply_and_keeps_the_conversation(parrot):
    chat = parrot.chat()
    stream = chat.stream("@forever")
    for _ in stream:
        break
    assert chat.messages[1].text.startswith(" again")
    assert (stream.reply().finish, stream.reply().text) == ("cancelled", chat.messages[1].text)
    unfinished = iter(chat.stream("@forever"))
    next(unfinished)
    assert (chat.send("@hello").text, len(chat.messages)) == (HELLO, 6)


def test_a_callback_that_raises_stops_the_reply(parrot):
    with pytest.raises(ZeroDivisionError):
        parrot.generate("@forever", on_progress=lambda _: 1 / 0)
    assert parrot.generate("hi").text == HELLO


def test_a_stream_that_is_dropped_stops(parrot):
    call = parrot.stream("@forever")._call
    assert call.result().finish == "cancelled"


def test_threads_take_turns(parrot):
    with ThreadPoolExecutor(4) as pool:
        texts = list(pool.map(lambda cue: parrot.generate(cue).text, ["@hello", "@think"] * 10))
    assert texts == [HELLO, "Forty-two."] * 10


def test_closing_cancels_and_so_does_forgetting(sluice, scripted_model):
    before = threading.active_count()
    with sluice.load(scripted_model, threads=1) as model:
        streams = [model.stream("@forever") for _ in range(2)]
    assert [stream.reply().finish for stream in streams] == ["cancelled"] * 2
    with pytest.raises(ValueError, match="closed"):
        model.generate("hi")

    stream = sluice.load(scripted_model, threads=1).stream("hi")
    gc.collect()
    assert "".join(stream) == HELLO
    del stream
    assert threading.active_count() == before


def test_failures_name_their_cause(sluice, scripted_model, tmp_path):
    before = threading.active_count()
    with pytest.raises(sluice.Error, match=r"absent\.gguf") as failure:
        sluice.load(tmp_path / "absent.gguf")
    assert (failure.value.status, threading.active_count()) == ("not_found", before)
    with sluice.load(scripted_model, threads=1, context_window=100) as model:
        chat = model.chat()
        with pytest.raises(sluice.Error) as failure:
            list(chat.stream("word " * 100))
        assert (failure.value.status, chat.messages) == ("context", [])
        assert chat.send("hi").text == HELLO


@pytest.mark.parametrize(
    "option",
    [
        {"budget": "200"},
        {"budget": -1},
        {"kv_budget": 0.5},
        {"threads": -1},
        {"thread": 1},
        {"size": 8},
        {"mode": 3},
        {"io": "a\0"},
        {"tree": "wide"},
    ],
    ids=str,
)
def test_wrong_engine_options(sluice, scripted_model, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        sluice.load(scripted_model, **option)


@pytest.mark.parametrize(
    "option",
    [
        {"max_tokens": -1},
        {"max_tokens": 1.5},
        {"seed": 2**64},
        {"temperature": "0"},
        {"top": 1},
        {"stop": "\0"},
    ],
    ids=str,
)
def test_wrong_turn_options(parrot, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        parrot.stream("hi", **option)


def test_a_message_in_openais_form_is_told_what_to_be(parrot):
    with pytest.raises(TypeError, match=r"sluice\.Message\(role, text\)"):
        parrot.chat([{"role": "user", "content": "hi"}]).send("hi")


def test_the_budget_covers_the_interpreter_too(saved):
    code = """
import json, re
ballast = b"x" * (40 << 20)
refusals = []
for budget in ("30M", "70M"):
    try:
        sluice.load(sys.argv[1], budget=budget, threads=1)
    except sluice.Error as error:
        refusals.append(str(error))
budget = sum(map(int, re.findall(r"(\\d+)M", refusals[1])[-2:])) + 4 << 20
with sluice.load(sys.argv[1], budget=budget, threads=1) as model:
    read = [model.generate("the gate", max_tokens=4).bytes_read for _ in range(2)]
peak = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
print(json.dumps([refusals, budget, peak, read]))
"""
    output, errors = script(code, saved("dense-large", "BF16")).communicate(timeout=120)
    assert not errors
    refusals, budget, peak, read = json.loads(output)
    assert "already holds" in refusals[0]
    assert peak <= budget
    assert read[1] > 0, "the model must not fit"


def test_a_reply_that_the_budget_cuts_short_raises_with_its_text(sluice, saved):
    folder = saved("dense-narrow", "BF16")  # whose keys and values are large, and soon fill the budget
    with pytest.raises(sluice.Error) as refusal:
        sluice.load(folder, threads=1, budget="1M", held=0, mode="baseline")
    smallest = str(refusal.value).split()[-1]
    with sluice.load(folder, threads=1, budget=smallest, held=0, mode="baseline") as model:
        start = model.generate("the gate", max_tokens=8).text.rstrip("\ufffd")
        with pytest.raises(sluice.Error, match="cut short") as failure:
            model.generate("the gate")
    assert (failure.value.status, failure.value.reply.finish) == ("budget", "budget_full")
    assert start and failure.value.reply.text.startswith(start)


@pytest.mark.parametrize("waiting", ["stream.reply()", "list(stream)"])
def test_ctrl_c_stops_the_reply(scripted_model, waiting):
    code = f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
model = sluice.load(sys.argv[1], threads=1, mode="baseline")
told = []
stream = model.stream("@forever", on_progress=lambda _: told or told.append(1) or print(flush=True))
try:
    {waiting}
except KeyboardInterrupt:
    print(stream.reply().finish, model.generate("hi").text)
"""
    process = script(code, scripted_model)
    assert process.stdout.readline() == "\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == (f"cancelled {HELLO}\n", "")


def test_neither_a_fork_nor_an_exit_hangs_on_a_reply(scripted_model):
    code = """
import os, warnings
warnings.simplefilter("ignore")
model = sluice.load(sys.argv[1], threads=1, mode="baseline")
texts = iter(model.stream("@forever"))
next(texts)
if os.fork() == 0:
    try:
        model.generate("hi")
    except RuntimeError as error:
        print(error)
else:
    os.wait()
"""
    output, errors = script(code, scripted_model).communicate(timeout=60)
    assert ("fork" in output, errors) == (True, "")
