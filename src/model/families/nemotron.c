/* Nemotron-H: each layer is one block, of Mamba-2, attention without RoPE, an ungated MLP or ungated experts.
 */
#include "model/families/family.h"

#include "base/arith.h"

#include <math.h>
#include <string.h>

static const struct renaming names[] = {
    {TENSOR_EMBEDDING, NULL, "embeddings"},
    {TENSOR_FINAL_NORM, NULL, "norm_f"},
    {TENSOR_MIXER_NORM, NULL, "norm"},
    {TENSOR_FEED_FORWARD_NORM, "attn_norm", "norm"},
    {TENSOR_QUERY, NULL, "mixer.q_proj"},
    {TENSOR_KEY, NULL, "mixer.k_proj"},
    {TENSOR_VALUE, NULL, "mixer.v_proj"},
    {TENSOR_ATTENTION_OUTPUT, NULL, "mixer.o_proj"},
    {TENSOR_RECURRENT_INPUT, "ssm_in", "mixer.in_proj"},
    {TENSOR_RECURRENT_CONVOLUTION, NULL, "mixer.conv1d"},
    {TENSOR_RECURRENT_DECAY_BIAS, NULL, "mixer.dt_bias$"},
    {TENSOR_RECURRENT_RATES, NULL, "mixer.A_log$"},
    {TENSOR_RECURRENT_NORM, NULL, "mixer.norm"},
    {TENSOR_RECURRENT_OUTPUT, NULL, "mixer.out_proj"},
    {TENSOR_UP, NULL, "mixer.up_proj"},
    {TENSOR_DOWN, NULL, "mixer.down_proj"},
    {TENSOR_SHARED_UP, NULL, "mixer.shared_experts.up_proj"},
    {TENSOR_SHARED_DOWN, NULL, "mixer.shared_experts.down_proj"},
    {TENSOR_ROUTER, NULL, "mixer.gate"},
    {TENSOR_SCORE_CORRECTION_BIAS, NULL, "mixer.gate.e_score_correction_bias$"},
    {TENSOR_EXPERTS_UP, NULL, "mixer.experts.#.up_proj|mixer.experts.up_proj|mixer.switch_mlp.fc1"},
    {TENSOR_EXPERTS_DOWN, NULL, "mixer.experts.#.down_proj|mixer.experts.down_proj|mixer.switch_mlp.fc2"},
};

/* Configs have spelled the layers in three ways. */
static enum block_kind block_named(struct settings *s, const char *name)
{
    static const char *const spellings[BLOCK_KINDS][3] = {
        [BLOCK_ATTENTION] = {"*", "attention", "full_attention"},
        [BLOCK_MAMBA] = {"M", "mamba", "linear_attention"},
        [BLOCK_MLP] = {"-", "mlp"},
        [BLOCK_MOE] = {"E", "moe"},
    };
    for (enum block_kind kind = 0; kind < BLOCK_KINDS; kind++)
        for (size_t i = 0; i < COUNT_OF(*spellings) && spellings[kind][i]; i++)
            if (strcmp(name, spellings[kind][i]) == 0)
                return kind;
    settings_unsupported(s, "a layer of type '%.40s'", name);
    return BLOCK_NONE;
}

static enum block_kind block_of(struct settings *s, const struct model_config *cfg)
{
    uint32_t layer = s->layer;
    if (s->architecture && settings_layer_has(s, "feed_forward_length"))
        return cfg->moe.experts ? BLOCK_MOE : BLOCK_MLP;
    if (s->architecture)
        return settings_layer_has(s, "attention.head_count_kv") ? BLOCK_ATTENTION : BLOCK_MAMBA;
    json_object *types = settings_find(s, "layers_block_type", NULL);
    const char *pattern = settings_text(s, "hybrid_override_pattern", NULL, "");
    if ((types ? json_length(types) : strlen(pattern)) != cfg->layer_count) {
        settings_damaged(s, "%s does not list %u layers",
                         types ? "layers_block_type" : "hybrid_override_pattern", cfg->layer_count);
        return BLOCK_NONE;
    }
    json_object *type = types ? json_object_array_get_idx(types, layer) : NULL;
    return block_named(s, !types ? (char[]){pattern[layer], 0}
                          : type ? json_object_get_string(type)
                                 : "null");
}

static void configure_mixture(struct settings *s, struct model_config *cfg)
{
    configure_experts(s, cfg, moe_intermediate_size_of(s));
    configure_sigmoid_router(s, &cfg->moe);
    cfg->moe.shared_intermediate_size = settings_count(s, "moe_shared_expert_intermediate_size",
                                                       "expert_shared_feed_forward_length", REQUIRED);
    cfg->moe.latent_size = settings_count(s, "moe_latent_size", "moe_latent_size", 0);
}

static void configure_mamba(struct settings *s, struct model_config *cfg)
{
    uint32_t heads = settings_count(s, "mamba_num_heads", "ssm.time_step_rank", 128);
    cfg->recurrent.ssm = (struct ssm_shape){
        .rule = SSM_MAMBA2,
        .key_heads = settings_count(s, "n_groups", "ssm.group_count", 8),
        .value_heads = heads,
        .key_dim = settings_count(s, "ssm_state_size", "ssm.state_size", 128),
        .value_dim = s->architecture ? settings_count(s, NULL, "ssm.inner_size", REQUIRED) / heads
                                     : settings_count(s, "mamba_head_dim", NULL, 64),
        .negative_rates = s->architecture != NULL,
    };
    cfg->recurrent.conv_kernel = settings_count(s, "conv_kernel", "ssm.conv_kernel", 4);
    cfg->recurrent.conv_bias = settings_flag(s, "use_conv_bias", NULL, true);

    /* transformers writes an infinity as an object, which counts as zero here. */
    json_object *limits = settings_find(s, "time_step_limit", NULL);
    for (size_t i = 0; i < json_length(limits); i++)
        if (isnormal(json_object_get_double(json_object_array_get_idx(limits, i))))
            settings_unsupported(s, "a time_step_limit");
}

static void require_activation(struct settings *s, const char *key, const char *known)
{
    const char *name = settings_text(s, key, NULL, known);
    if (strcmp(name, known) != 0)
        settings_unsupported(s, "the activation '%.40s' as %s", name, key);
}

static void configure_nemotron(struct settings *s, struct model_config *cfg)
{
    configure_names(cfg, names, COUNT_OF(names));
    configure_mamba(s, cfg);
    settings_refuse(s, "block_configs", NULL); /* Puzzle's experts, which differ between layers */
    require_activation(s, "mamba_hidden_act", "silu");
    require_activation(s, "mlp_hidden_act", "relu2");
    if (!settings_find(s, NULL, "attention.layer_norm_rms_epsilon"))
        cfg->rms_norm_eps = (float)settings_positive(s, "layer_norm_epsilon", "attention.layer_norm_epsilon",
                                                     cfg->rms_norm_eps);
    cfg->attention.rope = (struct rope){.scaling = ROPE_NONE};
    if (settings_count(s, "n_routed_experts", "expert_count", 0))
        configure_mixture(s, cfg);
}

static void configure_layer(struct settings *s, const struct model_config *cfg, struct layer_config *layer)
{
    enum block_kind kind = block_of(s, cfg);
    if (kind == BLOCK_MOE && !cfg->moe.experts)
        settings_damaged(s, "layer %u has experts, but there is no n_routed_experts", s->layer);
    layer->blocks[MIXER] = kind < BLOCK_MLP ? kind : BLOCK_NONE;
    layer->blocks[FEED_FORWARD] = kind < BLOCK_MLP ? BLOCK_NONE : kind;
}

#define NEMOTRON_DEFAULTS                                                                                    \
    .max_positions = 4096, .rms_norm_eps = 1e-5F, .attention.kv_heads = 8, .attention.head_dim = 128,        \
    .mlp.form = MLP_RELU_SQUARED

const struct family nemotron_h_family = {"nemotron_h", "nemotron_h", .defaults = {NEMOTRON_DEFAULTS},
                                         .configure = configure_nemotron, .configure_layer = configure_layer};
const struct family nemotron_h_moe_family = {"nemotron_h", "nemotron_h_moe", .defaults = {NEMOTRON_DEFAULTS},
                                             .configure = configure_nemotron,
                                             .configure_layer = configure_layer};
