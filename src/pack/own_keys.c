#include "pack/own_keys.h"

#include "format/unwritable.h"

#include <math.h>

bool put_deepseek(const struct model_config *cfg, struct gguf_writer *writer, sl_error *error)
{
    const struct rope *rope = &cfg->attention.rope;
    gguf_put_count(writer, "attention.q_lora_rank", cfg->attention.q_lora_rank);
    gguf_put_count(writer, "attention.kv_lora_rank", cfg->attention.kv_lora_rank);
    gguf_put_count(writer, "attention.key_length_mla", cfg->attention.qk_nope_head_dim + rope->dims);
    gguf_put_count(writer, "attention.value_length_mla", cfg->attention.v_head_dim);
    if (rope->yarn_mscale)
        gguf_put_float(writer, "rope.scaling.yarn_log_multiplier",
                       (float)(rope->yarn_mscale / log(rope->factor)));
    if (!cfg->moe.experts) { /* llama.cpp asks for these all the same */
        gguf_put_count(writer, "leading_dense_block_count", cfg->layer_count);
        gguf_put_count(writer, "expert_feed_forward_length", cfg->mlp.intermediate_size);
        gguf_put_count(writer, "expert_shared_count", 0);
    }
    return cfg->attention.rope_style == ROPE_INTERLEAVED ||
           UNWRITABLE(error, "latent attention without rope_interleave");
}

bool put_gemma4(const struct model_config *cfg, struct gguf_writer *writer, sl_error *error)
{
    uint32_t borrowers = 0;
    gguf_put_array(writer, "attention.sliding_window_pattern", CATALOG_INTEGERS, cfg->layer_count);
    for (uint32_t i = 0; i < cfg->layer_count; i++) {
        gguf_add_integer(writer, cfg->layers[i].attention.window != 0);
        borrowers += cfg->layers[i].attention.shares_kv;
    }
    gguf_put_count(writer, "attention.shared_kv_layers", borrowers);
    gguf_put_count(writer, "attention.key_length_swa", cfg->sliding.head_dim);
    gguf_put_count(writer, "attention.value_length_swa", cfg->sliding.head_dim);
    gguf_put_count(writer, "rope.dimension_count_swa", cfg->sliding.head_dim);
    gguf_put_count(writer, "embedding_length_per_layer_input", cfg->per_layer_embed_size);
    /* Readers assume a cap where there is no key, and need the divisors. */
    return (cfg->logit_softcap || UNWRITABLE(error, "Gemma 4 without final_logit_softcapping")) &&
           (cfg->attention.rope.nope_pairs || UNWRITABLE(error, "Gemma 4 without proportional RoPE"));
}

bool put_lfm2(const struct model_config *cfg, struct gguf_writer *writer, sl_error *error)
{
    gguf_put_count(writer, "shortconv.l_cache", cfg->recurrent.conv_kernel);
    return !cfg->moe.experts || cfg->moe.score_bias || UNWRITABLE(error, "a router without use_expert_bias");
}

static void put_memory(const struct model_config *cfg, struct gguf_writer *writer)
{
    gguf_put_count(writer, "ssm.conv_kernel", cfg->recurrent.conv_kernel);
    gguf_put_count(writer, "ssm.group_count", cfg->recurrent.ssm.key_heads);
    gguf_put_count(writer, "ssm.state_size", cfg->recurrent.ssm.key_dim);
    gguf_put_count(writer, "ssm.time_step_rank", cfg->recurrent.ssm.value_heads);
    gguf_put_count(writer, "ssm.inner_size", cfg->recurrent.ssm.value_heads * cfg->recurrent.ssm.value_dim);
}

bool put_nemotron(const struct model_config *cfg, struct gguf_writer *writer, sl_error *error)
{
    put_memory(cfg, writer);
    if (cfg->moe.latent_size)
        gguf_put_count(writer, "moe_latent_size", cfg->moe.latent_size);
    return cfg->recurrent.conv_bias || UNWRITABLE(error, "Mamba without use_conv_bias");
}

bool put_qwen3_5(const struct model_config *cfg, struct gguf_writer *writer, sl_error *error)
{
    put_memory(cfg, writer);
    uint32_t recurrent = 0;
    while (recurrent < cfg->layer_count && layer_recurs(&cfg->layers[recurrent]))
        recurrent++;
    gguf_put_count(writer, "full_attention_interval", recurrent + 1);
    /* Pairs turn by an image's three axes in turn. In text those are equal. */
    uint32_t pairs = cfg->attention.rope.dims / 2;
    gguf_put_array(writer, "rope.dimension_sections", CATALOG_INTEGERS, 4);
    for (uint32_t axis = 0; axis < 4; axis++)
        gguf_add_integer(writer, axis < 3 ? (int32_t)(pairs + 2 - axis) / 3 : 0);
    return cfg->recurrent.ssm.key_dim == cfg->recurrent.ssm.value_dim ||
           UNWRITABLE(error, "a linear_value_head_dim unlike the linear_key_head_dim");
}
