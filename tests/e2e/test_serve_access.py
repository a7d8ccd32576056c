"""Who may use the server, and the routes that manage it."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import failure
from mock_hub import REPO
from prometheus_client.parser import text_string_to_metric_families
from serving import CHAT, COMPLETIONS, MESSAGES, body_for, eventually, own_home, serve

HI = body_for(CHAT, "hi", 3)


def test_unknown_paths_and_methods(server):
    for path in ("/web", "/v1/chat", "/v1/messages/batches", "/healthz"):
        server.refusal(path, {}, status=404)
    message = server.refusal("/v1/embeddings", {"input": "hi"}, status=404)["message"]
    assert message.startswith(f"this server does not offer /v1/embeddings; its APIs are {CHAT}, ")
    with server.open(CHAT) as response:
        assert (response.status, response.headers["Allow"]) == (405, "POST")


def test_it_listens_on_loopback_unless_told_otherwise(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert "--allow-no-key" in failure("serve", "--no-model", "--host", "0.0.0.0", "--port", 0)
    assert "--port" in failure("serve", "--no-model", "--port", server.port)
    with serve("--no-model", "--host", "0.0.0.0", "--allow-no-key") as other:
        assert other.health()["state"] == "no_model"


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:8080", 200), ("rebound.example", 403), ("127.0.0.1.example", 403)],
)
def test_hosts(server, host, status):
    for path in ("/health", "/"):
        with server.open(path, headers={"Host": host}) as response:
            assert response.status == status


def test_a_refusal_names_the_flag_that_allows_it(server):
    docker, page = {"Host": "host.docker.internal:8080"}, {"Origin": "http://page.example"}
    assert "--allow-host" in server.refusal(CHAT, HI, docker, status=403)["message"]
    assert "--allow-origin" in server.refusal(CHAT, HI, page, status=403)["message"]
    with serve(
        "--no-model", "--allow-host", "host.docker.internal", "--allow-origin", page["Origin"]
    ) as open_server:
        open_server.reply("/health", headers=docker)
        with open_server.open(
            CHAT, headers=page | {"Access-Control-Request-Headers": "content-type"}, method="OPTIONS"
        ) as response:
            assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (200, page["Origin"])
            assert response.headers["Access-Control-Allow-Headers"] == "content-type"


@pytest.mark.parametrize("origin", ["http://page.example", "null", "http://127.0.0.1:1"])
def test_a_foreign_origin_gets_no_work_and_is_not_reflected(server, origin):
    before = server.metric("prompt_tokens_total")
    with server.open(CHAT, HI, {"Origin": origin}) as response:
        assert response.status == 403
        assert origin not in str(response.headers)
    assert server.metric("prompt_tokens_total") == before
    server.reply(CHAT, HI, {"Origin": server.url})


@pytest.mark.parametrize("given", ["flag", "environment"])
def test_a_key_guards_all_but_health_and_the_page(scripted_model, given):
    options = {"env": {"SLUICE_API_KEY": "secret"}} if given == "environment" else {}
    with serve(scripted_model, *([] if options else ["--api-key", "secret"]), **options) as server:
        server.reply("/health")
        for path in ("/", "/web/app.js"):
            with server.open(path) as response:
                assert response.status == 200
        managing = (f"/admin/{name}" for name in ("models", "plan", "pull", "unload"))
        for path in ("/v1/models", "/metrics", "/machine", "/engine", "/text/decode", "/nothing", *managing):
            assert server.refusal(path, status=401)["code"] == "invalid_api_key"
        for wrong in (
            {"Authorization": "secret"},
            {"Authorization": "Bearer secre"},
            {"x-api-key": "secrets"},
            {"x-api-key": ""},
        ):
            assert server.refusal(MESSAGES, HI, wrong, status=401)["type"] == "authentication_error"
        server.reply(CHAT, HI, {"Authorization": "Bearer secret", "Host": "any.example"})
        server.reply(CHAT, HI, {"x-api-key": "secret"})


def test_an_empty_key_is_not_taken_for_none():
    for command in "serve", "web":
        said = failure(command, "--no-model", "--port", 0, env={"SLUICE_API_KEY": ""}, status=2)
        assert "SLUICE_API_KEY is empty" in said


def test_a_client_cannot_write_a_line_of_the_log_or_steer_a_terminal(server):
    for name, logged in {
        "a%0Asluice:%20b%1B[2J": "a sluice: b [2J",
        "c%C2%9B2J%C2%85%7F": "c 2J  ",
        "d%9B2J%C2": "d 2J ",
        "e%E2%80%A8%E2%80%AE%C3%A9%E2%80%9B": "e  é‛",
    }.items():
        server.refusal(f"/web/{name}", status=404)
        assert f"'{logged}'" in server.log()


def test_metrics_and_machine(server):
    def samples():
        with server.open("/metrics") as response:
            return {
                s.name: s.value
                for family in text_string_to_metric_families(response.read().decode())
                for s in family.samples
            }

    before, usage, after = samples(), server.reply(CHAT, HI)["usage"], samples()
    assert (
        after["sluice_generated_tokens_total"] - before["sluice_generated_tokens_total"]
        == usage["completion_tokens"]
    )
    assert 0 < after["sluice_peak_rss_bytes"] <= after["sluice_budget_bytes"] == 512 << 20
    machine = server.reply("/machine")
    assert machine.pop("link_ceiling_bytes_s") is None
    assert all(value > 0 for key, value in machine.items() if "ceiling" in key)


class TestAdmin:
    def test_loading_with_overrides_and_unloading(self, scripted_model, tmp_path):
        with serve("--no-model", admin=True, env=own_home(tmp_path)) as server:
            assert "/admin/load" in server.refusal(CHAT, HI, status=503)["message"]
            assert server.reply("/v1/models")["data"] == []
            overrides = {
                "budget": "200M",
                "context_window": 900,
                "kv_bits": 8,
                "enable_thinking": False,
                "model_name": "polly",
            }
            overrides |= {"drafter": str(scripted_model), "mode": "draft", "max_draft": 3, "tree": "off"}
            assert server.reply("/admin/load", {"model": str(scripted_model)} | overrides)["state"] == "ready"
            [model] = server.reply("/v1/models")["data"]
            assert (model["id"], model["context_length"], server.metric("budget_bytes")) == (
                "polly",
                900,
                200 << 20,
            )
            assert server.reply(CHAT, body_for(CHAT, "hi", tools=[]))["x_sluice"]["tokens_per_pass"] > 2
            server.assert_prompt(
                CHAT,
                body_for(CHAT, "a", tools=[]),
                "<|im_start|>user\na<|im_end|><|im_start|>assistant\n<think></think>(low)<|hello|>",
            )
            assert server.reply("/admin/unload", b"")["state"] == "no_model"
            server.refusal(CHAT, HI, status=503)

    @pytest.mark.parametrize(
        ("change", "status", "named"),
        [
            ({"model": "./absent.gguf"}, 404, "absent"),
            ({"budget": "1M"}, 400, "smallest that works"),
            ({"budget": "lots"}, 400, "lots"),
            ({"mode": "psychic"}, 400, "psychic"),
            ({"model": None}, 400, "model"),
        ],
    )
    def test_a_load_that_fails_leaves_the_old_model(self, scripted_model, tiny, change, status, named):
        with serve(scripted_model, admin=True) as server:
            assert (
                named
                in server.refusal("/admin/load", {"model": str(tiny)} | change, status=status)["message"]
            )
            assert server.reply(CHAT, HI)["model"] == "parrot"

    def test_a_load_waits_for_requests_and_can_be_cancelled(self, scripted_model, tiny):
        with serve(scripted_model, admin=True) as server, ThreadPoolExecutor(1) as pool:
            assert server.reply("/admin/load/cancel", b"") == {"cancelled": False}
            with server.open(COMPLETIONS, {"prompt": "<|forever|>", "max_tokens": 190_000, "stream": True}):
                load = pool.submit(server.refusal, "/admin/load", {"model": str(tiny)}, status=409)
                eventually(lambda: (server.health()["load"] or {}).get("stage") == "waiting")
                assert server.ask("/health")[0] == 503
                assert "cancel" in server.refusal("/admin/unload", b"", status=409)["message"]
                assert server.reply("/admin/load/cancel", b"") == {"cancelled": True}
                assert load.result()["message"] == "cancelled"
            assert server.reply(CHAT, HI)["model"] == "parrot"

    def test_a_budget_above_the_servers_own_is_a_warning(self, scripted_model):
        with serve("--no-model", "--budget", "200M", admin=True) as server:
            order = {"model": str(scripted_model)}
            assert server.reply("/admin/load", order | {"budget": "200M"})["warnings"] == []
            warnings = server.reply("/admin/load", order | {"budget": "100T"})["warnings"]
            assert "above the server's own of 200M" in warnings[-1]

    def test_a_models_budget_leaves_with_it(self, scripted_model):
        """Requests share 11M of the server's own budget, and 16M of this model's."""
        large = HI | {"user": "x" * 2_500_000}
        with serve("--no-model", "--budget", "200M", admin=True) as server:
            order = {"model": str(scripted_model), "budget": "1G"}
            server.reply("/admin/load", order)
            server.reply(CHAT, large)
            server.reply("/admin/unload", b"")
            assert "11M" in server.refusal(CHAT, large, status=413)["message"]
            server.refusal("/admin/load", order | {"context_window": 2**30})
            assert "11M" in server.refusal(CHAT, large, status=413)["message"]


class TestWithoutAKey:
    @pytest.fixture
    def home(self, scripted_model, empty_hub, tmp_path):
        """Two folders have a parrot, so that the second is listed by its path."""
        env = own_home(tmp_path, empty_hub)
        for folder in "models", "my secret models":
            shutil.copytree(scripted_model, tmp_path / folder / "parrot")
        shutil.copytree(scripted_model, tmp_path / "models/cut")
        os.truncate(tmp_path / "models/cut/model.safetensors", 20)
        return env | {"SLUICE_MODEL_DIRS": f"{tmp_path}/models:{tmp_path}/my secret models"}

    def test_only_listed_names_load_and_no_path_is_told(self, home, empty_hub, tmp_path):
        empty_hub.files = {"m.gguf": b"weights"}
        shutil.copytree(tmp_path / "models/parrot", tmp_path / "models/Qwen3-4B")  # has a published head
        unlisted = [tmp_path / "models/parrot", tmp_path / "my secret models/parrot", tmp_path / "absent"]
        unlisted = [*map(str, unlisted), REPO, ".", "cut/../parrot", "ollama:absent"]
        with serve("--no-model", "--budget", "96M", env=home) as server:
            orders = [{"model": name} for name in unlisted]
            attempts = [(path, order) for path in ("/admin/load", "/admin/plan") for order in orders]
            attempts += [("/admin/load", {"model": "parrot", "drafter": name}) for name in unlisted]
            [message] = {server.refusal(*attempt, status=403)["message"] for attempt in attempts}
            assert "SLUICE_API_KEY" in message and "sluice web" in message
            server.refusal("/admin/pull", {"model": REPO}, status=403)
            server.refusal("/admin/load", {"model": "Qwen3-4B", "mode": "dflash"}, status=403)
            assert empty_hub.requests == []

            listing = server.reply("/admin/models")
            assert {model["name"] for model in listing["models"]} == {"Qwen3-4B", "cut", "parrot"}
            told = [server.refusal(path, {"model": "cut"}) for path in ("/admin/load", "/admin/plan")]
            assert all("model.safetensors" in error["message"] for error in told)
            assert str(tmp_path) not in json.dumps([listing, told])
            assert f"{tmp_path}/models/cut" in server.log()

            raised = {"model": "parrot", "budget": "100T"}
            assert "own of 96M" in server.refusal("/admin/load", raised, status=403)["message"]
            assert server.reply("/admin/plan", {"model": "parrot"})["fits"]
            assert server.reply("/admin/load", {"model": "parrot", "budget": "90M"})["model"] == "parrot"
            assert server.reply("/admin/unload", b"")["state"] == "no_model"

    def test_health_tells_of_changed_files_and_of_no_path(self, home, tmp_path):
        model = tmp_path / "my secret models/parrot"
        with serve(model, "--budget", "96M", env=home) as server:
            server.reply(CHAT, HI)
            os.utime(model / "model.safetensors", (1, 1))
            status, health = server.ask("/health")
            assert (status, health["state"]) == (503, "changed")
            assert "load the model again" in health["warnings"][0]
            error = server.refusal(CHAT, HI, status=500)
            assert error["message"].startswith("model.safetensors changed")
            assert "secret" not in json.dumps([health, error])
            assert server.reply("/admin/load", {"model": "parrot"})["state"] == "ready"

    def test_a_key_shows_what_is_listed_by_its_path(self, home, tmp_path):
        with serve("--no-model", env=home, admin=True) as server:
            models = server.reply("/admin/models")["models"]
            assert f"{tmp_path}/my secret models/parrot" in [model["name"] for model in models]
