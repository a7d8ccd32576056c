"""`sluice batch`: the same text as single runs, whatever the interruptions, neighbours and encodings."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from generation import ONE_THREAD, SAMPLED, generate, plan, sanitized, started
from harness import SLUICE, failure, run
from serving import CHAT, COMPLETIONS, MESSAGES, RESPONSES, body_for
from terminal import at_terminal
from test_cli_generate import SAVED_AS, TEXT
from test_hub_faults import preload  # noqa: F401
from tiny_tokenizer import TOKENIZER, prompt_of

SHORT = (*SAMPLED, "--max-tokens", 12)
# There is no --seed, since a batch must be repeatable by default.
LONGER = ("--temperature", 1.5, "--top-k", 40, "--max-tokens", 40, "--prompt", "Read this.")


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [folder / name for name in files]


def batch(model, files, out, *flags, status=0):
    """Runs a batch, and returns its standard error."""
    result = run("batch", model, *files, "--out", out, *ONE_THREAD, *flags)
    assert (result.returncode, result.stdout) == (status, b""), result.stderr
    return result.stderr.decode(errors="replace")


def texts(out):
    return {path.name.removesuffix(".out.txt"): path.read_bytes().decode() for path in out.glob("*.out.txt")}


def records(out):
    return {p.name.removesuffix(".meta.json"): json.loads(p.read_bytes()) for p in out.glob("*.meta.json")}


def prompts(out):
    return {name: TOKENIZER.decode(record["prompt_token_ids"]) for name, record in records(out).items()}


def finished(out):
    """The inode and time of each result, which change if its job is done again."""
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns)
        for name in records(out)
        for path in (out / f"{name}.out.txt", out / f"{name}.meta.json")
    }


@pytest.fixture(scope="module")
def twenty(tiny, tmp_path_factory):
    """The files, and the results of a batch that was left alone."""
    folder = tmp_path_factory.mktemp("twenty")
    files = write(folder, {f"{n:02}.txt": prompt_of(20 + 3 * n) for n in range(20)})
    batch(tiny, files, folder / "out", *LONGER)
    assert len(set(texts(folder / "out").values())) == 20
    return files, folder / "out"


def test_a_job_has_the_text_and_metrics_of_a_single_run(tiny, twenty):
    files, out = twenty
    for path in files[0], files[-1]:
        alone = generate(tiny, *LONGER, "--seed", 0, "--prompt", f"Read this.\n\n{path.read_text()}")
        record = records(out)[path.stem]
        assert (texts(out)[path.stem], record["token_ids"]) == (alone.text, alone.tokens)
        assert set(record) >= set(alone.metrics)
        assert record["disk_ceiling_bytes_s"] > 0
        assert (record["version"], record["input"]) == (1, str(path))
        assert record["settings"].items() >= {"prompt": "Read this.", "top_k": 40, "top_p": None}.items()


def test_jobs_share_their_passes(tiny, twenty):
    files, out = twenty
    alone = generate(tiny, *LONGER, "--mode", "baseline", "--prompt", files[0].read_text()).metrics
    work = "decode_float_multiply_adds"  # counts whole passes, which the jobs share
    assert records(out)["00"][work] > 10 * alone[work]


def interrupt(model, files, out, number, jobs):
    """Signals a batch that has reported so many jobs.

    Its standard error holds one line, so however slow the test is, the batch cannot get far ahead.
    """
    reader, writer = os.pipe2(os.O_DIRECT)
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    flags = (*LONGER, *ONE_THREAD, "--max-batch", 3)
    with (
        open(reader, "rb", 0) as lines,
        started("batch", model, *files, "--out", out, *flags, stderr=writer) as p,
    ):
        os.close(writer)
        while jobs:
            said = lines.read(4096)
            assert said
            jobs -= b".out.txt" in said
        p.send_signal(number)
        while lines.read(4096):
            pass
        assert p.wait(60) == -number


def test_three_kills_change_nothing_and_no_job_is_done_twice(tiny, twenty, tmp_path):
    files, expected = twenty
    before = {}
    for jobs in 1, 4, 3:
        interrupt(tiny, files, tmp_path, signal.SIGKILL, jobs)
        assert finished(tmp_path).items() > before.items()
        before = finished(tmp_path)
    assert len(before) < 40
    assert f"{len(before) // 2} of 20 jobs are done already" in batch(tiny, files, tmp_path, *LONGER)
    assert finished(tmp_path).items() > before.items()
    assert texts(tmp_path) == texts(expected)

    before = finished(tmp_path)
    assert "already" in batch(tiny, files[::-1], tmp_path, *LONGER, "--budget", "300M")
    assert finished(tmp_path) == before


def test_ctrl_c_saves_no_half_reply(tiny, twenty, tmp_path):
    files, expected = twenty
    interrupt(tiny, files, tmp_path, signal.SIGINT, 1)
    assert {} != texts(tmp_path).items() < texts(expected).items()


def test_what_is_missing_damaged_or_edited_is_done_again(tiny, twenty, tmp_path):
    files = [shutil.copy(path, tmp_path) for path in twenty[0][:5]]
    out = tmp_path / "deep" / "out"
    batch(tiny, files, out, *LONGER)
    before = finished(out)
    (out / "00.out.txt").unlink()
    (out / "01.meta.json").unlink()
    os.truncate(out / "02.meta.json", 50)
    (tmp_path / "03.txt").write_text("the mill")
    batch(tiny, files, out, *LONGER)
    assert {name for name, stamp in finished(out).items() if stamp == before[name]} == {
        "04.out.txt",
        "04.meta.json",
    }
    assert {name for name, text in texts(out).items() if text != texts(twenty[1])[name]} == {"03"}


def test_results_of_other_settings_are_refused_without_force(tiny, near_copy, saved, tmp_path):
    files, out = write(tmp_path, {"a.txt": "the gate"}), tmp_path / "out"
    model = saved("llama", "BF16")
    batch(model, files, out, *SHORT)
    before = finished(out)
    for flag, value in (
        ("--prompt", "Why?"),
        ("--seed", 8),
        ("--top-p", 0.9),
        ("--kv-bits", 8),
        ("--stop", "x"),
    ):
        line = failure("batch", model, *files, "--out", out, *SHORT, flag, value)
        assert f"another {flag[2:].replace('-', '_')}" in line
    assert "another model" in failure("batch", near_copy("llama"), *files, "--out", out, *SHORT)
    batch(shutil.copytree(model, tmp_path / "copy"), files, out, *SHORT, "--force")
    assert finished(out) == before

    batch(tiny, files, out, *SHORT, "--seed", 8, "--force")
    assert records(out)["a"]["seed"] == 8
    (out / "a.meta.json").write_text(json.dumps(records(out)["a"] | {"version": 2}))
    assert "version" in failure("batch", tiny, *files, "--out", out, *SHORT, "--seed", 8)


@pytest.mark.parametrize("first", [0, 1])
def test_shards_partition_the_jobs_whatever_the_order_of_files(tiny, twenty, tmp_path, first):
    files, expected = twenty[0][:7], texts(twenty[1])
    parts = []
    for index in range(first, first + 3):
        batch(tiny, files[index:] + files[:index], tmp_path / str(index), *LONGER, "--shard", f"{index}/3")
        parts.append(texts(tmp_path / str(index)))
    assert sorted(map(len, parts)) == [2, 2, 3]
    assert parts[0] | parts[1] | parts[2] == {path.stem: expected[path.stem] for path in files}


def test_encodings_and_line_ends_give_the_same_result(tiny, tmp_path):
    batch(tiny, write(tmp_path, SAVED_AS), tmp_path / "out", *SHORT)
    results = texts(tmp_path / "out")
    assert (set(results), len(set(results.values()))) == (set(SAVED_AS), 1)
    assert len(set(prompts(tmp_path / "out").values())) == 1
    files = write(tmp_path, {"named": TEXT.encode("cp1252")})
    batch(tiny, files, tmp_path / "out", *SHORT, "--encoding", "windows-1252")
    assert texts(tmp_path / "out")["named"] == results["utf-8"]


def test_bad_files_fail_alone(tiny, tmp_path):
    bad = {
        "paper.pdf": (b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\n", "a PDF"),
        "letter.docx": (b"PK\3\4\x14\0\6\0", "binary"),
        "letter.txt": ("Открой шлюз".encode("cp1251"), "--encoding"),
        "program": (b"\x7fELF\2\1\1\0\0", "binary"),
        "blank.txt": (b" \r\n", "empty"),
        "list.json": (json.dumps([{"custom_id": "a", "body": {}}], indent=1), "JSON array"),
        "long.txt": (prompt_of(300), "context window"),
    }
    files = write(tmp_path, {name: content for name, (content, _) in bad.items()} | {"good.txt": "the gate"})
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    causes = {name: cause for name, (_, cause) in bad.items()}
    causes |= {"absent": "No such file", "folder": "a folder", "pipe": "regular"}
    files += [tmp_path / name for name in ("absent", "folder", "pipe")]
    said = batch(tiny, files, tmp_path / "out", *SHORT, "--context-window", 200, status=1)
    for name, cause in causes.items():
        assert re.search(f"^sluice: .*/{name}.*{cause}", said, re.M), name
    assert "10 of 11 jobs failed" in said.splitlines()[-1]
    assert sorted(os.listdir(tmp_path / "out")) == ["good.meta.json", "good.out.txt"]


def test_inputs_with_one_name_do_not_collide(tiny, tmp_path):
    names = [
        "a/r.txt",
        "b/r.txt",
        "a/r.md",
        "a/b_r.txt",
        "a/b/R.txt",
        "a_b/r.txt",
        "caf\udce9.txt",
        ".env",
        "é" * 125,
    ]
    files, out = write(tmp_path, {name: f"file {n}" for n, name in enumerate(names)}), tmp_path / "out"
    batch(tiny, [*files, f"{tmp_path}/a/../a/r.txt"], out, *SHORT, "--raw")
    assert sorted(prompts(out).values()) == [f"file {n}" for n in range(len(names))]
    assert len({name.lower() for name in texts(out)}) == len(names)
    assert prompts(out).items() >= {"b_r.txt": "file 1", "a_r.md": "file 2", "_env": "file 7"}.items()


def test_inputs_of_two_commands_do_not_collide(tiny, tmp_path):
    out = tmp_path / "out"
    for path in write(tmp_path, {"a/r.txt": "first", "b/r.txt": "second"}) * 2:
        batch(tiny, [path], out, *SHORT, "--raw")
    assert (prompts(out)["r"], sorted(prompts(out).values())) == ("first", ["first", "second"])


def test_results_among_the_inputs_are_skipped(tiny, tmp_path):
    write(tmp_path, {"a.txt": "the gate"})
    for _ in range(2):
        batch(tiny, tmp_path.iterdir(), tmp_path, *SHORT)
    assert sorted(os.listdir(tmp_path)) == ["a.meta.json", "a.out.txt", "a.txt"]


def test_a_prompt_file_follows_the_prompt(tiny, tmp_path):
    prompt, *files = write(tmp_path, {"prompt": "<{text}>", "a.txt": "A"})
    batch(tiny, files, tmp_path, *SHORT, "--raw", "--prompt", "Read.", "--prompt-file", prompt)
    assert prompts(tmp_path) == {"a": "Read.\n\n<A>"}


def test_a_long_prompt_is_computed_once_and_the_text_goes_in_its_place(tiny, tmp_path):
    start = prompt_of(200)
    [prompt] = write(tmp_path, {"prompt": f"{start}<{{text}}>\r\n".encode("utf-16")})
    files = write(tmp_path, {"a.log": "A", "b.jsonl": '{"b": 1}'})
    batch(tiny, files, tmp_path / "out", *SHORT, "--raw", "--prompt-file", prompt)
    assert prompts(tmp_path / "out") == {"a": f"{start}<A>\n", "b": f'{start}<{{"b": 1}}>\n'}
    second = records(tmp_path / "out")["b"]
    assert second["cached_tokens"] >= 192
    computed = second["prompt_tokens"] - second["cached_tokens"]
    assert second["prefill_tok_s"] * second["ttft_s"] == pytest.approx(computed, rel=1e-4)
    assert (
        texts(tmp_path / "out")["b"] == generate(tiny, *SHORT, "--raw", stdin=f'{start}<{{"b": 1}}>\n').text
    )


def line(name, url, body):
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def test_the_lines_of_an_openai_batch_file(scripted_model, tmp_path):
    lines = [
        line("thought", CHAT, body_for(CHAT, "@think")),
        line("call", RESPONSES, body_for(RESPONSES, "@weather")),
        "",
        line("../up", MESSAGES, body_for(MESSAGES, "@done", 50)),
        line("twin", COMPLETIONS, {"prompt": "<|hello|>", "stop": ","}),
        line("twin", CHAT, body_for(CHAT, "@think", 4)),
        json.dumps({"body": body_for(CHAT, "Hi")}),
        '{"custom_id": "cut", "bo',
        line("vector", "/v1/embeddings", {"input": "Hi"}),
        line("hot", CHAT, body_for(CHAT, "Hi", temperature="high")),
    ]
    files, out = write(tmp_path, {"r.jsonl": "\r\n".join(lines).encode("utf-16")}), tmp_path / "out"
    said = batch(scripted_model, files, out, status=1)
    assert texts(out) == {
        "thought": "Forty-two.\n",
        "call": "Looking it up.\n",
        "_._up": "The tool has answered.\n",
        "twin-r.jsonl-5": "Hello there\n",
        "twin-r.jsonl-6": "\n",
        "r-7": "Hello there, how are you?\n",
    }
    found = records(out)
    assert [found["thought"][key] for key in ("reasoning", "line", "custom_id")] == [
        "Let me ponder.",
        1,
        "thought",
    ]
    assert found["call"]["tool_calls"] == [{"name": "weather", "arguments": {"city": "Paris", "days": 2}}]
    for pattern in (
        "line 8 is not a JSON",
        "line 9: .*embeddings",
        "line 10: .*temperature",
        "before any answer",
    ):
        assert re.search(pattern, said)
    before = finished(out)
    batch(scripted_model, files, out, status=1)
    assert finished(out) == before


def test_a_request_may_be_nested_as_deeply_as_the_server_allows(scripted_model, tmp_path):
    schema = {"type": "string"}
    for _ in range(20):
        schema = {"type": "object", "properties": {"inner": schema}}
    tool = {"type": "function", "function": {"name": "deep", "parameters": schema}}
    files = write(tmp_path, {"r.jsonl": line("deep", CHAT, body_for(CHAT, "Hi") | {"tools": [tool]})})
    said = batch(scripted_model, files, tmp_path, "--system", "Be brief.")
    assert records(tmp_path)["deep"]["custom_id"] == "deep"
    assert "take nothing from --prompt, --system" in said


def test_a_line_that_cannot_be_honoured_is_refused(scripted_model, tiny, tmp_path):
    refused = {
        "not the one that this batch runs": body_for(CHAT, "Hi") | {"model": str(tiny)},
        "logprobs": body_for(CHAT, "Hi") | {"logprobs": True},
        "content": {"messages": [{"role": "user", "text": "What is 2+2?"}]},
        "content ": {"messages": [{"role": "user", "content": None}]},
    }
    names = [str(scripted_model), f"{scripted_model}/model.safetensors", "gpt-4o", str(tmp_path)]
    bodies = [*refused.values(), *(body_for(CHAT, "Hi") | {"model": name} for name in names)]
    files = write(tmp_path, {"r.jsonl": "\n".join(line(str(n), CHAT, body) for n, body in enumerate(bodies))})
    said = batch(scripted_model, files, tmp_path / "out", status=1)
    for number, cause in enumerate(refused, 1):
        assert re.search(f"line {number}: .*{cause.strip()}", said)
    assert sorted(texts(tmp_path / "out")) == ["4", "5", "6", "7"]


def tools_of(count, properties):
    schema = {"type": "object", "properties": {f"p{n}": {"type": "string"} for n in range(properties)}}
    return [{"type": "function", "function": {"name": f"t{n}", "parameters": schema}} for n in range(count)]


def peak_of(*arguments):
    """The exit status, stderr and peak RSS. A small launcher is used, as a fork would count pytest's RSS."""
    result = subprocess.run(
        [sys.executable, "-S", "-c", PEAK, SLUICE, *map(str, arguments)], capture_output=True, text=True
    )
    return result.returncode, result.stderr, int(result.stdout) << 10


PEAK = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@pytest.mark.parametrize(
    ("heavy", "budget"),
    [
        (lambda: {"tools": tools_of(1500, 40)}, 60),
        (lambda: {"tools": tools_of(4000, 40)}, 100),
        (lambda: {"tools": [{"function": {"name": f"t{n}"}} for n in range(4000)]}, 40),
        (lambda: {"messages": [{"role": "user", "content": "hello"}] * 100_001}, 100),
        (lambda: {"metadata": [{}] * 300_000}, 100),
        (lambda: {f"{n}": 0 for n in range(400_000)}, 100),
    ],
    ids=["tools", "more tools", "bare tools", "messages", "metadata", "members"],
)
def test_a_heavy_line_fails_alone_and_within_the_budget(tiny, tmp_path, heavy, budget):
    body = body_for(CHAT, "hi")
    lines = [line("before", CHAT, body), line("heavy", CHAT, body | heavy()), line("after", CHAT, body)]
    files, flags = (
        write(tmp_path, {"r.jsonl": "\n".join(lines)}),
        (*ONE_THREAD, *SHORT, "--budget", f"{budget}M"),
    )
    status, said, peak = peak_of("batch", tiny, *files, "--out", tmp_path / "out", *flags)
    assert (status, sorted(texts(tmp_path / "out"))) == (1, ["after", "before"]), said
    assert re.search("line 2: .*raise the budget", said)
    assert sanitized() or peak <= budget << 20


def test_a_job_list_too_large_for_the_budget_is_refused(tiny, tmp_path):
    files = write(tmp_path, {"r.jsonl": "{}\n" * 1_000_000})
    status, said, peak = peak_of("batch", tiny, *files, "--out", tmp_path, *ONE_THREAD, "--budget", "60M")
    assert (status, "split it" in said) == (1, True)
    assert sanitized() or peak <= 60 << 20


def test_a_full_disk_stops_it_at_once_and_loses_no_result(tiny, twenty, tmp_path, preload):  # noqa: F811
    files, expected = twenty
    flags = ("--out", tmp_path, *ONE_THREAD, *LONGER, "--max-batch", 2)
    result = run("batch", tiny, *files, *flags, env=preload | {"FULL_AT": "20"})
    said, before = result.stderr.decode(), finished(tmp_path)
    assert (result.returncode, said.count("No space left")) == (1, 1)
    assert f"stopped with {len(before) // 2} of 20 jobs done" in said
    assert before

    other = run("batch", tiny, *files, *flags, "--seed", 1, "--force", env=preload | {"FULL_AT": "1"})
    assert (other.returncode, finished(tmp_path)) == (1, before)
    batch(tiny, files, tmp_path, *LONGER)
    assert finished(tmp_path).items() > before.items()
    assert texts(tmp_path) == texts(expected)


def test_a_line_overrides_the_flags_and_has_its_own_seed(tiny, tmp_path):
    text = "é 🌊 \U0001d800"
    body = {"messages": [{"role": "user", "content": text}]}
    lines = [
        line("a", CHAT, body),
        line("b", CHAT, body),
        line("c", CHAT, body | {"seed": 3, "max_tokens": 5}),
    ]
    out, flags = tmp_path / "out", (*SHORT, "--frequency-penalty", 2)
    batch(tiny, write(tmp_path, {"requests.txt": "\n".join(lines)}), out, *flags)
    assert texts(out)["a"] != texts(out)["b"]
    assert texts(out)["a"] == generate(tiny, *flags, "--seed", records(out)["a"]["seed"], stdin=text).text
    assert texts(out)["c"] == generate(tiny, *flags, "--seed", 3, "--max-tokens", 5, stdin=text).text


def test_the_budget_holds_and_changes_no_text(tiny, twenty, tmp_path):
    files, expected = twenty
    large = write(tmp_path, {"large.txt": prompt_of(1000) * 400, "huge.txt": "the gate " * (1 << 20)})
    budget = plan(tiny)["smallest_budget"] + (3 << 20)
    said = batch(tiny, files + large, tmp_path / "out", *LONGER, "--budget", f"{budget}B", status=1)
    assert len(re.findall(r"(large|huge)\.txt.*raise the budget", said)) == 2
    assert texts(tmp_path / "out") == texts(expected)
    assert sanitized() or max(r["peak_rss_bytes"] for r in records(tmp_path / "out").values()) <= budget


def test_a_refusal_names_a_budget_that_works(tiny, tmp_path):
    files, flags = write(tmp_path, {"a.txt": "the gate"}), (*SHORT, "--prompt", prompt_of(200))
    said = batch(tiny, files, tmp_path, *flags, "--budget", "1M", status=1)
    batch(tiny, files, tmp_path, *flags, "--budget", re.search(r"smallest that works is (\w+)", said)[1])


def test_a_bad_folder_or_prompt_is_found_before_the_model_is_opened(tmp_path):
    [path] = write(tmp_path, {"a.txt": ""})
    assert "is empty" in failure("batch", "absent.gguf", path, "--out", tmp_path, "--prompt-file", path)
    for out in path, path / "out":
        assert "Not a directory" in failure("batch", "absent.gguf", path, "--out", out)


def test_a_terminal_shows_progress_and_time_left(tiny, twenty, tmp_path):
    flags = (*LONGER, *ONE_THREAD, "--max-batch", 2, "--out", tmp_path)
    with at_terminal("batch", "--model", tiny, *twenty[0][:4], "absent", *flags) as terminal:
        terminal.until(
            r"batch \[=+ +\] [23] of 5 jobs done, 1 failed, \d running at [\d.]+ tok/s, \d+ s left"
        )
        terminal.until("4 of 5: ")
