"""`sluice models`, on folders laid out as each program lays them out, and its names as MODEL."""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path

import pytest
from generation import plan
from gguf_conversion import write_gguf
from harness import failure, output, run
from mock_hub import REPO

OLLAMA_SERVICE = "/usr/share/ollama/"


@pytest.fixture(scope="module")
def ggufs(checkpoint, tmp_path_factory):
    """Two models that a plan tells apart. The second is in two shards."""
    folder = tmp_path_factory.mktemp("ggufs")
    [dense] = write_gguf(checkpoint("llama"), folder / "dense.gguf", ["Q8_0"])
    return Path(dense), list(map(Path, write_gguf(checkpoint("qwen3_moe"), folder / "moe.gguf", shards=2)))


@pytest.fixture(autouse=True)
def home(empty_hub, tmp_path, monkeypatch):
    for name in "SLUICE_MODEL_DIRS", "LMSTUDIO_HOME", "OLLAMA_MODELS", "LLAMA_CACHE":
        monkeypatch.delenv(name, raising=False)
    return tmp_path


def place(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(source)
    return path


def place_shards(shards, stem):
    first, _ = (place(shard, Path(f"{stem}{shard.name.removeprefix('moe')}")) for shard in shards)
    return first


def listed():
    models = json.loads(output("models", "--json"))["models"]
    return {model["name"]: model for model in models if not model["path"].startswith(OLLAMA_SERVICE)}


def check(hub, source, expected):
    """Exactly these are listed, and each name opens the model at its path without a word to the hub."""
    hub.requests.clear()
    models = listed()
    assert {name: model["path"] for name, model in models.items()} == {k: str(v) for k, v in expected.items()}
    for name, model in models.items():
        assert (model["source"], model["problem"]) == (source, None)
        assert plan(name, "--budget", "1G") == plan(model["path"], "--budget", "1G")
    assert not hub.requests


def test_a_machine_with_no_models(home):
    result = run("models", env={"OLLAMA_MODELS": str(home)})
    assert (result.returncode, result.stdout) == (0, b"")
    assert b"sluice pull" in result.stderr
    assert not list(home.iterdir())


def test_what_a_listing_says(ggufs, checkpoint, home, monkeypatch):
    monkeypatch.setenv("SLUICE_MODEL_DIRS", str(ggufs[0].parent))
    dense, moe = listed().values()
    assert (dense["family"], dense["type"], dense["bytes"]) == ("llama", "Q8_0", ggufs[0].stat().st_size)
    assert (moe["family"], moe["type"], moe["experts"], moe["active_experts"]) == ("qwen3_moe", "F32", 12, 3)
    assert moe["bytes"] == sum(shard.stat().st_size for shard in ggufs[1])
    assert moe["parameters"] == sum(tensor.numel() for tensor in checkpoint("qwen3_moe").tensors.values())
    assert re.search(r"^moe +[\d.]+ MiB +[\d.]+M +F32 +qwen3_moe$", output("models"), re.M)


def test_own_folders(empty_hub, ggufs, tiny, home, monkeypatch):
    dense, shards = ggufs
    expected = {
        "small": place(dense, home / "a/small.gguf"),
        REPO: place(tiny, home / "a" / REPO),
        "deep/er/big-Q8_0": place_shards(shards, home / "b/deep/er/big-Q8_0"),
        # Its name is taken.
        str(home / "b/small.gguf"): place(dense, home / "b/small.gguf"),
        "itself": place(tiny, home / "itself"),
    }
    place(dense, home / "a/mmproj-F16.gguf")
    place(dense, home / "a/.hidden/other.gguf")
    monkeypatch.setenv("SLUICE_MODEL_DIRS", f"{home}/a/:~/b::{home}/absent:{home}/a:{home}/itself")
    check(empty_hub, "folder", expected)
    assert f"{home}/absent, in SLUICE_MODEL_DIRS" in run("models").stderr.decode()
    assert "sluice models" in failure("plan", "smal")


def test_a_loop_of_links_ends(ggufs, home, monkeypatch):
    place(ggufs[0], home / "a/m.gguf")
    place(home / "a", home / "a/again")
    monkeypatch.setenv("SLUICE_MODEL_DIRS", str(home / "a"))
    assert "m" in listed()


def test_the_hugging_face_cache(empty_hub, ggufs, tiny):
    hub, (dense, shards) = empty_hub, ggufs
    hub.files = {path.name: path.read_bytes() for path in tiny.iterdir()}
    hub.files |= {f"Q8_0/m-Q8_0{shard.name.removeprefix('moe')}": shard.read_bytes() for shard in shards}
    hub.files |= dict.fromkeys(
        ["a-Q6_K.gguf", "b-Q6_K.gguf", "m-UD-Q2_K.gguf", "m-F16.gguf"], dense.read_bytes()
    )
    names = [f"{REPO}:{quant}" for quant in ("Q8_0", "b-Q6_K.gguf", "UD-Q2_K")]
    expected = {name: output("pull", name).strip() for name in names}
    check(hub, "huggingface", expected)
    expected[REPO] = output("pull", REPO).strip()
    check(hub, "huggingface", expected)

    # As another program leaves it, with no record of the files that were not fetched.
    shutil.rmtree(hub.folder / ".sluice")
    expected[f"{REPO}:Q6_K"] = expected.pop(names[1])
    check(hub, "huggingface", expected)


@pytest.mark.parametrize("first_by", ["sluice", "another program"])
def test_a_quantization_stays_when_another_comes_from_a_later_commit(empty_hub, ggufs, first_by):
    hub, content = empty_hub, ggufs[0].read_bytes()
    hub.files = dict.fromkeys(["m-Q4_0.gguf", "m-Q5_0.gguf", "m-Q8_0.gguf"], content)
    expected = {}
    for quant in "Q4_0", "Q5_0", "Q8_0":
        hub.files["README.md"] = quant.encode()
        expected[f"{REPO}:{quant}"] = output("pull", f"{REPO}:{quant}").strip()
        if quant == "Q4_0" and first_by != "sluice":
            shutil.rmtree(hub.folder / ".sluice")
    assert len({Path(path).parent for path in expected.values()}) == 3
    check(hub, "huggingface", expected)
    newer = output("pull", f"{REPO}:Q4_0").strip()
    assert hub.commit in newer
    assert {name: model["path"] for name, model in listed().items()} == expected | {f"{REPO}:Q4_0": newer}


def test_a_head_beside_its_model_goes_by_its_file(empty_hub, ggufs):
    empty_hub.files = dict.fromkeys(["m-Q8_0.gguf", "dflash-m-Q8_0.gguf"], ggufs[0].read_bytes())
    names = f"{REPO}:Q8_0", f"{REPO}:dflash-m-Q8_0.gguf"
    check(empty_hub, "huggingface", {name: output("pull", name).strip() for name in names})


@pytest.mark.parametrize("way", ["usual", "older", "pointer", "variable", "settings"])
def test_lm_studio(empty_hub, ggufs, tiny, home, monkeypatch, way):
    own = home / {"usual": ".lmstudio", "older": ".cache/lm-studio", "settings": ".lmstudio"}.get(
        way, "lm home"
    )
    models = home / "big disk" if way == "settings" else own / "models"
    own.mkdir(parents=True)
    if way == "pointer":
        (home / ".lmstudio-home-pointer").write_text(f"{own}\n")
    if way == "variable":
        monkeypatch.setenv("LMSTUDIO_HOME", str(own))
    if way == "settings":
        (own / "settings.json").write_text(json.dumps({"downloadsFolder": str(models)}))
    place(ggufs[0], models / "maker/M-GGUF/mmproj-M-F16.gguf")
    expected = {
        "lmstudio:maker/M-GGUF:Q4_K_M": place(ggufs[0], models / "maker/M-GGUF/M-Q4_K_M.gguf"),
        "lmstudio:maker/M-GGUF:Q8_0": place_shards(ggufs[1], models / "maker/M-GGUF/M-Q8_0"),
        "lmstudio:mlx-community/M-bf16": place(tiny, models / "mlx-community/M-bf16"),
    }
    check(empty_hub, "lmstudio", expected)


def write_manifest(store, name, *layers):
    path = store / name
    path.parent.mkdir(parents=True, exist_ok=True)
    layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": d} for kind, d in layers]
    path.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))


@pytest.mark.parametrize("moved", [False, True])
def test_ollama(empty_hub, ggufs, home, monkeypatch, moved):
    store = home / ("store" if moved else ".ollama/models")
    if moved:
        monkeypatch.setenv("OLLAMA_MODELS", str(store))
    digest = hashlib.sha256(ggufs[0].read_bytes()).hexdigest()
    blob = place(ggufs[0], store / f"blobs/sha256-{digest}")
    manifests = {
        "manifests/registry.ollama.ai/library/llama3.2/latest": "llama3.2:latest",
        "manifests-v2/ollama.com/library/llama3.2/latest": "llama3.2:latest",
        "manifests-v2/ollama.com/library/llama3.2/1b": "llama3.2:1b",
        "manifests/registry.ollama.ai/someone/tuned/v2": "someone/tuned:v2",
        "manifests/hf.co/org/repo/Q8_0": "hf.co/org/repo:Q8_0",
    }
    for path in manifests:
        write_manifest(store, path, ("projector", f"sha256:{'0' * 64}"), ("model", f"sha256:{digest}"))
    check(empty_hub, "ollama", {f"ollama:{name}": blob for name in manifests.values()})
    assert output("generate", "ollama:llama3.2", "--raw", "--prompt", "the", "--max-tokens", 4) == output(
        "generate", blob, "--raw", "--prompt", "the", "--max-tokens", 4
    )
    assert "'sluice models' lists" in failure("plan", "ollama:llama3")


def test_llama_cpp(empty_hub, ggufs, home, monkeypatch):
    old = place(ggufs[0], home / ".cache/llama.cpp/org_repo_m-Q8_0.gguf")
    Path(f"{old}.etag").write_text("0")
    place(ggufs[0], old.with_name("org_repo_big.gguf.downloadInProgress"))
    check(empty_hub, "llama.cpp", {"llama.cpp:org_repo_m-Q8_0": old})

    monkeypatch.setenv("LLAMA_CACHE", str(home / "own"))
    new = place(ggufs[0], home / f"own/models--org--repo/snapshots/{'1' * 40}/m-Q8_0.gguf")
    (home / "own/models--org--repo/refs").mkdir()
    (home / "own/models--org--repo/refs/main").write_text("1" * 40)
    check(empty_hub, "llama.cpp", {"llama.cpp:org/repo:Q8_0": new})


def test_models_that_cannot_run_say_why(ggufs, tiny, home, monkeypatch):
    folder, store = home / "a", home / ".ollama/models"
    monkeypatch.setenv("SLUICE_MODEL_DIRS", str(folder))
    place(ggufs[0], folder / "good.gguf")
    place(ggufs[1][0], folder / ggufs[1][0].name)
    (folder / "cut.gguf").write_bytes(ggufs[0].read_bytes()[:-100])
    os.mkfifo(folder / "pipe.gguf")
    place(tiny / "model.safetensors", folder / "bert/model.safetensors")
    (folder / "bert/config.json").write_text('{"model_type": "bert"}')
    library = "manifests/registry.ollama.ai/library"
    write_manifest(store, f"{library}/big/cloud")
    write_manifest(store, f"{library}/big/astray", ("model", "sha256:/../../../a/good.gguf"))
    write_manifest(store, f"{library}/big/pruned", ("model", f"sha256:{'0' * 64}"))
    (store / library / "big/torn").write_text("{")
    reasons = {
        "bert": "bert",
        "cut": "is truncated",
        "moe": "is missing 1 of its 2 shards",
        "pipe": "not a regular file",
        "ollama:big:astray": "names no GGUF",
        "ollama:big:cloud": "names no GGUF",
        "ollama:big:pruned": "No such file",
        "ollama:big:torn": "cannot be read",
    }
    models = listed()
    assert models.pop("good")["problem"] is None
    assert set(models) == set(reasons)
    runnable, others = output("models").split("These cannot run:")
    assert "\ngood " in runnable
    for name, reason in reasons.items():
        assert reason in models[name]["problem"]
        assert re.search(f"^  {name}: .*{reason}", others, re.M)
        assert reason in failure("plan", name)


def test_odd_names_stay_text(ggufs, home, monkeypatch):
    monkeypatch.setenv("SLUICE_MODEL_DIRS", str(home / "a"))
    odd = 'é"\\ \x1b[2J\n水🌊'
    place(ggufs[0], home / "a" / f"{odd}.gguf")
    place(ggufs[0], home / "a" / os.fsdecode(b"z\xff\xc0\xaf\xed\xa0\x80\xe6.gguf"))
    assert list(listed()) == ["z" + "\ufffd" * 7, odd]
    assert 'é"\\ ?[2J?水🌊' in output("models")
    assert plan(odd)["family"] == "llama"
