"""What a head's logits should be, by other projects' code. See tests/requirements-references.txt.

Each function takes a Head and the target as transformers runs it, and returns `expect(context, path)`: the
logits after a path that starts at the anchor, with minus infinity for tokens that get none.
"""

import copy
import importlib.util
import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from tiny_heads import AUX_LAYERS, BLOCK, MASK, mtp_tensor


@dataclass
class Context:
    tokens: list
    states: list  # transformers' hidden_states
    shared_kv: dict

    def aux_hidden(self, layers=AUX_LAYERS):
        return torch.cat([self.states[layer + 1] for layer in layers], -1)

    def positions(self, more):
        return torch.arange(len(self.tokens) + more)[None]


def imported(name):
    """Without the packages' front pages, which import all that their training and serving need."""
    parts = name.split(".")
    for package in (".".join(parts[:end]) for end in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            if not spec:
                pytest.skip(f"{package} is not installed")
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def filled(model, tensors, absent=()):
    report = model.load_state_dict(tensors, strict=False)
    assert not report.unexpected_keys
    assert all(name.startswith(absent) for name in report.missing_keys), report.missing_keys
    return model.eval()


def config_of(settings, kind=transformers.Qwen3Config, attention="sdpa"):
    config = kind(**{key: copy.deepcopy(value) for key, value in settings.items() if key != "model_type"})
    config._attn_implementation = attention
    return config


def masked(path):
    return torch.tensor([[path[0]] + [MASK] * (BLOCK - 1)])


def spread(target, tokens, logits):
    return torch.full([target.lm_head.out_features], -torch.inf).scatter(0, tokens, logits)


def unreduced(head, target, logits):
    return spread(target, head.tensors["t2d"].nonzero()[:, 0], logits)


# Block heads


def run_block(model, target, context, path, scale=1):
    embeddings = target.get_input_embeddings().weight[masked(path)] * scale
    return model(
        position_ids=context.positions(BLOCK), noise_embedding=embeddings, target_hidden=context.aux_hidden()
    )


def dflash(head, target):
    model = filled(imported("dflash.model").DFlashDraftModel(config_of(head.config)), head.tensors)
    return lambda context, path: model.compute_logits(
        run_block(model, target, context, path), target.lm_head
    )[0, len(path)]


def dflash2(head, target):
    module = imported("dflash.model")
    tensors = {name.replace("_codebook", "_codebook.weight"): t for name, t in head.tensors.items()}
    model = filled(module.DFlash2DraftModel(config_of(head.config)), tensors)

    def expect(context, path):
        hidden = run_block(
            model, target, context, path, head.config["dflash_config"]["input_embedding_scale"]
        )
        # Its scores come out only on their way to being sampled.
        with mock.patch.object(module, "_sampling_probs", wraps=module._sampling_probs) as sampling:
            _, tokens, _ = model.propose(
                hidden[:, len(path), None], torch.tensor(path[-1:]), target.lm_head, 1.0
            )
        return spread(target, tokens[0, 0], sampling.call_args[0][0][0, 0])

    return expect


def dspine(head, target):
    """The layers are dflash's. No package has the bridge, so this follows its paper."""
    prefix = "selected_prefix_bridge."
    w = {name.removeprefix(prefix): t for name, t in head.tensors.items() if name.startswith(prefix)}
    model = imported("dflash.model").DFlashDraftModel(config_of(head.config | {"is_causal": True}))
    filled(model, {name: t for name, t in head.tensors.items() if not name.startswith(prefix)})
    reads, scale, last = [*w["early_read_weights"], w["read_weight"]], len(w["read_weight"]) ** 0.5, {}

    def written(i, states, codes, before):
        gate = torch.sigmoid(
            codes @ w["gate.weight"].T + w["gate.bias"] + before @ w["predecessor_gate.weight"].T
        )
        sizes = states.square().mean(-1, keepdim=True).sqrt()
        return states + sizes * ((gate * (before @ w["prev.weight"].T)) @ w["feature_write_weights"][i].T)

    def bridge(layer, _, output):
        i = list(model.layers).index(layer)
        codes = scale * torch.nn.functional.normalize(output[0] @ reads[i].T, dim=-1)
        codes[0] = scale * w["codebook"][last["anchor"]]
        last.update(states=output[0], codes=codes)
        return torch.cat([output[0, :1], written(i, output[0, 1:], codes[1:], codes[:-1])])[None]

    for layer in model.layers:
        layer.register_forward_hook(bridge)

    def expect(context, path):
        row, last["anchor"] = len(path), path[0]
        tokens = target.lm_head(run_block(model, target, context, path)[0, row]).topk(16).indices
        state = written(-1, last["states"][row], last["codes"][row], scale * w["codebook"][path[-1]])
        return spread(target, tokens, target.lm_head(model.norm(state))[tokens])

    return expect


def specforge_dspark(head, target, threshold=0):
    model = filled(
        imported("specforge.modeling.draft.dspark").DSparkDraftModel(config_of(head.config)), head.tensors
    )

    def expect(context, path):
        hidden, before = run_block(model, target, context, path)[None, :, : len(path)], torch.tensor([[path]])
        if model.predict_confidence(hidden, prev_token_ids=before).flatten()[-1].sigmoid() < threshold:
            return None
        return model.apply_logits_head(target.lm_head(hidden), prev_token_ids=before, hidden_states=hidden)[
            0, 0, -1
        ]

    return expect


def deepspec_dspark(head, _):
    gemma = head.config["model_type"] == "gemma4_text"
    module = imported(f"deepspec.modeling.dspark.{'gemma4' if gemma else 'qwen3'}.modeling")
    if gemma:
        # It was written for a transformers that kept the global layers' heads at the top of the config.
        sizes = {"head_dim": head.config["global_head_dim"], "num_key_value_heads": 1, "per_layer_config": {}}
        config = config_of(head.config | sizes, transformers.Gemma4TextConfig)
        vars(config).update(global_head_dim=config.head_dim, num_global_key_value_heads=1)
        rotary = module.Gemma4TextRotaryEmbedding
        with mock.patch.object(module, "Gemma4TextRotaryEmbedding", lambda config, **_: rotary(config)):
            model = module.Gemma4DSparkModel(config)
    else:
        model = module.Qwen3DSparkModel(config_of(head.config))
    filled(model, head.tensors)

    def expect(context, path):
        hidden = model._forward_backbone(
            target_hidden_states=context.aux_hidden(),
            noise_embedding=model.embed_tokens(masked(path)),
            position_ids=context.positions(BLOCK),
            is_causal=False,
        )[None, :, : len(path)]
        logits = model.compute_logits(hidden)
        return model.markov_head.apply_block_logits(
            logits, token_ids=torch.tensor([[path]]), hidden_states=hidden
        )[0, 0, -1]

    return expect


def mlx_dspark(head, target, folder):
    mx = pytest.importorskip("mlx.core")
    # It takes RoPE from mlx-vlm, whose function is mlx-lm's.
    sys.modules.setdefault(
        "mlx_vlm.models.gemma4.rope_utils", pytest.importorskip("mlx_lm.models.rope_utils")
    )
    module = imported("mlx_dspark.model")
    config = module.DSparkConfig.from_json(folder / "config.json")
    config.has_own_embed, config.has_own_lm_head = (
        f"{n}.weight" in head.tensors for n in ("embed_tokens", "lm_head")
    )
    model = module.DSparkDrafter(config)
    model.load_weights(
        [(n, mx.array(t.numpy()) + (config.offset_rms_norm and "norm" in n)) for n, t in head.tensors.items()]
    )
    table, output = (
        mx.array(m.weight.detach().numpy()) for m in (target.get_input_embeddings(), target.lm_head)
    )
    model.bind_embed(lambda ids: table[ids])
    model.bind_lm_head(lambda hidden: hidden @ output.T)

    def expect(context, path):
        caches = model.make_ctx_cache()
        model.update_context(mx.array(context.aux_hidden().numpy()), 0, caches)
        hidden = model.backbone(model.embed(mx.array(masked(path).numpy())), len(context.tokens), caches)
        logits = model.compute_logits(model.head_slice(hidden, BLOCK))[0, len(path) - 1]
        return torch.tensor(np.array(logits + model.markov_head.step_bias(mx.array(path[-1:]))[0]))

    return expect


def from_speculators(name):
    if "speculators" not in sys.modules:
        package = sys.modules[imported("speculators.model").__package__]
        for module in ("config", "model"):
            vars(package).update({k: v for k, v in vars(getattr(package, module)).items() if k[0].isupper()})
        # The registries would import every algorithm's trainer.
        package.SpeculatorModelConfig.auto_populate_registry = (
            package.SpeculatorModel.auto_populate_registry
        ) = lambda: None
        imported("speculators.proposals.greedy")
    return imported(f"speculators.models.{name}")


def speculators_model(head, target, algorithm, name):
    module = from_speculators(f"{algorithm}.config")
    settings = getattr(module, f"{name}SpeculatorConfig")
    settings.model_rebuild(_types_namespace={"torch": torch})
    setattr(sys.modules[module.__package__], settings.__name__, settings)
    module = from_speculators(f"{algorithm}.core")
    layers = config_of(head.config["transformer_layer_config"], attention="eager")
    config = settings(**head.config | {"transformer_layer_config": layers})
    tensors = head.tensors | {"embed_tokens.weight": target.get_input_embeddings().weight}
    return filled(getattr(module, f"{name}DraftModel")(config), tensors, "verifier_")


def speculators_dspark(head, target):
    model = speculators_model(head, target, "dspark", "DSpark")

    def expect(context, path):
        """By its training pass, with one place where an anchor may be."""
        count, row = len(context.tokens), len(path) - model.config.sample_from_anchor
        ids = torch.tensor([context.tokens + path[:1] * (BLOCK + 1)])
        aux = torch.nn.functional.pad(context.aux_hidden(), (0, 0, 0, BLOCK + 1))
        last = torch.zeros(*ids.shape, model.hidden_size)
        hidden, logits, *_ = model._backbone_forward(
            aux, ids, context.positions(BLOCK + 1) == count, last, ids * 0, max_anchors=1
        )
        bias = model.markov_head.block_bias(
            prev_token_ids=torch.tensor([path[-1:]]), hidden_states=hidden[:, row, None]
        )
        return unreduced(head, target, logits[0, row] + bias[0, 0])

    return expect


# Autoregressive heads


def speculators_eagle(head, target):
    model = speculators_model(head, target, "eagle3", "Eagle3")
    steps = []
    model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits))

    def expect(context, path):
        """By its training pass, which takes the steps from every position at once."""
        ids = torch.tensor([context.tokens[1:] + path])
        aux = torch.nn.functional.pad(context.aux_hidden(), (0, 0, 0, len(path) - 1))
        model(aux, ids, ids * 0, ttt_steps=len(path))
        return unreduced(head, target, steps[-1][0, len(context.tokens) - 1])

    return expect


def stepped(run, states, context, path):
    """The last state, where `run(states, tokens, mask, positions)` gives each row's next."""
    for count in range(1, len(path) + 1):
        ids = torch.tensor([context.tokens[1:] + path[:count]])
        mask = torch.full([1, 1, ids.numel(), ids.numel()], -torch.inf).triu(1)
        states = torch.cat([states, run(states, ids, mask, context.positions(count - 1))[:, -1:]], 1)
    return states[0, -1]


def specforge_eagle(head, target):
    config = config_of(head.config, transformers.LlamaConfig, "eager")
    model = imported("specforge.modeling.draft.llama3_eagle").LlamaForCausalLMEagle3(config)
    filled(model, head.tensors | {"embed_tokens.weight": target.get_input_embeddings().weight})
    depth = target.config.num_hidden_layers

    def run(states, ids, mask, positions):
        return model.backbone(model.embed_input_ids(ids), states, None, mask, positions, use_cache=False)

    def expect(context, path):
        states = model.project_hidden_states(context.aux_hidden([1, depth // 2 - 1, depth - 4]))
        return unreduced(head, target, model.compute_logits(stepped(run, states, context, path)))

    return expect


def deepspec_eagle(head, _):
    model = imported("deepspec.modeling.eagle3.qwen3.modeling").Qwen3Eagle3Model(config_of(head.config))
    filled(model, head.tensors)

    def run(states, ids, mask, positions):
        return model(hidden_states=states, input_ids=ids, position_ids=positions, attention_mask=mask)

    return lambda context, path: model.compute_logits(
        stepped(run, model.project_hidden_states(context.aux_hidden()), context, path)
    )


def mtp(checkpoint, target):
    last = target.model.layers[-1]
    make = from_speculators("mtp.model_definitions")._create_mtp_layer_class
    layer = make("Layer", type(last), type(last.input_layernorm), hybrid=True)(target.config)
    names = {"input_proj": "fc", "final_layernorm": "norm"}
    names |= {"token_layernorm": "pre_fc_norm_embedding", "hidden_layernorm": "pre_fc_norm_hidden"}
    own = {f"{theirs}.weight": checkpoint.tensors[f"mtp.{ours}.weight"] for theirs, ours in names.items()}
    filled(layer, own | {name: mtp_tensor(name, t) for name, t in last.state_dict().items()})

    def run(states, ids, mask, positions):
        axes = positions.expand(3, 1, -1) if "mrope_section" in target.config.rope_parameters else positions
        return layer(
            states, target.model.embed_tokens(ids), mask, positions, target.model.rotary_emb(states, axes)
        )

    return lambda context, path: target.lm_head(stepped(run, context.states[-1], context, path))


def assistant(head, target):
    model = transformers.Gemma4AssistantForCausalLM(
        transformers.Gemma4AssistantConfig.from_dict(copy.deepcopy(head.config))
    )
    filled(model, head.tensors, "lm_head")

    def expect(context, path):
        # As much of a sliding layer as the target's cache holds.
        held = [
            side[:, :, 1 - target.config.sliding_window :] for side in context.shared_kv["sliding_attention"]
        ]
        state, position = context.states[-1][:, -1:], torch.tensor([[len(context.tokens)]])
        for token in path:
            joined = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
            output = model(
                inputs_embeds=joined,
                position_ids=position,
                shared_kv_states=context.shared_kv | {"sliding_attention": held},
            )
            state, logits = output.last_hidden_state, output.logits[0, 0]
        return logits.masked_fill(logits == logits.min(), -torch.inf) if model.masked_embedding else logits

    return expect
