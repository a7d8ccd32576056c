"""Who may use the server, and the routes that manage it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import failure
from prometheus_client.parser import text_string_to_metric_families
from serving import CHAT, COMPLETIONS, MESSAGES, body_for, eventually, serve

HI = body_for(CHAT, "hi", 3)


def test_unknown_paths_and_methods(server):
    for path in ("/web", "/v1/chat", "/v1/messages/batches", "/healthz"):
        server.refusal(path, {}, status=404)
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
    def test_loading_with_overrides_and_unloading(self, scripted_model):
        with serve("--no-model") as server:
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
        with serve(scripted_model) as server:
            assert (
                named
                in server.refusal("/admin/load", {"model": str(tiny)} | change, status=status)["message"]
            )
            assert server.reply(CHAT, HI)["model"] == "parrot"

    def test_a_load_waits_for_requests_and_can_be_cancelled(self, scripted_model, tiny):
        with serve(scripted_model) as server, ThreadPoolExecutor(1) as pool:
            assert server.reply("/admin/load/cancel", b"") == {"cancelled": False}
            with server.open(COMPLETIONS, {"prompt": "<|forever|>", "max_tokens": 190_000, "stream": True}):
                load = pool.submit(server.refusal, "/admin/load", {"model": str(tiny)}, status=409)
                eventually(lambda: (server.health()["load"] or {}).get("stage") == "waiting")
                assert server.ask("/health")[0] == 503
                assert "cancel" in server.refusal("/admin/unload", b"", status=409)["message"]
                assert server.reply("/admin/load/cancel", b"") == {"cancelled": True}
                assert load.result()["message"] == "cancelled"
            assert server.reply(CHAT, HI)["model"] == "parrot"
