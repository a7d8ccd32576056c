"""A request is answered by the model that it names."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import scripted
from serving import CHAT, CONVERSATIONAL, body_for, own_home, serve


def speaker(folder, words, **config):
    scripted.write_model(folder, {"<|hello|>": words}, scripted.TEMPLATE)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    environment = own_home(folder)
    speaker(folder / "models/heron", "I am the heron.", max_position_embeddings=500)
    speaker(folder / "models/stork", "I am the stork.")
    speaker(folder / "models/dodo", "I am extinct.", model_type="dodo")
    repo = folder / "hf/hub/models--birds--crane"
    speaker(repo / "snapshots" / ("a" * 40), "I am the crane.")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("a" * 40)
    return folder, environment


@pytest.fixture(scope="module")
def aviary(scripted_model, home):
    with serve(scripted_model, "--budget", "256M", "--context-window", 2000, env=home[1]) as server:
        yield server


def said(server, model):
    reply = server.reply(CHAT, body_for(CHAT, "hi", tools=[], model=model))
    return reply["model"], reply["choices"][0]["message"]["content"]


def listed(server):
    return {model["id"]: model.get("context_length") for model in server.reply("/v1/models")["data"]}


def test_the_list_has_what_can_run_with_the_default_model_first(aviary):
    client = openai.OpenAI(base_url=aviary.url + "/v1", api_key="none")
    names = [model.id for model in client.models.list()]
    assert (names[0], sorted(names[1:])) == ("parrot", ["birds/crane", "heron", "stork"])
    assert client.models.retrieve("birds/crane").id == "birds/crane"
    assert said(aviary, "heron") == ("heron", "I am the heron.")
    assert list(listed(aviary).items())[:2] == [("parrot", 2000), ("heron", 500)]


@pytest.mark.parametrize("path", CONVERSATIONAL)
def test_each_api_switches(aviary, path):
    for name in "stork", "heron":
        assert f"I am the {name}." in json.dumps(
            aviary.reply(path, body_for(path, "hi", 50, tools=[], model=name))
        )


@pytest.mark.parametrize("name", ["parrot", "gpt-4o", None, "../models/heron", "PATH"])
def test_any_other_name_is_the_default_model(aviary, home, name):
    said(aviary, "stork")
    assert said(aviary, str(home[0] / "models/heron") if name == "PATH" else name) == (
        "parrot",
        scripted.HELLO,
    )


def test_a_model_is_loaded_once_under_all_its_names(aviary):
    said(aviary, None)
    before = aviary.log().count("switching")
    assert {said(aviary, name)[1] for name in ("birds/crane", "crane", "birds/crane")} == {"I am the crane."}
    assert aviary.log().count("switching") == before + 1


def test_a_model_that_cannot_run_is_refused_and_the_loaded_one_stays(aviary):
    said(aviary, "stork")
    before = aviary.log().count("switching")
    assert "dodo" in aviary.refusal(CHAT, body_for(CHAT, "hi", model="dodo"))["message"]
    assert (aviary.health()["model"], aviary.log().count("switching")) == ("stork", before)


def test_requests_for_several_models_at_once_each_get_theirs(aviary):
    names = ["heron", "stork", "parrot"] * 4
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda name: said(aviary, name), names))
    assert replies == [(name, scripted.HELLO if name == "parrot" else f"I am the {name}.") for name in names]


def test_a_load_changes_the_default_model_and_an_empty_server_loads_on_demand(home):
    with serve("--no-model", "--budget", "256M", env=home[1]) as server:
        assert "no model" in server.refusal(CHAT, body_for(CHAT, "hi", model="gpt-4o"), status=503)["message"]
        assert said(server, "heron")[1] == "I am the heron."
        server.reply("/admin/load", {"model": "stork", "model_name": "mine", "context_window": 300})
        assert said(server, "heron")[1] == "I am the heron."
        assert said(server, "stork") == said(server, "gpt-4o") == ("mine", "I am the stork.")
        assert listed(server)["mine"] == 300
