"""Bad input gives status 1 and one line, with the cause and then the remedy."""

import os
import re

import gguf
import numpy as np
import pytest
import torch
from generation import SAMPLED, generate, in_mid_run, plan, smallest_budget
from gguf_conversion import write_gguf
from harness import failure
from safetensors.torch import save_file
from tiny_tokenizer import prompt_of

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"
UP = "model.layers.1.mlp.up_proj.weight"


def refusal(model, *flags):
    line = failure("generate", model, "--raw", "--prompt", "the gate", "--max-tokens", 4, *flags, timeout=60)
    assert re.fullmatch(r"sluice: .+; .+", line)
    return line


@pytest.fixture(params=["gguf", "safetensors"])
def write(request, tmp_path):
    """write(checkpoint, shards): the model's name and its files of weights, in each format."""

    def write_model(source, shards=1):
        if request.param == "gguf":
            files = write_gguf(source, tmp_path / "model.gguf", shards=shards)
            return files[0], files
        folder = source.save(tmp_path / "model", shards=shards)
        return folder, sorted(folder.glob("*.safetensors"))

    return write_model


def test_no_such_model(tmp_path):
    assert "absent.gguf" in refusal(tmp_path / "absent.gguf")


def test_a_folder_that_holds_no_model(tmp_path):
    assert str(tmp_path) in refusal(tmp_path)


@pytest.mark.parametrize("share", [0, 0.0001, 0.001, 0.5, 0.9999])
def test_truncated_file(checkpoint, write, share):
    model, [path] = write(checkpoint("llama"))
    os.truncate(path, int(path.stat().st_size * share))
    assert path.name in refusal(model)


def test_missing_shard(checkpoint, write):
    model, files = write(checkpoint("llama"), shards=3)
    files[1].unlink()
    assert files[1].name in refusal(model)


def test_lfs_pointer(checkpoint, write):
    model, [path] = write(checkpoint("llama"))
    path.write_text(LFS_POINTER)
    assert "LFS" in refusal(model)


def test_unknown_family(checkpoint, tmp_path):
    config = {"model_type": "weir", "architectures": ["WeirForCausalLM"]}
    assert "weir" in refusal(checkpoint("llama").edited(config).save(tmp_path / "model"))


def test_unknown_gguf_family(checkpoint, tmp_path):
    def rename(writer):
        writer.kv_data[0]["general.architecture"].value = "weir"

    assert "weir" in refusal(*write_gguf(checkpoint("llama"), tmp_path / "model.gguf", edit=rename))


def test_unknown_gguf_weight_type(checkpoint, tmp_path):
    files = write_gguf(checkpoint("llama-blocks"), tmp_path / "model.gguf", ["Q8_0", "TQ2_0"])
    assert "TQ2_0" in refusal(*files)


def test_unknown_safetensors_weight_type(checkpoint, tmp_path):
    source = checkpoint("llama")
    folder = source.save(tmp_path / "model")
    save_file(source.tensors | {UP: source.tensors[UP].to(torch.float8_e4m3fn)}, folder / "model.safetensors")
    assert "F8_E4M3" in refusal(folder)


def test_missing_tensor(checkpoint, write):
    model, _ = write(checkpoint("llama").edited(tensors={UP: None}))
    assert re.search(rf"{UP}|blk.1.ffn_up.weight", refusal(model))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("qwen3", "model.layers.1.self_attn.q_norm.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.11.down_proj.weight"),
        ("gemma4", "model.language_model.layers.1.router.per_expert_scale"),
        ("gemma4_text", "model.layers.5.layer_scalar"),
        ("gemma4_text", "model.layers.1.self_attn.v_proj.weight"),
        ("gpt_oss", "model.layers.1.self_attn.sinks"),
        ("gpt_oss", "model.layers.0.mlp.router.bias"),
        ("qwen3_5_text", "model.layers.2.linear_attn.dt_bias"),
        ("nemotron_h", "backbone.layers.2.mixer.conv1d.bias"),
        ("lfm2_moe", "model.layers.2.feed_forward.expert_bias"),
        ("apertus", "model.layers.1.mlp.act_fn.beta"),
    ],
)
def test_a_tensor_that_the_family_needs_is_not_optional(checkpoint, tmp_path, name, tensor):
    assert tensor in refusal(checkpoint(name).edited(tensors={tensor: None}).save(tmp_path / "model"))


@pytest.mark.parametrize("shape", [(128, 160), (159, 128), (160, 129), (160 * 128,), (2, 160, 128)])
def test_misshapen_tensor(checkpoint, write, shape):
    model, _ = write(checkpoint("llama").edited(tensors={UP: torch.ones(shape)}))
    assert re.search(rf"{UP}|blk.1.ffn_up.weight", refusal(model))


NONSENSE = [
    *[("llama", {"num_attention_heads": value}) for value in (0, -4, 3, "four", 2**32 + 4)],
    *[("llama", {"num_key_value_heads": value}) for value in (0, 3, 8)],
    *[("llama", {"num_hidden_layers": value}) for value in (0, -1, 3, 2.5, 2**31, [2])],
    *[("llama", {"hidden_size": value}) for value in (0, 64, 2**62)],
    *[("llama", {"rope_theta": value}) for value in (0, -500, "high")],
    ("llama", {"head_dim": 31}),
    ("llama", {"max_position_embeddings": -1}),
    ("llama", {"rms_norm_eps": -1}),
    ("llama", {"rope_scaling": {"rope_type": "spiral", "factor": 2}}),
    ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 0}}),
    ("mistral", {"sliding_window": -1}),
    *[("qwen3_moe", {"num_experts_per_tok": value}) for value in (0, 13)],
    ("qwen3_moe", {"num_experts": 2**31}),
    ("granitemoe", {"logits_scaling": 0}),
    ("gemma3_text", {"sliding_window_pattern": 0}),
    ("gemma3_text", {"query_pre_attn_scalar": 0}),
    *[("gemma4_text", {"num_kv_shared_layers": value}) for value in (5, 6, 7)],
    *[("gemma4_text", {"global_head_dim": value}) for value in (0, 33, 1024)],
    *[("gemma4_text", {"per_layer_config": {key: {"head_dim": 64}}}) for key in ("0", "6", "x")],
    *[
        ("gemma4_text", {"per_layer_config": {"1": value}})
        for value in (3, {"head_dim": 64, "skip": ["mlp"]})
    ],
    ("gemma4_text", {"hidden_size_per_layer_input": 2**28}),
    ("gemma4_text", {"final_logit_softcapping": -1}),
    ("gpt_oss", {"rope_scaling": None}),
    *[
        ("phi3", {"rope_scaling": {"long_factor": value, "short_factor": [1] * 12}})
        for value in (2, [1], [0] * 12)
    ],
    ("glm4_moe", {"n_shared_experts": 2**28}),
    ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}),
    ("qwen3_5_text", {"layer_types": ["linear_attention"]}),
    ("qwen3_5_text", {"layer_types": ["wavy_attention"] * 4}),
    ("qwen3_5_text", {"linear_num_key_heads": 0}),
    *[("nemotron_h", {"hybrid_override_pattern": value}) for value in ("M", "M-M*-X", "MEM*-M", 6)],
    ("nemotron_h-moe", {"layers_block_type": [None] * 6}),
    ("nemotron_h", {"n_groups": 4}),
    ("lfm2", {"block_ffn_dim_multiplier": 1e20}),
    ("lfm2", {"conv_L_cache": 9}),
    *[("deepseek_v3", {"n_group": value}) for value in (3, 16, 32)],
    *[("deepseek_v3", {"topk_group": value}) for value in (0, 5)],
    *[
        ("deepseek_v3", {key: 2**28})
        for key in ("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "v_head_dim")
    ],
    *[("nanbeige", {"num_loops": value}) for value in (0, 2**28)],
]


@pytest.mark.parametrize(("name", "settings"), NONSENSE, ids=str)
def test_nonsense_settings(checkpoint, tmp_path, name, settings):
    refusal(checkpoint(name).edited(settings).save(tmp_path / "model"))


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha"),
        ("olmoe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
        ("llama", {"hidden_act": "relu"}, "relu"),
        ("deepseek_v2", {"n_group": 2}, "n_group"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("nemotron_h", {"time_step_limit": [0.0, 10.0]}, "time_step_limit"),
        ("nemotron_h", {"mlp_hidden_act": "gelu"}, "gelu"),
        ("apertus", {"hidden_act": "silu"}, "silu"),
        ("nanbeige", {"loop_share_kv": True}, "loop_share_kv"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_is_not_implemented_is_named(checkpoint, tmp_path, name, settings, named):
    line = refusal(checkpoint(name).edited(settings).save(tmp_path / "model"))
    assert re.search(f"{named}.* is not supported", line)


@pytest.mark.parametrize("key", ["attention.head_count_kv", "attention.sliding_window_pattern"])
def test_a_gguf_list_that_is_too_short(checkpoint, tmp_path, key):
    def shorten(writer):
        writer.kv_data[0][f"gemma4.{key}"].value.pop()

    assert key.split(".")[1] in refusal(
        *write_gguf(checkpoint("gemma4"), tmp_path / "model.gguf", edit=shorten)
    )


@pytest.mark.parametrize("text", ["", "[]", '{"model_type": "llama",'])
def test_damaged_config(checkpoint, tmp_path, text):
    folder = checkpoint("llama").save(tmp_path / "model")
    (folder / "config.json").write_text(text)
    assert "config.json" in refusal(folder)


def test_a_tokenizer_with_more_tokens_than_the_model(checkpoint, tmp_path):
    source = checkpoint("llama")
    tables = {name: source.tensors[name][:200] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    refusal(source.edited({"vocab_size": 200}, tables).save(tmp_path / "model"))


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text", "gpt_oss"])
def test_weights_that_are_not_numbers(checkpoint, write, family):
    source = checkpoint(family)
    name = "model.layers.0.self_attn.o_proj.weight"
    model, _ = write(source.edited(tensors={name: source.tensors[name] * np.nan}))
    refusal(model)


def test_a_gguf_with_only_a_vocabulary(checkpoint, tmp_path):
    [path] = write_gguf(checkpoint("llama"), tmp_path / "model.gguf", edit=lambda w: w.tensors[0].clear())
    assert not gguf.GGUFReader(path).tensors
    refusal(path)


@pytest.mark.parametrize("name", ["dense-large", "moe-large"])
@pytest.mark.parametrize("prompt_tokens", [2, 900])
def test_a_small_budget_is_refused_with_one_that_works(saved, name, prompt_tokens):
    model = saved(name, "BF16")
    flags = ("--raw", "--prompt", prompt_of(prompt_tokens), "--max-tokens", 2, *SAMPLED)
    named = re.findall(r"\d[\d.]* ?[KMG](?:i?B)?", refusal(model, *flags, "--budget", "1M"))[-1]
    assert len(generate(model, *flags, "--budget", named).tokens) == 2


def test_plan_refuses_a_byte_less_than_its_smallest_budget(tiny):
    least = plan(tiny)["smallest_budget"]
    assert plan(tiny, "--budget", f"{least}B")["budget"] == least
    assert "budget" in failure("plan", tiny, "--budget", f"{least - 1}B")


@pytest.mark.parametrize(
    ("tokens", "window", "flags"), [(101, 100, ["--context-window", 100]), (1500, 1024, [])]
)
def test_prompt_beyond_the_context(tiny, tokens, window, flags):
    line = refusal(tiny, "--prompt", prompt_of(tokens), *flags).replace(",", "")
    assert str(tokens) in line
    assert str(window) in line


def test_empty_prompt(tiny):
    assert "prompt" in refusal(tiny, "--prompt", "")


def test_chat_without_a_template(checkpoint, tmp_path):
    folder = checkpoint("llama").edited(files={"tokenizer_config.json": "{}"}).save(tmp_path / "model")
    assert "template" in failure("generate", folder, "--prompt", "the gate")


@pytest.mark.parametrize("io", [[], ["--io", "threads"], ["--io", "threads-buffered"]], ids=str)
@pytest.mark.parametrize("name", ["dense-large", "moe-large"])
def test_file_truncated_in_mid_run(checkpoint, saved, tmp_path, name, io):
    folder = checkpoint(name).save(tmp_path / "model", "BF16")
    path, metrics = folder / "model.safetensors", tmp_path / "metrics.json"
    with in_mid_run(folder, *smallest_budget(folder, 910, *io), "--metrics-json", metrics) as process:
        os.truncate(path, path.stat().st_size // 2)
        logits, stderr = process.communicate(timeout=60)
    assert process.returncode == 1
    assert re.fullmatch(r"sluice: .*model\.safetensors.*; .+", stderr.decode().splitlines()[-1])
    assert not metrics.exists()

    # Whatever came out was computed from the real weights. Its first byte has been read already.
    rows = (len(logits) + 1) // (4 * checkpoint(name).config["vocab_size"])
    whole = generate(saved(name, "BF16"), "--raw", "--prompt", "the gate", *SAMPLED, "--max-tokens", rows)
    assert logits == whole.logits.tobytes()[1:]
