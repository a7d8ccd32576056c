"""A model's template and headers get no more of a server's memory than its budget has for them."""

import json
import struct

import pytest
import scripted
from generation import plan, sanitized
from serving import CHAT, body_for, own_home, serve

GREEDY_TEMPLATE = """
{%- set said = messages[-1].content %}
{%- if said == 'hoard' %}{% set hoard = 'x' * 25000000 %}
{%- elif said == 'babble' %}{{ 'x' * 3000000 }}
{%- elif said == 'some' %}{% set hoard = 'x' * 3000000 %}
{%- endif %}<|im_start|>{{ said }}"""


def test_a_template_gets_what_the_request_memory_has_and_no_more(tmp_path):
    with serve(scripted.write_model(tmp_path, {}, GREEDY_TEMPLATE), "--budget", "256M") as server:
        server.reply(CHAT, body_for(CHAT, "hi", 1, tools=[]))
        before = server.metric("peak_rss_bytes")
        for word in "hoard", "babble":
            assert (
                "11M of the budget"
                in server.refusal(CHAT, body_for(CHAT, word, 1, tools=[]), status=413)["message"]
            )
        server.reply(CHAT, body_for(CHAT, "some", 1, tools=[]))
        assert sanitized() or server.metric("peak_rss_bytes") - before < 11 << 20


def write_checkpoint(folder, tensors=1, padding=0, config="{}", index=None):
    entry = '"t%d":{"dtype":"U8","shape":[1],"data_offsets":[%d,%d]}'
    header = ("{" + ",".join(entry % (n, n, n + 1) for n in range(tensors)) + "}" + " " * padding).encode()
    folder.mkdir()
    (folder / "w.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + bytes(tensors))
    (folder / "config.json").write_text(config)
    if index:
        (folder / "model.safetensors.index.json").write_text(index)


def write_gguf(path, value):
    path.write_bytes(b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    variables, models = own_home(folder), folder / "models"
    write_checkpoint(models / "tensors", tensors=100_000)
    write_checkpoint(models / "header", padding=30 << 20)
    write_checkpoint(models / "config", config=json.dumps({"a": [{}] * 50_000}))
    write_checkpoint(models / "index", index='{"weight_map": {"t0": "w.safetensors"}}' + " " * (30 << 20))
    write_gguf(models / "text.gguf", struct.pack("<IQ", 8, 8_000_000) + b"x" * 8_000_000)
    write_gguf(models / "values.gguf", struct.pack("<IIQ", 9, 9, 100_000) + bytes(12 * 100_000))
    return variables


def lacking_room(server):
    models = server.reply("/admin/models")["models"]
    assert len(models) == 6
    return [model["name"] for model in models if "budget can spare" in model["problem"]]


def test_large_headers_are_read_only_if_the_budget_can_spare_the_memory(scripted_model, home):
    budget = plan(scripted_model)["smallest_budget"] + (22 << 20)  # little more than the server's own part
    with serve(scripted_model, "--budget", f"{budget}B", env=home, admin=True) as server:
        names = lacking_room(server)
        assert len(names) == 6
        for name in names:
            assert "budget can spare" in server.refusal("/admin/plan", {"model": name})["message"]
        assert sanitized() or server.metric("peak_rss_bytes") <= budget
        server.reply("/admin/load", {"model": str(scripted_model), "budget": "256M"})
        assert not lacking_room(server)
