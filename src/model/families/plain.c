/* Families that differ from Llama in their defaults alone. */
#include "model/families/family.h"

const struct family ernie4_5_family = {
    "ernie4_5",
    "ernie4_5",
    {
        .max_positions = 131072,
        .rms_norm_eps = 1e-5F,
        .tie_embeddings = true,
        .kv_heads = 2,
        .head_dim = 128,
        .rope_style = ROPE_INTERLEAVED,
        .ropes[ATTN_FULL].theta = 5e5,
    },
    NULL,
};

const struct family helium_family = {
    "helium",
    NULL,
    {
        .max_positions = 4096,
        .rms_norm_eps = 1e-8F,
        .head_dim = 128,
        .rope_style = ROPE_INTERLEAVED,
        .ropes[ATTN_FULL].theta = 1e5,
    },
    NULL,
};

const struct family hunyuan_family = {
    "hunyuan_v1_dense",
    "hunyuan-dense",
    {
        .max_positions = 2048,
        .rms_norm_eps = 1e-5F,
        .qk_norms = true,
        .qk_norm_place = QK_NORM_AFTER_ROPE,
        .checkpoint_names =
            {
                [TENSOR_QUERY_NORM] = "self_attn.query_layernorm",
                [TENSOR_KEY_NORM] = "self_attn.key_layernorm",
            },
    },
    NULL,
};

const struct family internlm3_family = {
    "internlm3", "llama", {.max_positions = 32768, .rms_norm_eps = 1e-5F}, NULL};

const struct family telechat3_family = {"telechat3", NULL, {.max_positions = 2048}, NULL};

const struct family seed_oss_family = {
    "seed_oss",
    "seed_oss",
    {
        .max_positions = 524288,
        .kv_heads = 8,
        .head_dim = 128,
        .gguf_names[TENSOR_FEED_FORWARD_NORM] = "post_attention_norm",
    },
    NULL,
};
