"""Chromium drives each part of the web page against one real server, which has a key.

With SLUICE_SCREENSHOTS set to a folder, each view is saved there, wide and narrow, light and dark.
"""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest
import scripted
from browser import SHIFT, chromium
from mock_hub import REPO, MockHub
from serving import eventually, own_home, serve

KEY = "sésame"
AUTHORIZED = {"x-api-key": KEY.encode()}
MARKUP = '<img src=x onerror="alert(1)"><b>bold'
ESSAY = """# Gates

A **sluice** holds *water*, as `gate(1)` says.

1. Raise
   - slowly
2. Lower

```c
int x = a < b;
```

| Part | Count |
| --- | ---: |
| Gate | 12 |
"""
HOSTILE = f"{MARKUP} <script>alert(2)</script> [go](javascript:alert(3)) ![pixel](http://127.0.0.1/p.png)"
SCRIPTS = {name: scripted.SCRIPTS[name] for name in ("hello", "think", "forever")}
SCRIPTS |= {"essay": ESSAY, "hostile": HOSTILE}
WIDE, PHONE = (1280, 800), (360, 740)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("web")


@pytest.fixture(scope="module")
def browser(home):
    with chromium(home) as running:
        yield running


@pytest.fixture(scope="module")
def hub(saved):
    mock = MockHub()
    mock.files = {path.name: path.read_bytes() for path in saved("qwen3_moe").iterdir()}
    yield mock
    mock.close()


@pytest.fixture(scope="module")
def server(browser, home, hub):
    """Each token reads a row of embeddings, so the read limit makes replies slow enough to watch."""
    env = own_home(home, hub)
    template = scripted.TEMPLATE.replace(repr(list(scripted.SCRIPTS)), repr(list(SCRIPTS)))
    scripts = {f"<|{cue}|>": script for cue, script in SCRIPTS.items()}
    parrot = scripted.write_model(home / "models/parrot", scripts, template)
    shutil.copytree(parrot, home / "models" / MARKUP)
    flags = [
        "--budget",
        "512M",
        "--read-limit",
        "8M",
        "--prefill-chunk",
        64,
        "--max-draft",
        3,
        "--max-batch",
        2,
    ]
    with serve("--no-model", "--api-key", KEY, "--no-disk-cache", *flags, env=env) as running:
        yield running


def load(server, model, **settings):
    server.reply("/admin/load", {"model": str(model)} | settings, AUTHORIZED)


@pytest.fixture
def page(browser, server, home):
    """A browser that has the key and nothing else, and the parrot loaded. No test may see it misbehave."""
    load(server, home / "models/parrot")
    browser.go(f"{server.url}/web/base.css")
    browser.call("Storage.clearDataForOrigin", origin=server.url, storageTypes="all")
    browser.run("(key) => sessionStorage.setItem('sluice.key', key)", KEY)
    browser.resize(*WIDE)
    browser.prefer("light")
    browser.problems.clear()
    yield browser
    assert browser.problems == []
    assert [url for url in browser.urls if not url.startswith((server.url, "about:", "data:", "blob:"))] == []
    assert browser.texts("main img[src=x], main b:not(.legend b), main script") == []


def look(page, name):
    """Nothing may be wider than the window, and every control must have a name."""
    folder = os.environ.get("SLUICE_SCREENSHOTS")
    too_wide = """() => [...document.querySelectorAll("html, main, #scroller, .card")]
        .filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.id || e.localName)"""
    for size, scheme in ((PHONE, "dark"), (WIDE, "light")):
        page.resize(*size)
        page.prefer(scheme)
        assert page.run(too_wide) == []
        if folder:
            page.screenshot(Path(folder) / f"{name}-{scheme}.png")
    nodes = page.call("Accessibility.getFullAXTree")["nodes"]
    roles = ("button", "link", "textbox", "searchbox", "spinbutton", "combobox", "slider", "progressbar")
    controls = [node for node in nodes if not node["ignored"] and node["role"]["value"] in roles]
    assert controls
    assert [node for node in controls if not node["name"]["value"]] == []


def say(page, text, words="first after"):
    """Waits for those words under the reply."""
    count = len(page.texts(".reply"))
    page.fill("#draft", text)
    page.press("Enter")
    return page.wait(f".reply:nth-child({2 * count + 2}) footer", words)


def saved_records(page, store, *added):
    return page.run(
        """(store, added) => new Promise((resolve) => {
            indexedDB.open("sluice").onsuccess = ({target}) => {
                const records = target.result.transaction(store, "readwrite").objectStore(store);
                added.forEach((record) => records.put(record));
                records.getAll().onsuccess = (event) => resolve(event.target.result);
                target.result.close();
            };
        })""",
        store,
        added,
    )


def test_the_key_is_asked_for_and_kept_and_forgotten(page, server):
    page.run("() => sessionStorage.clear()")
    page.open(server.url)
    page.wait("#key-dialog")
    look(page, "key")
    page.type("wrong")
    page.press("Enter")
    page.wait("#key-wrong")
    page.fill("#key-dialog [name=key]", KEY)
    page.press("Enter")
    page.wait("#forget-key")
    page.open(server.url)
    say(page, "hi")
    assert page.run("() => localStorage.length") == 0
    page.click("#forget-key")
    page.wait("#key-dialog")


def test_the_page_loads_by_path_with_the_token_of_web_and_only_by_name_without(browser, server, home):
    def pick(name):
        browser.fill("#model-name", name)
        browser.press("Enter")

    with serve("--no-open", "--budget", "96M", command="web", env=own_home(home)) as own:
        browser.open(own.url)
        browser.wait("#listed-only", "sluice web")
        pick(str(home / "models/parrot"))
        browser.wait("#fit-verdict.bad", "needs a key")
        browser.fill("#model-name", "parr")
        browser.click("#local-models button", "parrot")
        browser.wait("#fit-verdict.good")
        browser.click("#load")
        browser.wait("#loaded", "parrot is loaded")

        browser.go((home / f"cache/sluice/web/{own.port}.html").as_uri())
        browser.wait("#welcome", "parrot is ready")
        assert browser.run("() => location.href") == f"{own.url}/#chat"
        browser.open(f"{own.url}/#models")
        browser.wait("#local-models button")
        assert browser.texts("#listed-only") == []
        pick(str(home / "models" / MARKUP))
        browser.wait("#fit-verdict.good")
        browser.click("#load")
        browser.wait("#status", MARKUP)
        browser.go("about:blank")
    browser.urls.clear()


def test_a_chat_by_keyboard_alone_has_markdown_and_outlives_the_page(page, server):
    page.open(server.url)
    page.wait("#welcome", "parrot is ready")
    look(page, "welcome")
    page.type("First line")
    page.press("Enter", SHIFT)
    page.type("@think")
    page.press("Enter")
    page.wait(".reply footer", "tok/s")
    assert page.texts(".bubble, .reply .body, .reasoning p") == ["First line\n@think", "Forty-two."]
    page.tab_to(".reasoning summary")
    page.press("Enter")
    page.wait(".reasoning p", "Let me ponder.")
    page.tab_to("#draft")
    page.type("@essay")
    page.press("Enter")
    page.wait(".reply:nth-child(4) footer", "tok/s")
    parts = {"h3": ["Gates"], "strong": ["sluice"], "ol ul li": ["slowly"], "pre": ["int x = a < b;"]}
    assert {selector: page.texts(f".body {selector}") for selector in parts} == parts
    look(page, "chat")

    page.tab_to("#new-chat")
    page.press("Enter")
    page.type("Another")
    page.press("Enter")
    page.wait(".reply footer", "tok/s")
    page.open(server.url)
    page.wait("#conversations a")
    assert page.texts("#conversations a") == ["Another", "First line"]
    page.tab_to("#chat-search")
    page.type("forty")
    page.press("Tab")
    page.press("Enter")
    page.wait(".body td", "12")

    page.tab_to("#chat-export")
    page.press("Enter")
    assert ESSAY.strip() in page.downloaded("First line.md").read_text()
    page.tab_to("#chat-delete")
    page.press("Enter")
    page.press("Tab", SHIFT)
    page.press("Enter")
    page.wait("#welcome")
    assert [
        (record["version"], len(record["messages"])) for record in saved_records(page, "conversations")
    ] == [(1, 2)]


def test_a_reply_shows_its_progress_and_can_be_stopped_edited_and_tried_again(page, server):
    page.open(server.url)
    page.fill("#draft", "word " * 12_000)
    page.press("Enter")
    assert "Reading the prompt" in page.wait(".reply footer", "left")
    page.click("#send", "Stop")
    page.click(".question button", "Edit")
    page.fill(".editor textarea", "@forever")
    page.click(".editor button", "Send")
    page.wait(".reply .body", "again and again")
    page.press("Escape")
    page.wait(".reply footer", "Stopped")
    eventually(lambda: server.health()["running"] == 0)

    page.click("#chat-settings")
    page.fill("[name=title]", "Named")
    page.fill("#settings-form [name=max_tokens]", "2")
    look(page, "settings")
    page.press("Enter")
    page.wait("#conversations a", "Named")
    page.click(".reply button", "Try again")
    assert "2 tokens" in page.wait(".reply footer", "cut short")
    assert page.texts(".bubble") == ["@forever"]


def test_what_goes_wrong_is_said(page, server, home):
    load(server, home / "models/parrot", context_window=100)
    page.open(server.url)
    say(page, "long " * 40, "Try again")
    page.wait(".reply .bad", "exceeds the context window")
    server.reply("/admin/unload", b"", AUTHORIZED)
    page.wait("#status", "No model")
    page.click(".reply button", "Try again")
    page.wait(".reply .bad", "No model is loaded")

    future = {"id": "z", "version": 2, "turns": "unknown"}
    saved_records(page, "conversations", future)
    page.open(f"{server.url}/#chat")
    page.wait("#alert", "newer Sluice")
    page.wait("#conversations a", "long")
    assert future in saved_records(page, "conversations")


def test_output_and_names_stay_text(page, server):
    page.open(server.url)
    say(page, f"{MARKUP} @hostile")
    assert page.texts(".reply .body") == [HOSTILE.split("![")[0] + "pixel"]
    assert page.texts(".body *") == page.texts(".body p, .body a[href^=http][rel~=noreferrer]")
    assert page.texts(".bubble, #conversations a, #chat-title") == [f"{MARKUP} @hostile"] * 3
    refused = "() => { try { document.body.innerHTML = 'x'; } catch (error) { return error.name; } }"
    assert page.run(refused) == "TypeError"
    page.click("nav a", "Models")
    page.click("#local-models button", MARKUP)
    page.wait("#fit-verdict", "fits")
    page.click("#load")
    page.wait("#status", MARKUP)
    page.problems[:] = [problem for problem in page.problems if "TrustedHTML" not in str(problem)]


MARKDOWN = {
    "a *b* **c** ***d*** ~~e~~": "<p>a <em>b</em> <strong>c</strong> "
    "<strong><em>d</em></strong> <del>e</del></p>",
    "**a *b* c** *d **e** f*": "<p><strong>a <em>b</em> c</strong> <em>d <strong>e</strong> f</em></p>",
    "snake_case_name 2 * 3 * 4 _a_ \\*b\\*": "<p>snake_case_name 2 * 3 * 4 <em>a</em> *b*</p>",
    "``a ` *b*`` **c `**` d**": "<p><code>a ` *b*</code> <strong>c <code>**</code> d</strong></p>",
    "[a *b*](http://127.0.0.1/c_(d)), http://127.0.0.1/e.": "<p><a>a <em>b</em></a>, <a>http://127.0.0.1/e</a>.</p>",
    "[a](data:text/html,b) [c](//d)": "<p>[a](data:text/html,b) [c](//d)</p>",
    "> a\n> - b\n\n---\n## c ##": "<blockquote><p>a</p><ul><li><p>b</p></li></ul></blockquote><hr><h4>c</h4>",
    "a\n1. b\n  - c\n\n2. d\n\ne": "<p>a</p><ol><li><p>b</p><ul><li><p>c</p></li></ul></li>"
    "<li><p>d</p></li></ol><p>e</p>",
    "- a\n  ````\n  ```\n\n   b\n  ````": "<ul><li><p>a</p><figure><pre><code>```\n\n b</code></pre>"
    "</figure></li></ul>",
    "**open\n```py\n# unfinished": "<p>**open</p><figure><pre><code># unfinished</code></pre></figure>",
    "a|b\n-|:-:\n`c\\|d`|e": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td><code>c|d</code></td><td>e</td></tr></tbody></table></div>",
}


def test_markdown(page, server):
    page.open(server.url)
    render = """async (texts) => {
        const {markdown} = await import("./web/markdown.js");
        return texts.map((text) => markdown(text).map((block) => block.outerHTML).join("")
            .replace(/<figcaption>.*?<.figcaption>/g, "").replace(/<(\\w+) [^>]*>/g, "<$1>"));
    }"""
    assert dict(zip(MARKDOWN, page.run(render, list(MARKDOWN)), strict=True)) == MARKDOWN
    # Each must come to an end, and keep its last word.
    floods = [
        "a\n" + piece * 3000 + "\nend" for piece in (">", "- ", "*a ", "[", "a`", "**_", "[a](", "\n#\n1.\n|")
    ]
    assert all("end" in html for html in page.run(render, floods))


def test_a_batch_is_followed_live_and_resumes_and_one_bad_file_fails_alone(page, server, home):
    files = {"a/report.txt": b"@essay", "b/report.txt": "@think\r\n".encode("utf-16"), MARKUP: b"@hostile"}
    files |= {"scan.pdf": b"%PDF-1.7\n\0\1", "huge.txt": b"x" * 210_000, "loop.txt": b"@forever"}
    for name, content in files.items():
        (home / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "in" / name).write_bytes(content)
    page.open(f"{server.url}/#batch")
    page.upload("#batch-files", [home / "in" / name for name in files])
    page.fill("#batch-form [name=prompt]", "Summarise.")
    page.fill("#batch-form [name=max_tokens]", "100000")
    page.click("#batch-run", "Run 5 files")
    page.wait("#jobs .running", "again and")
    page.wait("#batch-summary", "3 of 6 files done · 2 failed")
    look(page, "batch")
    page.click("#batch-run", "Pause")
    eventually(lambda: server.health()["running"] == 0)

    page.open(f"{server.url}/#batch")
    page.wait("#batch-summary", "3 of 6 files done · 2 failed")
    assert page.texts("#jobs .name") == [Path(name).name for name in files]
    pdf, huge = page.texts("#jobs .failed .status")
    assert ("PDF" in pdf, "context window" in huge) == (True, True)
    page.click("#jobs summary", "loop.txt")
    page.click("#jobs [open] button", "Remove")
    (home / "in/late.txt").write_text("Late")
    page.drop("#drop", [home / "in/late.txt"])
    before = len(page.urls)
    page.click("#batch-run", "Run 2 files")
    page.wait("#batch-summary", "4 of 6 files done · 2 failed")
    assert sum("completions" in url for url in page.urls[before:]) == 2

    page.click("#batch-download")
    with zipfile.ZipFile(page.downloaded("*.zip")) as archive:
        outputs = {name: archive.read(name).decode().strip() for name in archive.namelist()}
    assert {name: text for name, text in outputs.items() if name.endswith(".out.txt")} == {
        "report.out.txt": ESSAY.strip(),
        "report-2.out.txt": "Forty-two.",
        "_img src=x onerror=_alert(1)___b_bold.out.txt": HOSTILE,
        "late.out.txt": scripted.HELLO,
    }
    assert json.loads(outputs["late.meta.json"])["settings"]["prompt"] == "Summarise."
    load(server, home / "models/parrot", model_name="another")
    page.wait("#batch-run", "Run 5 files")


def test_a_batch_takes_a_named_encoding_and_does_again_what_was_cut_or_is_stale(page, server, tmp_path):
    """The stored records are as the first release wrote them, but for the one with a fingerprint."""
    settings = {"prompt": "Read.", "max_tokens": 1024, "temperature": 0}

    def record(name, finish, tokens, **more):
        reply = {"content": "Old", "reasoning": "", "model": "parrot", "finish": finish}
        reply |= {"usage": {"completion_tokens": tokens}, "figures": {"ttft_s": 1}}
        job = {"version": 1, "id": name, "name": name, "bytes": 2, "text": "Hi", "notice": None}
        return job | {"settings": settings, "reply": reply} | more

    page.open(f"{server.url}/#batch")
    old = [record("0 whole", "stop", 9), record("1 limit", "length", 1024), record("2 cut", "length", 700)]
    saved_records(page, "batch", *old, record("3 stale", "stop", 9, fingerprint="0" * 16))
    page.open(f"{server.url}/#batch")
    page.wait("#batch-summary", "2 of 4 files done · 1 failed")

    (tmp_path / "note.txt").write_bytes("шлюз".encode("cp1251"))
    page.upload("#batch-files", [tmp_path / "note.txt"])
    page.wait("#jobs .failed", "not UTF-8")
    page.fill("#batch-encoding", "cp1251")
    page.upload("#batch-files", [tmp_path / "note.txt"])
    page.click("#batch-run", "Run 3 files")
    page.wait("#batch-summary", "5 of 6 files done · 1 failed")
    eventually(lambda: sum("fingerprint" in job for job in saved_records(page, "batch")) == 3)
    jobs = saved_records(page, "batch")
    assert [job["reply"]["content"] for job in jobs[:4]] == ["Old", "Old", scripted.HELLO, scripted.HELLO]
    assert jobs[-1]["text"] == "шлюз"


def test_a_batch_keeps_a_reply_that_filled_the_context_and_not_one_that_the_budget_cut(
    page, server, home, tmp_path
):
    load(server, home / "models/parrot", context_window=100)
    (tmp_path / "loop.txt").write_text("@forever")
    page.open(f"{server.url}/#batch")
    page.upload("#batch-files", [tmp_path / "loop.txt"])
    page.fill("#batch-form textarea", "{text}")
    page.click("#batch-run", "Run 1 file")
    page.wait("#jobs .done", "cut short by a limit")
    eventually(lambda: "reply" in saved_records(page, "batch")[0])
    (job,) = saved_records(page, "batch")
    assert (job["reply"]["finish"], job["reply"]["figures"]["finish"]) == ("length", "context_full")

    job["reply"]["figures"]["finish"] = "budget_full"
    saved_records(page, "batch", job)
    page.open(f"{server.url}/#batch")
    page.wait("#jobs .failed", "The budget cut the reply short")


def test_a_batch_takes_a_double_click_and_a_prompt_of_spaces(page, server, tmp_path):
    for name in "a.txt", "b.txt":
        (tmp_path / name).write_text("@think")
    page.open(f"{server.url}/#batch")
    page.upload("#batch-files", [tmp_path / "a.txt", tmp_path / "b.txt"])
    page.wait("#batch-run", "Run 2 files")
    page.run("""() => {
        const remove = document.querySelector("#jobs .actions").lastChild;
        remove.click(), remove.click();
    }""")
    page.fill("#batch-form [name=prompt]", " ")
    page.click("#batch-run", "Run 1 file")
    page.wait("#jobs .done", "Forty-two.")
    assert page.texts("#jobs .name") == ["b.txt"]


def test_a_hub_model_is_judged_downloaded_and_loaded(page, server, hub):
    server.reply("/admin/unload", b"", AUTHORIZED)
    page.open(server.url)
    page.wait("#loaded", "No model is loaded")
    page.fill("#model-name", "org/absent")
    page.press("Enter")
    page.wait("#fit-verdict.bad", "org/absent")
    page.fill("#model-name", REPO)
    page.press("Enter")
    page.wait("#fit-verdict.good", "fits whole in 512M")
    assert float(page.wait("#fit-speed dd").split()[0].replace(",", "")) > 0
    page.fill("#fit-form [name=budget]", "8M")
    page.press("Tab")
    smallest = page.wait("#fit-verdict.bad", "does not fit in 8M").split()[-1].rstrip(".")
    page.tab_to("#budget-slider")
    page.press("End")
    page.press("Home")
    page.wait("#fit-verdict.good", f"runs in {smallest} by streaming")
    look(page, "models")

    def stall(handler, name):
        handler.send_content(name, cut=len(hub.files[name]) // 2)
        hub.closing.wait()

    hub.faults = [stall]
    page.click("#pull")
    page.wait("#loaded-detail", " of ")
    look(page, "download")
    page.click("#cancel-load")
    page.wait("#loaded", "No model is loaded")
    page.click("#pull:not([aria-disabled=true])")
    page.wait("#local-models", REPO)
    assert (server.health()["state"], page.texts("#alert")) == ("no_model", [])
    eventually(lambda: page.texts("#load") == ["Load"])
    page.click("#load")
    page.wait("#loaded", "repo is loaded")
    assert server.reply("/machine", headers=AUTHORIZED)["budget_bytes"] == int(smallest[:-1]) << 20
    page.click("#unload")
    page.wait("#status", "No model")


def test_the_engine_is_shown_live_through_a_race(page, server, saved):
    load(server, saved("qwen3_moe"), drafter=str(saved("qwen3_moe")))
    page.open(f"{server.url}/#engine")
    page.wait("#map-caption", "0 of ")
    picture = "() => document.getElementById('map').toDataURL()"
    empty = page.run(picture)
    page.fill("#race-form [name=max_tokens]", "24")
    page.press("Enter")
    assert "× the speed" in page.wait("#race-verdict.good", "Identical")
    speculative, plain = page.texts(".lane .output")
    assert speculative == plain != ""
    assert ["tokens a pass" in text for text in page.texts(".lane .hint")] == [True, False]

    engine = server.reply("/engine", headers=AUTHORIZED)
    decode = engine["decode"]
    shares = {limit: share or 0 for limit, share in decode["shares"].items()}
    eventually(lambda: len(page.texts("#passes span")) == len(decode["passes"]))
    page.wait("#map-caption", f"{sum(map(str.isupper, engine['map']))} of {len(engine['map'])} experts")
    page.wait("#engine-figures", f"{decode['accepted']} of {decode['drafted']}")
    page.wait("#time-shares", "Drafting")
    page.wait("#limits-verdict", f"Replies are nearest to the {max(shares, key=shares.get)}")
    assert "B/s" in page.wait("#limits tr", "Disk")
    assert page.run(picture) != empty
    look(page, "engine")


def test_a_race_notices_different_output(page, server, saved, near_copy):
    load(server, saved("qwen3_moe"), drafter=str(near_copy("qwen3_moe")), accept_top_k=64)
    page.open(f"{server.url}/#engine")
    page.click("#race-start")
    page.wait("#race-verdict", "Different, as --accept-top-k allows")


def test_themes_and_a_phones_list_of_conversations(page, server):
    def is_dark():
        return int(page.run("() => getComputedStyle(document.body).backgroundColor")[4:].split(",")[0]) < 128

    page.resize(*PHONE)
    page.open(server.url)
    assert not is_dark()
    page.prefer("dark")
    assert is_dark()
    page.click("#theme")
    page.open(server.url)
    assert not is_dark()

    say(page, "One")
    assert page.texts("#conversations a") == []
    page.click("#show-sidebar")
    page.click("#new-chat")
    page.wait("#welcome")
    page.click("#show-sidebar")
    page.click("#conversations a", "One")
    page.wait(".reply", scripted.HELLO)
