"""Random trained heads in each published format, for a target's config. Even norms and kernels are random."""

import json
from dataclasses import dataclass

import gguf
import torch
from safetensors.torch import save_file

AUX_LAYERS = [0, 2, 1]
MASK, RANK, BLOCK = 5, 20, 6
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 23}


@dataclass
class Head:
    config: dict
    tensors: dict

    def save(self, folder):
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(
            {name: t.contiguous().clone() for name, t in self.tensors.items()}, folder / "model.safetensors"
        )
        return folder

    def edited(self, config=None, tensors=None):
        """A copy with some entries replaced. An entry of None is removed."""
        pairs = (self.config, config), (self.tensors, tensors)
        return Head(*({k: v for k, v in (old | (new or {})).items() if v is not None} for old, new in pairs))


def drawn(shapes, centred=False):
    generator = torch.Generator().manual_seed(3)

    def draw(name, shape):
        noise = torch.randn(shape, generator=generator)
        if "norm" in name or name.endswith("layer_scalar"):
            return 0.3 * noise + (not centred)
        if name.endswith("sink_bias"):
            return noise + 4
        return noise * (
            0.5
            if len(shape) == 1 or name.endswith(("kernel", "_codebook", "w1.weight"))
            else shape[-1] ** -0.5
        )

    return {name: draw(name, shape) for name, shape in shapes.items()}


def weights(prefix="", **shapes):
    return {f"{prefix}{name}.weight": shape for name, shape in shapes.items()}


def backbone(target, layers=2):
    return {
        "model_type": "qwen3",
        "hidden_size": target["hidden_size"],
        "vocab_size": target["vocab_size"],
        "intermediate_size": target.get("head_mlp_width", 88),
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 20,
        "rms_norm_eps": 0.01,
        "max_position_embeddings": 1024,
        "rope_parameters": {"rope_type": "default", "rope_theta": 70.0},
    }


def layer(c, prefix, inputs=1, qk_norms=True):
    width, size, inner = c["hidden_size"], c["head_dim"], c["intermediate_size"]
    queries, keys = c["num_attention_heads"] * size, c["num_key_value_heads"] * size
    gates = 2 if c.get("enable_qwen35_gated_q_proj") else 1
    return (
        weights(prefix, input_layernorm=[width], post_attention_layernorm=[width])
        | weights(prefix + "mlp.", gate_proj=[inner, width], up_proj=[inner, width], down_proj=[width, inner])
        | weights(
            prefix + "self_attn.",
            q_proj=[gates * queries, inputs * width],
            k_proj=[keys, inputs * width],
            v_proj=[keys, inputs * width],
            o_proj=[width, queries],
            **({"q_norm": [size], "k_norm": [size]} if qk_norms else {}),
        )
    )


def gemma_layer(c, prefix, size, absent):
    width = c["hidden_size"]
    shapes = layer(c | {"head_dim": size, "num_key_value_heads": 1}, prefix)
    shapes |= weights(prefix, pre_feedforward_layernorm=[width], post_feedforward_layernorm=[width])
    return {name: s for name, s in shapes.items() if name.split(".")[-2] not in absent} | {
        prefix + "layer_scalar": [1]
    }


def block(c, make_layer=layer):
    width = c["hidden_size"]
    shapes = weights(fc=[width, len(AUX_LAYERS) * width], hidden_norm=[width], norm=[width])
    for i in range(c["num_hidden_layers"]):
        shapes |= make_layer(c, f"layers.{i}.")
    return shapes


def with_bias(name, rows, columns):
    return {f"{name}.weight": [rows, columns], f"{name}.bias": [rows]}


def markov(c, kind="vanilla", vocabulary=None, with_markov=True):
    """Its settings and its shapes."""
    width, tokens = c["hidden_size"], c["vocab_size"]
    shapes = weights("markov_head.", markov_w1=[tokens, RANK], markov_w2=[vocabulary or tokens, RANK])
    shapes |= with_bias("confidence_head.proj", 1, width + RANK * with_markov)
    if kind == "gated":
        shapes |= with_bias("markov_head.gate_proj", RANK, width + RANK)
    if kind == "rnn":
        shapes |= with_bias("markov_head.joint_proj", 3 * RANK, width + 2 * RANK)
    settings = {"markov_rank": RANK, "markov_head_type": kind, "enable_confidence_head": True}
    return settings | {"confidence_head_with_markov": with_markov}, shapes


def own_tables(c):
    return weights(
        embed_tokens=[c["vocab_size"], c["hidden_size"]], lm_head=[c["vocab_size"], c["hidden_size"]]
    )


def nested(architecture, target, c, **settings):
    settings |= {"mask_token_id": MASK, "target_layer_ids": AUX_LAYERS}
    top = {
        "architectures": [architecture],
        "block_size": BLOCK,
        "num_target_layers": target["num_hidden_layers"],
    }
    return c | top | {"dflash_config": settings}


def dflash(target, **settings):
    c = backbone(target) | settings
    return Head(nested("DFlashDraftModel", target, c), drawn(block(c)))


def dflash2(target):
    c = backbone(target) | SLIDING | {"use_sliding_window": True, "is_causal": False}
    width, table = c["hidden_size"], [c["vocab_size"], RANK]
    shapes = block(c) | weights("candidate_selector.", hidden_projection=[RANK, width])
    shapes |= {f"candidate_selector.{side}_codebook": table for side in ("predecessor", "successor")}
    for module in (f"layers.{i}.{half}_conv." for i in range(2) for half in ("attention", "mlp")):
        shapes |= {module + "base_kernel": [2, 3, width]} | weights(
            module, kernel_projection=[6 * width // 8, width]
        )
    settings = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 16}
    scales = {"input_embedding_scale": 3.0, "output_multiplier": 0.7, "final_logit_softcapping": 6.0}
    return Head(nested("DFlash2DraftModel", target, c, **settings, **scales), drawn(shapes))


def dspine(target):
    c, code, bridge = backbone(target, 3), 28, "selected_prefix_bridge."
    width = c["hidden_size"]
    shapes = block(c) | with_bias(bridge + "gate", RANK, code)
    shapes |= weights(bridge, predecessor_gate=[RANK, code], prev=[RANK, code])
    shapes |= {bridge + "codebook": [c["vocab_size"], code], bridge + "read_weight": [code, width]}
    shapes |= {
        bridge + "early_read_weights": [2, code, width],
        bridge + "feature_write_weights": [3, width, RANK],
    }
    fixed = {
        bridge + "out.weight": torch.zeros(code, RANK),
        bridge + "independent_write_version": torch.tensor(1),
    }
    settings = {
        "draft_block_causal": True,
        "selected_prefix_code_bridge": {"code_size": code, "rank": RANK, "eps": 1e-6},
        "selected_prefix_feature_layers": [1, 2, 3],
        "selected_prefix_last_write_refine": {
            "kind": "exact_sender",
            "version": 1,
            "head_topk": 16,
            "weight": 1,
        },
        "selected_prefix_terminal": False,
    }
    return Head(nested("DFlashDraftModel", target, c, **settings), drawn(shapes) | fixed)


def specforge_dspark(target, kind, with_markov=True):
    yarn = {"rope_type": "yarn", "rope_theta": 70.0, "factor": 4.0, "original_max_position_embeddings": 256}
    c = backbone(target) | {"rope_parameters": yarn}
    settings, shapes = markov(c, kind, with_markov=with_markov)
    return Head(
        nested("DSparkDraftModel", target, c, projector_type="dspark", **settings), drawn(block(c) | shapes)
    )


def lfm2(target):
    c = backbone(target) | {"rope_is_neox_style": False}
    settings, shapes = markov(c)
    return Head(nested("Lfm2DSparkDraftModel", target, c | settings), drawn(block(c) | shapes))


def deepspec(target, extra=None, make_layer=layer, **settings):
    """Its partial_rotary_factor is one that it has from its target, and does not obey."""
    rope = {"rope_type": "default", "rope_theta": 70.0, "partial_rotary_factor": 0.5}
    c = backbone(target) | {"architectures": ["Qwen3DSparkModel"], "rope_parameters": rope} | settings
    c |= {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": AUX_LAYERS, "num_anchors": 1}
    head_settings, shapes = markov(c, c.get("markov_head_type", "vanilla"))
    shapes |= block(c, make_layer) | own_tables(c) | (extra or {})
    return Head(c | head_settings, drawn(shapes, centred=c["model_type"] == "qwen3_5"))


def ornith(target):
    return deepspec(
        target, architectures=["Qwen35DSparkModel"], model_type="qwen3_5", enable_qwen35_gated_q_proj=True
    )


def nemotron(target):
    sinks = {f"layers.{i}.self_attn.attention_sink_bias": [4] for i in range(2)}
    settings = {"dflash_query_causal": True, "attention_sink_bias": True, "sample_from_anchor": False}
    return deepspec(target, sinks, sliding_window=23, has_lm_head=False, **settings).edited(
        tensors={"lm_head.weight": None}
    )


def bonsai(target):
    width = target["hidden_size"]
    noise = with_bias("log_snr_embed.fc1", width, 128) | with_bias("log_snr_embed.fc2", width, width)
    return deepspec(target, noise, log_snr_conditioning=True, min_log_snr=-9.0, max_log_snr=9.0)


def softened(tensors):
    """Gemma leaves the scale of its scores to these gains."""
    return {name: t * 0.2 if "q_norm" in name else t for name, t in tensors.items()}


def gemma_dspark(target):
    full = {"partial_rotary_factor": 0.5, "rope_theta": 70.0, "rope_type": "proportional"}
    head = deepspec(
        target,
        make_layer=lambda c, prefix: gemma_layer(c, prefix, 28, ["v_proj"]),
        architectures=["Gemma4DSparkModel"],
        model_type="gemma4_text",
        attention_k_eq_v=True,
        final_logit_softcapping=2.0,
        global_head_dim=28,
        hidden_size_per_layer_input=0,
        layer_types=["full_attention"] * 2,
        num_global_key_value_heads=1,
        rope_parameters={
            "full_attention": full,
            "sliding_attention": {"rope_theta": 9.0, "rope_type": "default"},
        },
    )
    return Head(head.config, softened(head.tensors))


REDUCED = 100


def reduced(c):
    """Every third token."""
    return {
        "d2t": torch.arange(REDUCED) * 2 + 1,
        "t2d": torch.isin(torch.arange(c["vocab_size"]), torch.arange(REDUCED) * 3 + 1),
    }


def speculators(algorithm, c, tokens, **settings):
    proposal = {"proposal_type": "greedy", "speculative_tokens": tokens}
    return settings | {
        "speculators_model_type": algorithm,
        "speculators_config": {
            "algorithm": algorithm,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": None, "architectures": []},
        },
        "transformer_layer_config": c,
        "draft_vocab_size": REDUCED,
    }


def speculators_dspark(target, from_anchor):
    c = backbone(target)
    settings, shapes = markov(c, vocabulary=REDUCED)
    settings |= {"block_size": BLOCK, "mask_token_id": MASK, "sample_from_anchor": from_anchor}
    settings |= {"aux_hidden_state_layer_ids": [i + 1 for i in AUX_LAYERS]}
    # Its trainer counts a window from the anchor and servers from each row, so this one is never full.
    c |= SLIDING | {"sliding_window": 500, "use_sliding_window": True}
    shapes |= block(c) | weights(lm_head=[REDUCED, c["hidden_size"]])
    config = speculators(
        "dspark", c, BLOCK - (not from_anchor), sliding_window_non_causal=from_anchor, **settings
    )
    return Head(config, drawn(shapes) | reduced(c))


def eagle(c, prefix, qk_norms, vocabulary=REDUCED):
    width = c["hidden_size"]
    shapes = layer(c, prefix, 2, qk_norms) | weights(prefix, hidden_norm=[width])
    return shapes | weights(fc=[width, 3 * width], norm=[width], lm_head=[vocabulary, width])


def specforge_eagle(target):
    c = backbone(target, 1) | {"model_type": "llama", "architectures": ["LlamaForCausalLMEagle3"]}
    return Head(c | {"draft_vocab_size": REDUCED}, drawn(eagle(c, "midlayer.", False)) | reduced(c))


def speculators_eagle(target, *flags):
    c = backbone(target, 1)
    width = c["hidden_size"]
    norms = weights(input_norm=[3 * width]) if "norm_before_fc" in flags else {}
    norms |= {f"fc_norm.{i}.weight": [width] for i in range(3) if "fc_norm" in flags}
    settings = dict.fromkeys(flags, True)
    config = speculators(
        "eagle3", c, 3, eagle_aux_hidden_state_layer_ids=[i + 1 for i in AUX_LAYERS], **settings
    )
    return Head(config, drawn(eagle(c, "layers.0.", True) | norms) | reduced(c))


def deepspec_eagle(target):
    c = backbone(target, 1) | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": AUX_LAYERS}
    shapes = eagle(c, "layers.0.", True) | own_tables(c)
    return Head(c | {"ttt_length": 3, "step_loss_decay": 1.0}, drawn(shapes))


def assistant(target, clustered):
    """The target's vocabulary must be a multiple of 9."""
    width, tokens, outer = 44, target["vocab_size"], target["hidden_size"]
    c = target | {
        "hidden_size": width,
        "intermediate_size": 88,
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 2,
    }
    c |= {
        "layer_types": SLIDING["layer_types"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    c |= {"use_double_wide_mlp": False, "enable_moe_block": False}
    shapes = weights(pre_projection=[width, 2 * outer], post_projection=[outer, width])
    shapes |= weights("model.", embed_tokens=[tokens, width], norm=[width])
    for i, size in enumerate((c["head_dim"], c["global_head_dim"])):
        shapes |= gemma_layer(c, f"model.layers.{i}.", size, ["k_proj", "v_proj", "k_norm"])
    tensors = softened(
        drawn(shapes | (weights("masked_embedding.", centroids=[9, width]) if clustered else {}))
    )
    if clustered:
        tensors["masked_embedding.token_ordering"] = torch.randperm(
            tokens, generator=torch.Generator().manual_seed(0)
        )
    config = {
        "architectures": ["Gemma4AssistantForCausalLM"],
        "model_type": "gemma4_assistant",
        "text_config": c,
    }
    clusters = {"use_ordered_embeddings": clustered, "num_centroids": 9, "centroid_intermediate_top_k": 3}
    return Head(config | clusters | {"backbone_hidden_size": outer}, tensors)


def mtp_tensor(name, tensor):
    """What the MTP layer has in place of a tensor of the model's last layer."""
    return tensor.flip(0) if "norm" in name else tensor * -0.9


def with_mtp(checkpoint):
    c = checkpoint.config.get("text_config", checkpoint.config)
    width, last = c["hidden_size"], f".layers.{c['num_hidden_layers'] - 1}."
    shapes = weights(
        "mtp.", fc=[width, 2 * width], norm=[width], pre_fc_norm_embedding=[width], pre_fc_norm_hidden=[width]
    )
    tensors = {
        "mtp.layers.0." + name.split(last)[1]: mtp_tensor(name, t)
        for name, t in checkpoint.tensors.items()
        if last in name
    }
    return checkpoint.edited(tensors=tensors | drawn(shapes, centred=c["model_type"].startswith("qwen3_5")))


LLAMA_CPP_NAMES = {
    "hidden_norm": "enc.output_norm",
    "markov_head.": "",
    "confidence_head.proj": "conf_proj",
    "candidate_selector.hidden_projection": "selector_hidden",
    "candidate_selector.": "selector_",
    "_codebook": ".weight",
    "attention_conv.": "attn_conv_",
    "mlp_conv.": "ffn_conv_",
    "base_kernel": "base",
    "kernel_projection": "proj",
    "layers.": "blk.",
}
BONSAI_NAMES = {
    "log_snr_embed.": "dspark.log_snr_",
    "fc.": "dspark.fc.",
    "hidden_norm": "dspark.hidden_norm",
    "markov_head.markov_w1": "dspark.markov_head_a",
    "markov_head.markov_w2": "dspark.markov_head_b",
    "confidence_head.proj": "dspark.confidence_head",
}


def write_gguf(head, path, architecture, settings):
    c = head.config.get("transformer_layer_config", head.config)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(c["num_hidden_layers"])
    writer.add_embedding_length(c["hidden_size"])
    writer.add_feed_forward_length(c["intermediate_size"])
    writer.add_head_count(c["num_attention_heads"])
    writer.add_head_count_kv(c["num_key_value_heads"])
    writer.add_key_length(c["head_dim"])
    writer.add_layer_norm_rms_eps(c["rms_norm_eps"])
    writer.add_rope_freq_base(c["rope_parameters"]["rope_theta"])
    if architecture == "dflash":
        writer.add_mask_token_id(MASK)
    for key, value in settings.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    usual = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, c["num_hidden_layers"])
    for published, tensor in head.tensors.items():
        name = usual.get_name(published if "lm_head" in published else "model." + published, [".weight"])
        if not name:
            name = published
            for old, new in (LLAMA_CPP_NAMES if architecture == "dflash" else BONSAI_NAMES).items():
                name = name.replace(old, new)
        if name != "t2d":
            writer.add_tensor(name, (tensor + torch.arange(len(tensor)) if name == "d2t" else tensor).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
