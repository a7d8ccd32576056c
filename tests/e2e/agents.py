"""Sessions of the real coding agents, with a scripted model that counts tokens as Qwen does."""

import json
import os
import subprocess

import numpy as np
import scripted
from harness import SLUICE
from safetensors.numpy import load_file, save_file

SHOW = "cat notes.txt"
SCRIPTS = {
    "hello": scripted.HELLO,
    "done": scripted.SCRIPTS["done"],
    "bash": scripted.call("Bash", command=SHOW),
    "exec": scripted.call("exec_command", cmd=SHOW),
}


def write_model(folder, tokenizer):
    """The scripted model, with that tokenizer's merges. Their tokens' rows are zeros, so none is chosen."""
    scripts = {f"<|{cue}|>": script for cue, script in SCRIPTS.items()}
    template = scripted.TEMPLATE.replace(repr(list(scripted.SCRIPTS)), repr(list(SCRIPTS)))
    scripted.write_model(folder, scripts, template, width=64)
    own, real = json.loads((folder / "tokenizer.json").read_text()), json.loads(tokenizer.to_str())
    vocab = own["model"]["vocab"]
    for token in real["model"]["vocab"]:
        vocab.setdefault(token, len(vocab))
    own["model"]["merges"], own["pre_tokenizer"] = real["model"]["merges"], real["pre_tokenizer"]
    (folder / "tokenizer.json").write_text(json.dumps(own))

    tensors = load_file(folder / "model.safetensors")
    for name in "model.embed_tokens.weight", "lm_head.weight":
        tensors[name] = np.pad(
            tensors[name].astype(np.float16), [(0, len(vocab) - len(tensors[name])), (0, 0)]
        )
    tensors["model.norm.weight"] *= 10  # so that sampling, too, follows the script
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(vocab)}))
    return folder


def private_home(folder):
    """An environment without the user's settings, in which no client sends telemetry or looks for updates."""
    (folder / ".codex").mkdir()
    (folder / ".codex/config.toml").write_text(
        "check_for_update_on_startup = false\nanalytics.enabled = false\n"
    )
    switches = dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"], "1")
    return {"PATH": os.environ["PATH"], "HOME": str(folder)} | switches


def claude_session(server, folder, turns):
    """Each turn's answer, and how often the conversation was compacted."""
    command = [SLUICE, "claude", "--port", str(server.port), "--", "--print", "--allowedTools", "Bash"]
    command += ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    answers, compactions = [], 0
    with subprocess.Popen(command, cwd=folder, env=private_home(folder), **pipes) as client:
        for turn in range(turns):
            message = {"type": "user", "message": {"role": "user", "content": f"Turn {turn}: @bash"}}
            print(json.dumps(message), file=client.stdin, flush=True)
            for event in map(json.loads, client.stdout):
                compactions += event.get("subtype") == "compact_boundary"
                if event["type"] == "result":
                    answers.append(event.get("result"))
                    break
        client.communicate(timeout=60)
    return answers, compactions


def codex_session(server, folder, turns):
    """The same for Codex, which takes one turn a run and keeps the conversation in a file."""
    command = [SLUICE, "codex", "--port", str(server.port), "--", "exec", "--skip-git-repo-check"]
    command += ["--sandbox", "danger-full-access"]
    options = {"cwd": folder, "env": private_home(folder), "stdin": subprocess.DEVNULL, "timeout": 120}
    answers = []
    for turn in range(turns):
        words = [*command, *(["resume", "--last"] if turn else []), f"Turn {turn}: @exec"]
        answers.append(subprocess.check_output(words, text=True, **options).strip())
    [record] = folder.glob(".codex/sessions/**/*.jsonl")
    return answers, sum(json.loads(line)["type"] == "compacted" for line in record.read_text().splitlines())
