"""What a resumed batch keeps, does again, and refuses to mix."""

import json
import os
import shutil
from pathlib import Path

import harness
import numpy as np
import pytest
import tiny_tokenizer
from generation import ONE_THREAD, plan
from gguf_conversion import write_gguf
from harness import BUILD, failure
from safetensors.numpy import load_file, save, save_file
from serving import CHAT, body_for
from test_cli_batch import SHORT, batch, finished, line, records, texts, write
from test_ollama import MODEL, create, weights  # noqa: F401

# What Sluice 0.1.0 wrote for write_inputs and write_ramps, with --max-tokens 4, in a budget that cut "long".
FIRST_RELEASE = Path(__file__).with_name("first_release_batch")


def write_ramps(folder):
    """A model with fixed weights and a large KV cache. It never ends a reply and has no sampling defaults."""
    width, heads, size = 32, 32, tiny_tokenizer.TOKENIZER.get_vocab_size()
    inner = heads * 128
    shapes = {"model.embed_tokens.weight": (size, width), "lm_head.weight": (size, width)}
    shapes["model.norm.weight"] = (width,)
    layer = {f"self_attn.{name}_proj": (inner, width) for name in "qkv"} | {
        "self_attn.o_proj": (width, inner)
    }
    layer |= {f"mlp.{name}_proj": (width, width) for name in ("gate", "up", "down")}
    layer |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    shapes |= {f"model.layers.0.{name}.weight": shape for name, shape in layer.items()}
    tensors = {
        name: np.float32(np.arange(np.prod(shape)) % 7 + 1).reshape(shape) / 64
        for name, shape in shapes.items()
    }
    tensors["lm_head.weight"][:3] = tensors["lm_head.weight"][97:] = -1  # all but printable ASCII
    config = {"model_type": "llama", "hidden_size": width, "intermediate_size": width, "vocab_size": size}
    config |= {"num_hidden_layers": 1, "num_attention_heads": heads}
    config |= {"head_dim": 128, "max_position_embeddings": 4096}
    write(folder, tiny_tokenizer.files() | {"config.json": json.dumps(config)})
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_inputs(folder):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": "the gate"}]}
    lines = [
        json.dumps({"custom_id": "café/1", "body": body}),
        json.dumps({"custom_id": 7, "body": body}),
        json.dumps({"body": body}),
        json.dumps({"body": body | {"metadata": [{}] * 2000}, "custom_id": "heavy"}),
        json.dumps({"custom_id": "long", "body": body | {"max_tokens": 1000}}),
    ]
    return write(folder, {"note.txt": "the mill\r\n".encode("utf-16"), "r.jsonl": "\n".join(lines)})


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    return write_ramps(tmp_path_factory.mktemp("ramps"))


def test_the_first_releases_results_are_kept_but_for_one_that_the_budget_cut(ramps, tmp_path):
    """Were a hash, a name or a setting to change, every finished batch would be refused or done again."""
    files, out = write_inputs(tmp_path), shutil.copytree(FIRST_RELEASE, tmp_path / "out")
    assert records(out)["long"]["finish_reason"] == "budget_full"
    before = finished(out)
    said = batch(ramps, files, out, "--max-tokens", 4)
    assert "5 of 6 jobs are done already" in said
    assert {name for name, stamp in finished(out).items() if stamp != before[name]} == {
        "long.out.txt",
        "long.meta.json",
    }
    assert len(records(out)["long"]["token_ids"]) == 1000
    assert "6 of 6 jobs are already in" in batch(ramps, files, out, "--max-tokens", 4)


def test_a_reply_that_the_budget_cuts_is_a_failure(ramps, tmp_path):
    files, out = write(tmp_path, {"a.txt": "the gate"}), tmp_path / "out"
    budget = plan(ramps, "--tokens", 700)["smallest_budget"] + (2 << 20)
    flags = (*ONE_THREAD, "--max-tokens", 1000, "--budget", f"{budget}B")
    said = batch(ramps, files, out, *flags, status=1)
    assert ("cut" in said, "budget" in said, "1 of 1 jobs failed" in said) == (True, True, True)
    assert texts(out) == {}
    assert "budget" in failure("chat", ramps, *flags, stdin="the gate\nnever sent\n")


def edit(path, change):
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


@pytest.mark.parametrize("old", [False, True], ids=["this release", "the first release"])
def test_devices_are_never_mixed(ramps, tmp_path, old):
    files, out = write_inputs(tmp_path)[:1], tmp_path / "out"
    if old:
        shutil.copytree(FIRST_RELEASE, out)
        edit(out / "note.meta.json", {"gpu_budget_bytes": 1 << 30})
    else:
        batch(ramps, files, out, "--max-tokens", 4)
        edit(out / "note.meta.json", {"settings": records(out)["note"]["settings"] | {"device": "cuda"}})
    assert "--device cuda" in failure("batch", ramps, *files, "--out", out, "--max-tokens", 4)


@pytest.mark.skipif(not (BUILD / "sluice-emulated").exists(), reason="there is no emulator on this CPU")
def test_kinds_of_gpu_are_never_mixed(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "SLUICE", BUILD / "sluice-emulated")
    files, flags = write(tmp_path, {"a.txt": "A"}), ("--raw", "--max-tokens", 1, "--device", "cuda")
    batch(tiny, files, tmp_path, *flags)
    assert "already" in batch(tiny, files, tmp_path, *flags)
    assert "--device cuda" in failure("batch", tiny, *files, "--out", tmp_path, *flags, "--device", "cpu")
    edit(tmp_path / "a.meta.json", {"settings": records(tmp_path)["a"]["settings"] | {"gpu": "Tesla T4"}})
    assert "Tesla T4" in failure("batch", tiny, *files, "--out", tmp_path, *flags)


def test_an_ollama_modelfile_is_part_of_the_settings(create, tmp_path):  # noqa: F811
    create(system="Be brief.")
    create(system="Be long.", tag="long")
    lines = [
        line(tag, CHAT, body_for(CHAT, "Hi") | {"model": f"{MODEL}:{tag}"}) for tag in ("latest", "long")
    ]
    files, out = write(tmp_path, {"r.jsonl": "\n".join(lines)}), tmp_path / "out"
    assert "line 2: model is" in batch(MODEL, files, out, *SHORT, status=1)
    assert list(texts(out)) == ["latest"]
    assert "configuration" in failure("batch", f"{MODEL}:long", *files, "--out", out, *SHORT)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("tokenizer_config.json", {"chat_template": "{{ messages[0].content }}"}, "chat template"),
        ("tokenizer.json", {"normalizer": {"type": "NFC"}}, "tokenizer"),
        ("config.json", {"rope_theta": 500}, "configuration"),
        ("generation_config.json", {"top_p": 0.5}, "sampling"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_change_to_the_models_files_is_named(tiny, tmp_path, name, change, named):
    files, model = write(tmp_path, {"a.txt": "the gate"}), shutil.copytree(tiny, tmp_path / "model")
    batch(model, files, tmp_path / "out", *SHORT)
    edit(model / name, change)
    assert named in failure("batch", model, *files, "--out", tmp_path / "out", *SHORT)


def test_a_change_to_a_gguf_header_is_named(checkpoint, tmp_path):
    files, [model] = (
        write(tmp_path, {"a.txt": "the gate"}),
        write_gguf(checkpoint("llama"), tmp_path / "m.gguf"),
    )
    batch(model, files, tmp_path / "out", *SHORT)
    original = model.read_bytes()
    for old, new, named in (
        ("assistant", "Assistant", "chat template"),
        ("<|im_start|>", "<|im_begin|>", "tokenizer"),
    ):
        model.write_bytes(original.replace(old.encode(), new.encode(), 1))
        assert named in failure("batch", model, *files, "--out", tmp_path / "out", *SHORT)


def test_a_changed_weight_is_noticed_though_size_and_time_are_kept(ramps, tmp_path):
    files, model = write(tmp_path, {"a.txt": "the gate"}), shutil.copytree(ramps, tmp_path / "model")
    batch(model, files, tmp_path / "out", *SHORT)
    path = model / "model.safetensors"
    before, tensors = path.stat(), load_file(path)
    tensors["model.embed_tokens.weight"][5, 0] = 9
    path.write_bytes(save(tensors))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "another model" in failure("batch", model, *files, "--out", tmp_path / "out", *ONE_THREAD, *SHORT)
