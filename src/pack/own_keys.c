#include "pack/own_keys.h"

#include "format/unwritable.h"

#include <math.h>

bool put_deepseek(const struct description *d, struct gguf_writer *writer, sl_error *error)
{
    const struct rope *rope = &d->ropes[REACH_ALL];
    gguf_put_count(writer, "attention.q_lora_rank", d->query_rank);
    gguf_put_count(writer, "attention.kv_lora_rank", d->latent_width);
    gguf_put_count(writer, "attention.key_length_mla", d->unturned_size + rope->columns);
    gguf_put_count(writer, "attention.value_length_mla", d->value_size);
    if (rope->sharpening)
        gguf_put_float(writer, "rope.scaling.yarn_log_multiplier",
                       (float)(rope->sharpening / log(rope->factor)));
    if (!d->experts) { /* llama.cpp asks for these all the same */
        gguf_put_count(writer, "leading_dense_block_count", d->layer_count);
        gguf_put_count(writer, "expert_feed_forward_length", d->mlp_width);
        gguf_put_count(writer, "expert_shared_count", 0);
    }
    return d->pairing == PAIRING_NEIGHBOURS || UNWRITABLE(error, "latent attention without rope_interleave");
}

bool put_gemma4(const struct description *d, struct gguf_writer *writer, sl_error *error)
{
    uint32_t borrowers = 0;
    gguf_put_array(writer, "attention.sliding_window_pattern", CATALOG_INTEGERS, d->layer_count);
    for (uint32_t i = 0; i < d->layer_count; i++) {
        gguf_add_integer(writer, d->layers[i].reach == REACH_WINDOW);
        borrowers += d->layers[i].borrows;
    }
    gguf_put_count(writer, "attention.shared_kv_layers", borrowers);
    gguf_put_count(writer, "attention.key_length_swa", d->window_head_size);
    gguf_put_count(writer, "attention.value_length_swa", d->window_head_size);
    gguf_put_count(writer, "rope.dimension_count_swa", d->window_head_size);
    gguf_put_count(writer, "embedding_length_per_layer_input", d->input_width);
    /* Readers assume a cap where there is no key, and need the divisors. */
    return (d->logit_cap || UNWRITABLE(error, "Gemma 4 without final_logit_softcapping")) &&
           (d->ropes[REACH_ALL].still_pairs || UNWRITABLE(error, "Gemma 4 without proportional RoPE"));
}

bool put_lfm2(const struct description *d, struct gguf_writer *writer, sl_error *error)
{
    gguf_put_count(writer, "shortconv.l_cache", d->taps);
    return !d->unbiased_choice || UNWRITABLE(error, "a router without use_expert_bias");
}

static void put_memory(const struct description *d, struct gguf_writer *writer)
{
    gguf_put_count(writer, "ssm.conv_kernel", d->taps);
    gguf_put_count(writer, "ssm.group_count", d->memory.key_heads);
    gguf_put_count(writer, "ssm.state_size", d->memory.key_size);
    gguf_put_count(writer, "ssm.time_step_rank", d->memory.value_heads);
    gguf_put_count(writer, "ssm.inner_size", d->memory.value_heads * d->memory.value_size);
}

bool put_nemotron(const struct description *d, struct gguf_writer *writer, sl_error *error)
{
    put_memory(d, writer);
    if (d->narrow_width)
        gguf_put_count(writer, "moe_latent_size", d->narrow_width);
    return d->convolution_bias || UNWRITABLE(error, "Mamba without use_conv_bias");
}

bool put_qwen3_5(const struct description *d, struct gguf_writer *writer, sl_error *error)
{
    put_memory(d, writer);
    uint32_t recurrent = 0;
    while (recurrent < d->layer_count && layer_recurs(d->layers[recurrent]))
        recurrent++;
    gguf_put_count(writer, "full_attention_interval", recurrent + 1);
    /* Pairs turn by an image's three axes in turn. In text those are equal. */
    uint32_t pairs = d->ropes[REACH_ALL].columns / 2;
    gguf_put_array(writer, "rope.dimension_sections", CATALOG_INTEGERS, 4);
    for (uint32_t axis = 0; axis < 4; axis++)
        gguf_add_integer(writer, axis < 3 ? (int32_t)(pairs + 2 - axis) / 3 : 0);
    return d->memory.key_size == d->memory.value_size ||
           UNWRITABLE(error, "a linear_value_head_dim unlike the linear_key_head_dim");
}
