/* Llama, and Mistral and Mixtral, which GGUF files call Llama too. */
#include "model/families/family.h"

#include <string.h>

static void describe_mixtral(struct settings *settings, struct description *d)
{
    d->family = "mixtral";
    describe_window(d, settings_count(settings, "sliding_window", "attention.sliding_window", 0), 0);
    describe_experts(settings, d, d->mlp_width);
    d->renormalize_experts = true;
}

const struct family mixtral_family = {
    "mixtral",
    "llama",
    {
        .context = 131072,
        .norm_epsilon = 1e-5F,
        .kv_heads = 8,
        .ropes[REACH_ALL].base = 1e6,
        .checkpoint_names =
            {
                [TENSOR_ROUTER] = "block_sparse_moe.gate|mlp.gate",
                [TENSOR_EXPERTS_GATE] = "block_sparse_moe.experts.#.w1|block_sparse_moe.switch_mlp.gate_proj",
                [TENSOR_EXPERTS_UP] = "block_sparse_moe.experts.#.w3|block_sparse_moe.switch_mlp.up_proj",
                [TENSOR_EXPERTS_DOWN] = ("block_sparse_moe.experts.#.w2|mlp.experts.down_proj|"
                                         "block_sparse_moe.switch_mlp.down_proj"),
            },
    },
    describe_mixtral,
};

static void describe_llama(struct settings *settings, struct description *d)
{
    /* The converter reorders each head's rows so that RoPE pairs neighbours. */
    if (settings->architecture)
        d->pairing = PAIRING_NEIGHBOURS;
    if (settings->architecture && d->ropes[REACH_ALL].columns != d->head_size)
        settings_unsupported(settings, "a rope.dimension_count of %u in heads of size %u",
                             d->ropes[REACH_ALL].columns, d->head_size);
    describe_window(d, settings_count(settings, NULL, "attention.sliding_window", 0), 0);
    if (strcmp(d->family, "llama") == 0 && settings_count(settings, NULL, "expert_count", 0))
        describe_mixtral(settings, d);
}

const struct family llama_family = {"llama", "llama", {.context = 2048}, describe_llama};

static void describe_mistral(struct settings *settings, struct description *d)
{
    /* Null switches the window off, but leaving it out does not. */
    bool given = json_object_object_get_ex(settings->object, "sliding_window", NULL);
    describe_window(d, given ? settings_count(settings, "sliding_window", NULL, 0) : 4096, 0);
    if (d->window)
        describe_layer_types(settings, d, "sliding_attention", UINT32_MAX);
}

const struct family mistral_family = {
    "mistral", "llama", {.context = 131072, .kv_heads = 8}, describe_mistral};
