#include "model/names.h"

#include <stdio.h>
#include <string.h>

/* In a pattern, | separates alternatives, and # stands for an expert's number. Each alternative is tried with
 * the suffix ".weight" or ".bias", and then bare, or with "_bias". An error names the first alternative with
 * the first suffix, or bare if it ends in $. */
static const struct tensor_name usual[TENSOR_ROLES] = {
    [TENSOR_EMBEDDING] = {"token_embd", "embed_tokens"},
    [TENSOR_FINAL_NORM] = {"output_norm", "norm"},
    [TENSOR_PER_LAYER_EMBEDDING] = {"per_layer_token_embd", "embed_tokens_per_layer"},
    [TENSOR_PER_LAYER_PROJECTION] = {"per_layer_model_proj", "per_layer_model_projection"},
    [TENSOR_PER_LAYER_NORM] = {"per_layer_proj_norm", "per_layer_projection_norm"},
    [TENSOR_MIXER_NORM] = {"attn_norm", "input_layernorm"},
    [TENSOR_MIXER_POST_NORM] = {"post_attention_norm", "post_self_attn_layernorm"},
    [TENSOR_FEED_FORWARD_NORM] = {"ffn_norm", "post_attention_layernorm"},
    [TENSOR_FEED_FORWARD_POST_NORM] = {"post_ffw_norm", "post_feedforward_layernorm"},
    [TENSOR_QUERY_KEY_VALUE] = {"attn_qkv", "self_attn.qkv_proj"},
    [TENSOR_QUERY] = {"attn_q", "self_attn.q_proj"},
    [TENSOR_KEY] = {"attn_k", "self_attn.k_proj"},
    [TENSOR_VALUE] = {"attn_v", "self_attn.v_proj"},
    [TENSOR_ATTENTION_OUTPUT] = {"attn_output", "self_attn.o_proj"},
    [TENSOR_QUERY_NORM] = {"attn_q_norm", "self_attn.q_norm"},
    [TENSOR_KEY_NORM] = {"attn_k_norm", "self_attn.k_norm"},
    [TENSOR_SINKS] = {"attn_sinks", "self_attn.sinks$"},
    [TENSOR_ATTENTION_GATE] = {"attn_gate", "self_attn.gate_proj"},
    [TENSOR_MLA_QUERY_DOWN] = {"attn_q_a", "self_attn.q_a_proj"},
    [TENSOR_MLA_QUERY_NORM] = {"attn_q_a_norm", "self_attn.q_a_layernorm"},
    [TENSOR_MLA_QUERY_UP] = {"attn_q_b", "self_attn.q_b_proj"},
    [TENSOR_MLA_DOWN] = {"attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"},
    [TENSOR_MLA_NORM] = {"attn_kv_a_norm", "self_attn.kv_a_layernorm"},
    [TENSOR_MLA_UP] = {"attn_kv_b", "self_attn.kv_b_proj"},
    [TENSOR_MLA_KEYS] = {"attn_k_b", "self_attn.embed_q"},
    [TENSOR_MLA_VALUES] = {"attn_v_b", "self_attn.unembed_out"},
    [TENSOR_RECURRENT_INPUT] = {"attn_qkv", "linear_attn.in_proj_qkv"},
    [TENSOR_RECURRENT_DECAY] = {"ssm_alpha", "linear_attn.in_proj_a"},
    [TENSOR_RECURRENT_STRENGTH] = {"ssm_beta", "linear_attn.in_proj_b"},
    [TENSOR_RECURRENT_GATE] = {"attn_gate", "linear_attn.in_proj_z"},
    [TENSOR_RECURRENT_INPUT_GATE] = {"attn_qkv_gate", NULL},
    [TENSOR_RECURRENT_BETA_DECAY] = {"ssm_beta_alpha", NULL},
    [TENSOR_RECURRENT_CONVOLUTION] = {"ssm_conv1d", "linear_attn.conv1d"},
    [TENSOR_RECURRENT_DECAY_BIAS] = {"ssm_dt.bias$", "linear_attn.dt_bias$"},
    [TENSOR_RECURRENT_RATES] = {"ssm_a$", "linear_attn.A_log$"},
    [TENSOR_RECURRENT_SKIPS] = {"ssm_d$", "mixer.D$"},
    [TENSOR_RECURRENT_NORM] = {"ssm_norm", "linear_attn.norm"},
    [TENSOR_RECURRENT_OUTPUT] = {"ssm_out", "linear_attn.out_proj"},
    [TENSOR_GATE_UP] = {"ffn_up", "mlp.gate_up_proj"},
    [TENSOR_GATE] = {"ffn_gate", "mlp.gate_proj"},
    [TENSOR_UP] = {"ffn_up", "mlp.up_proj"},
    [TENSOR_DOWN] = {"ffn_down", "mlp.down_proj"},
    [TENSOR_XIELU + XIELU_ALPHA_P] = {NULL, "mlp.act_fn.alpha_p$"},
    [TENSOR_XIELU + XIELU_ALPHA_N] = {NULL, "mlp.act_fn.alpha_n$"},
    [TENSOR_XIELU + XIELU_BETA] = {NULL, "mlp.act_fn.beta$"},
    [TENSOR_XIELU + XIELU_EPS] = {NULL, "mlp.act_fn.eps$"},
    [TENSOR_SHARED_GATE] = {"ffn_gate_shexp", "mlp.shared_experts.gate_proj"},
    [TENSOR_SHARED_UP] = {"ffn_up_shexp", "mlp.shared_experts.up_proj"},
    [TENSOR_SHARED_DOWN] = {"ffn_down_shexp", "mlp.shared_experts.down_proj"},
    [TENSOR_SHARED_WEIGHT] = {"ffn_gate_inp_shexp", "mlp.shared_expert_gate"},
    [TENSOR_MOE_LATENT_IN] = {"ffn_latent_down", "mixer.fc1_latent_proj"},
    [TENSOR_MOE_LATENT_OUT] = {"ffn_latent_up", "mixer.fc2_latent_proj"},
    [TENSOR_ROUTER] = {"ffn_gate_inp", "mlp.gate"},
    [TENSOR_ROUTER_NORM] = {"ffn_gate_inp.scale$", "router.scale$"},
    [TENSOR_SCORE_CORRECTION_BIAS] = {"exp_probs_b.bias$", "mlp.gate.e_score_correction_bias$"},
    [TENSOR_EXPERTS_GATE_UP] = {"ffn_gate_up_exps", "mlp.experts.gate_up_proj$"},
    [TENSOR_EXPERTS_GATE] = {"ffn_gate_exps", "mlp.experts.#.gate_proj|mlp.switch_mlp.gate_proj"},
    [TENSOR_EXPERTS_UP] = {"ffn_up_exps", "mlp.experts.#.up_proj|mlp.switch_mlp.up_proj"},
    [TENSOR_EXPERTS_DOWN] = {"ffn_down_exps",
                             "mlp.experts.#.down_proj|mlp.experts.down_proj|mlp.switch_mlp.down_proj"},
    [TENSOR_EXPERTS_SCALE] = {"ffn_down_exps.scale$", "router.per_expert_scale$"},
    [TENSOR_EXPERTS_NORM] = {"pre_ffw_norm_2", "pre_feedforward_layernorm_2"},
    [TENSOR_EXPERTS_POST_NORM] = {"post_ffw_norm_2", "post_feedforward_layernorm_2"},
    [TENSOR_SHARED_POST_NORM] = {"post_ffw_norm_1", "post_feedforward_layernorm_1"},
    [TENSOR_PER_LAYER_GATE] = {"inp_gate", "per_layer_input_gate"},
    [TENSOR_PER_LAYER_OUTPUT] = {"proj", "per_layer_projection"},
    [TENSOR_PER_LAYER_POST_NORM] = {"post_norm", "post_per_layer_input_norm"},
    [TENSOR_LAYER_SCALE] = {"layer_output_scale", "layer_scalar$"},
    [TENSOR_OUTPUT] = {"output", "lm_head|language_model.lm_head"},
};

/* Writes out the first alternative of a pattern. */
static void format_name(const struct tensor_names *names, struct tensor_key key, const char *pattern,
                        bool bare, char *name)
{
    bool gguf = names->catalog->format == FORMAT_GGUF;
    int length = snprintf(name, NAME_LIMIT, "%s", key.role == TENSOR_OUTPUT ? "" : names->prefix);
    if (key.role >= TENSOR_MIXER_NORM && key.role != TENSOR_OUTPUT)
        length += sprintf(name + length, "%s.%u.", gguf ? "blk" : "layers", key.layer);
    for (; *pattern && *pattern != '|' && *pattern != '$'; pattern++)
        if (*pattern == '#')
            length += sprintf(name + length, "%u", key.expert);
        else
            name[length++] = *pattern;
    const char *weight = bare ? "" : ".weight", *bias = bare ? "_bias" : ".bias";
    sprintf(name + length, "%s", key.bias ? bias : weight);
}

const struct tensor *tensor_names_find(const struct tensor_names *names, struct tensor_key key,
                                       char expected[NAME_LIMIT])
{
    bool gguf = names->catalog->format == FORMAT_GGUF;
    struct tensor_name own = names->config->names[key.role];
    const char *pattern = gguf ? own.gguf : own.checkpoint;
    if (!pattern)
        pattern = gguf ? usual[key.role].gguf : usual[key.role].checkpoint;
    *expected = '\0';
    if (pattern)
        format_name(names, key, pattern, pattern[strcspn(pattern, "|$")] == '$', expected);
    while (pattern) {
        for (int bare = 0; bare < 2; bare++) {
            char name[NAME_LIMIT];
            format_name(names, key, pattern, bare, name);
            const struct tensor *tensor = catalog_find(names->catalog, name);
            if (tensor)
                return tensor;
        }
        const char *bar = strchr(pattern, '|');
        pattern = bar ? bar + 1 : NULL;
    }
    return NULL;
}

struct tensor_names tensor_names_for(const struct catalog *catalog, const struct model_config *config)
{
    static const char *const prefixes[] = {"model.", "model.language_model.", "language_model.model.",
                                           "backbone.", ""};
    char expected[NAME_LIMIT];
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        struct tensor_names names = {catalog, config, prefixes[i]};
        if (tensor_names_find(&names, (struct tensor_key){.role = TENSOR_EMBEDDING}, expected))
            return names;
    }
    return (struct tensor_names){catalog, config, catalog->format == FORMAT_GGUF ? "" : prefixes[0]};
}
