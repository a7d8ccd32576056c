"""The routes that the web page uses, and `sluice web`."""

import json
import re
import shutil

import pytest
from generation import sanitized
from harness import BUILD, ROOT, failure, run
from serving import CHAT, COMPLETIONS, CONVERSATIONAL, body_for, eventually, nonce, own_home, serve

FOREVER = {"prompt": "<|forever|>", "max_tokens": 60, "temperature": 0}


def test_the_page_is_built_in_as_it_is_written(server):
    files = sorted((ROOT / "web").iterdir())
    types = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
    for path, file in [("/", ROOT / "web/index.html"), *((f"/web/{file.name}", file) for file in files)]:
        with server.open(path) as response:
            assert (response.read(), response.headers.get_content_type()) == (
                file.read_bytes(),
                types[file.suffix],
            )
            assert "default-src 'none'" in response.headers["Content-Security-Policy"]
    for path in ("/web/", "/web/../README.md", "/web/absent.js"):
        server.refusal(path, status=404)


def test_the_fingerprint_follows_the_template(scripted_model, tmp_path):
    model, seen = shutil.copytree(scripted_model, tmp_path / "model"), []
    with serve("--no-model", admin=True) as server:
        for template in "A", "A", "B":
            (model / "chat_template.jinja").write_text(template)
            server.reply("/admin/load", {"model": str(model)})
            seen.append(server.health()["fingerprint"])
    assert seen[0] == seen[1] != seen[2]


def test_uploads_become_text(server):
    text = "Café “au lait”\nfin\n"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert server.reply("/text/decode", text.replace("\n", "\r\n").encode(encoding))["text"] == text
    assert "not UTF-8" in server.refusal("/text/decode", text.encode("cp1252"))["message"]
    assert server.reply("/text/decode?encoding=cp1252", text.encode("cp1252"))["text"] == text
    assert "klingon" in server.refusal("/text/decode?encoding=klingon", b"a")["message"]
    assert server.reply("/text/decode", b"")["text"] == ""
    assert "PDF" in server.refusal("/text/decode", b"%PDF-1.7\n\0\1\2")["message"]
    assert "budget" in server.refusal("/text/decode", b"x" * 2_000_000, status=413)["message"]


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_a_stream_tells_its_progress_if_asked(server, path):
    def comments(**more):
        with server.open(path, body_for(path, nonce() + "@forever", 3000, stream=True, **more)) as response:
            return [json.loads(line[2:]) for line in response if line.startswith(b": ")]

    assert comments() == []
    reports = comments(x_sluice={"progress": True})
    counts = [report["read"] + report["generated"] for report in reports]
    assert counts == sorted(set(counts))
    assert reports[-1]["read"] == reports[-1]["prompt_tokens"]
    assert 0 < reports[-1]["generated"] <= 3000


def test_a_request_can_do_without_speculation_and_gets_the_same_logits(scripted_model):
    with serve(scripted_model, "--drafter", scripted_model, "--max-draft", 3, "--budget", "256M") as server:

        def figures(speculation, **more):
            own = {"speculation": speculation, "logits_hash": True}
            return server.reply(COMPLETIONS, FOREVER | {"x_sluice": own} | more)["x_sluice"]

        plain = figures(False)
        assert (plain["drafted_tokens"], plain["tokens_per_pass"]) == (0, 1)
        eventually(lambda: server.reply("/engine")["decode"]["tokens"] == 59)
        decode = server.reply("/engine")["decode"]
        assert (len(decode["passes"]), decode["drafted"]) == (59, 0)

        drafted = figures(True)
        assert drafted["tokens_per_pass"] > 3
        assert drafted["logits_hash"] == plain["logits_hash"] != figures(True, max_tokens=59)["logits_hash"]
        assert server.reply(COMPLETIONS, FOREVER)["x_sluice"]["logits_hash"] is None
        assert (
            "speculation"
            in server.refusal(COMPLETIONS, FOREVER | {"x_sluice": {"speculation": 1}})["message"]
        )

        decode = server.reply("/engine")["decode"]
        assert decode["drafted"] >= decode["accepted"] == decode["tokens"] - len(decode["passes"]) > 0
        assert 0 < decode["draft_s"] + decode["disk_s"] + decode["compute_s"] <= decode["s"]
        assert [limit for limit, share in decode["shares"].items() if share] == [
            "disk",
            "memory",
            "arithmetic",
        ]


def after_a_prompt(server):
    """A reply is sent just before its last pass is noted."""
    return eventually(lambda: (engine := server.reply("/engine"))["prefill"]["tokens"] and engine)


def test_the_map_shows_the_experts_that_transformers_chooses(saved):
    import oracle
    import torch

    folder, prompt = saved("qwen3_moe"), [5, 70, 200]
    with torch.inference_mode():
        routers = oracle.load(folder)(torch.tensor([prompt]), output_router_logits=True).router_logits
    with serve(folder, "--budget", "256M") as server:
        assert set(server.reply("/engine")["map"]) == {"a"}
        server.reply(COMPLETIONS, {"prompt": prompt, "max_tokens": 1})
        engine = after_a_prompt(server)
    assert engine["prefill"]["tokens"] == len(prompt)
    rows = re.findall("." * engine["experts"], engine["map"])
    for row, logits in zip(rows, routers, strict=True):
        chosen = logits.topk(engine["active_experts"]).indices
        assert {i for i, letter in enumerate(row) if letter == "J"} == set(chosen[-1].tolist())
        assert {i for i, letter in enumerate(row) if letter not in "aA"} <= set(chosen.flatten().tolist())


def test_a_gpu_has_its_own_budget_and_a_link(saved):
    emulated = BUILD / "sluice-emulated"
    if not emulated.exists():
        pytest.skip("there is no emulator on this CPU")
    with serve("--no-model", program=emulated, admin=True) as server:
        order = {"model": str(saved("qwen3_moe")), "device": "cuda", "gpu_budget": "1G"}
        assert "tpu" in server.refusal("/admin/load", order | {"device": "tpu"})["message"]
        server.reply("/admin/load", order)
        server.reply(COMPLETIONS, {"prompt": [5, 70], "max_tokens": 1})
        engine = after_a_prompt(server)
        assert (engine["device"], sum(engine["memory"].values())) == ("cuda", 1 << 30)
        assert engine["prefill"]["shares"]["link"] > 0 < server.reply("/machine")["link_ceiling_bytes_s"]


@pytest.fixture(scope="module")
def planner(saved, tmp_path_factory):
    """It has too little memory to measure in, and its model streams."""
    folder = tmp_path_factory.mktemp("home")
    home = own_home(folder)
    shutil.copytree(saved("qwen3_moe"), folder / "models/sparse")
    (folder / "models/cut.gguf").write_bytes(b"GGUF\3\0\0\0")
    with serve(
        saved("dense-large", "BF16"), "--budget", "72M", "--no-disk-cache", env=home, admin=True
    ) as server:
        yield server


def test_local_models_are_listed_with_their_problems(planner):
    models = {model["name"].split("/")[-1]: model for model in planner.reply("/admin/models")["models"]}
    assert (models["sparse"]["family"], models["sparse"]["problem"]) == ("qwen3_moe", None)
    assert next(model for name, model in models.items() if "cut" in name)["problem"]


def test_a_plans_memory_comes_from_the_weights_and_goes_back(planner, tiny):
    def streamed():
        reply = planner.reply(
            COMPLETIONS, {"prompt": " the", "max_tokens": 4, "x_sluice": {"logits_hash": True}}
        )
        return reply["x_sluice"]["logits_hash"]

    def kept():
        """The map is drawn a moment after a reply has gone."""
        return planner.reply("/engine")["map"].count("A")

    logits = streamed()
    assert streamed() == logits
    before = kept()
    assert 0 < before < len(planner.reply("/engine")["map"])
    plan = planner.reply("/admin/plan", {"model": str(tiny)})
    assert (plan["fits"], plan["speed"], sum(plan["memory"].values())) == (True, None, 72 << 20)
    assert "doctor" in plan["speed_unknown"]
    eventually(lambda: kept() < before, 5)
    assert streamed() == logits
    eventually(lambda: kept() == before, 5)
    assert sanitized() or planner.metric("peak_rss_bytes") <= 72 << 20


@pytest.mark.parametrize(
    ("change", "status"),
    [({"model": "./absent.gguf"}, 404), ({"budget": "lots"}, 400), ({"tokens": 10**6}, 400)],
)
def test_plans_that_are_refused(planner, tiny, change, status):
    planner.refusal("/admin/plan", {"model": str(tiny)} | change, status=status)
    assert planner.health()["state"] == "ready"


def test_the_smallest_budget_loads(planner, tiny):
    plans = [planner.reply("/admin/plan", {"model": str(tiny), "budget": size}) for size in ("1M", "8G")]
    assert [plan["fits"] for plan in plans] == [False, True]
    [smallest] = {plan["smallest_budget"] for plan in plans}
    planner.refusal("/admin/load", {"model": str(tiny), "budget": smallest - (6 << 20)})
    planner.reply("/admin/load", {"model": str(tiny), "budget": smallest})
    planner.reply(CHAT, body_for(CHAT, "hi", 3, tools=[]))


def test_web_hands_its_token_to_the_browser_alone(scripted_model, tmp_path):
    browser, opened = tmp_path / "a browser", tmp_path / "opened"
    browser.write_text(f'#!/bin/sh\necho "$@" >>{opened}\n')
    browser.chmod(0o700)
    opened.touch()
    env = {"BROWSER": str(browser), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with serve(command="web", env=env) as server:
        again, file = ("web", "--port", server.port), tmp_path / f"cache/sluice/web/{server.port}.html"
        eventually(opened.read_text)
        assert "already runs" in failure(*again, scripted_model, env=env)
        for flags, variables in ((["--no-open"], env), ([], env | {"BROWSER": "no-such-browser"})):
            said = run(*again, *flags, env=variables).stderr.decode()
            assert f"open {server.url}/ in a browser, or {file}" in said
        assert run(*again, env=env).returncode == 0
        assert run(*again, env=env | {"XDG_CACHE_HOME": str(tmp_path / "another user's")}).returncode == 0
        eventually(
            lambda: sorted(opened.read_text().splitlines()) == [str(file), str(file), f"{server.url}/"]
        )

        token = re.search(rf"url={server.url}/#token=([0-9a-f]{{32}})", file.read_text())[1]
        assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        order = {"model": str(scripted_model)}
        for wrong in {}, {"Authorization": f"Bearer {token[:-1]}"}:
            server.refusal("/admin/load", order, wrong, status=403)
        server.reply("/admin/load", order, {"Authorization": f"Bearer {token}"})
        assert token not in server.log()
    assert not file.exists()
    assert "--drafter" in failure("web", "--port", 0, "--drafter", scripted_model, status=2)
