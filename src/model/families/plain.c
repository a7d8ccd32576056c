/* Families that differ from Llama in their defaults alone. */
#include "model/families/family.h"

const struct family ernie4_5_family = {
    "ernie4_5",
    "ernie4_5",
    {
        .context = 131072,
        .norm_epsilon = 1e-5F,
        .tied_output = true,
        .kv_heads = 2,
        .head_size = 128,
        .pairing = PAIRING_NEIGHBOURS,
        .ropes[REACH_ALL].base = 5e5,
    },
    NULL,
};

const struct family helium_family = {
    "helium",
    NULL,
    {
        .context = 4096,
        .norm_epsilon = 1e-8F,
        .head_size = 128,
        .pairing = PAIRING_NEIGHBOURS,
        .ropes[REACH_ALL].base = 1e5,
    },
    NULL,
};

const struct family hunyuan_family = {
    "hunyuan_v1_dense",
    "hunyuan-dense",
    {
        .context = 2048,
        .norm_epsilon = 1e-5F,
        .qk_norms = true,
        .qk_norm_place = NORM_TURNED_HEADS,
        .checkpoint_names =
            {
                [TENSOR_QUERY_NORM] = "self_attn.query_layernorm",
                [TENSOR_KEY_NORM] = "self_attn.key_layernorm",
            },
    },
    NULL,
};

const struct family internlm3_family = {
    "internlm3", "llama", {.context = 32768, .norm_epsilon = 1e-5F}, NULL};

const struct family telechat3_family = {"telechat3", NULL, {.context = 2048}, NULL};

const struct family seed_oss_family = {
    "seed_oss",
    "seed_oss",
    {
        .context = 524288,
        .kv_heads = 8,
        .head_size = 128,
        .gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm",
    },
    NULL,
};
