/* The tensors of attention and recurrences. */
#include "pack/lister.h"

#include "format/unwritable.h"

static void list_attention(struct lister *l, const struct attention_weights *w)
{
    const struct tensor *fused = list_find(l, TENSOR_QUERY_KEY_VALUE);
    if (!fused) {
        list_matrix(l, TENSOR_QUERY, w->query);
        list_matrix(l, TENSOR_KEY, w->key);
        list_matrix(l, TENSOR_VALUE, w->value);
    } else if (l->form->takes & FORM_FUSED_ATTENTION) {
        struct matrix all = w->query;
        all.rows += w->key.rows + w->value.rows;
        list_matrix(l, TENSOR_QUERY_KEY_VALUE, all);
    } else {
        l->failed = l->failed || !UNWRITABLE(l->error, "the fused tensor %s", fused->name);
    }
    list_vector(l, TENSOR_QUERY_NORM, w->query_norm);
    list_vector(l, TENSOR_KEY_NORM, w->key_norm);
    list_vector(l, TENSOR_SINKS, w->sinks);
    list_matrix(l, TENSOR_ATTENTION_OUTPUT, w->output);
}

/* GGUF parts each head's keys from its values, and transposes the keys so that a query absorbs them. */
static void list_latent_heads(struct lister *l)
{
    const struct model_config *cfg = l->config;
    bool fused = !list_find(l, TENSOR_MLA_KEYS);
    struct entry keys = entry_of(fused ? TENSOR_MLA_UP : TENSOR_MLA_KEYS, cfg->attention.kv_lora_rank,
                                 cfg->attention.qk_nope_head_dim);
    struct entry values = entry_of(fused ? TENSOR_MLA_UP : TENSOR_MLA_VALUES, cfg->attention.v_head_dim,
                                   cfg->attention.kv_lora_rank);
    keys.stack = values.stack = cfg->attention.heads;
    keys.stride = (uint64_t)keys.rows * keys.columns;
    values.stride = (uint64_t)values.rows * values.columns;
    if (fused) {
        keys.ways = 1;
        keys.transposed = true;
        values.start = keys.stride;
        keys.stride = values.stride += keys.stride;
    }
    list_entry(l, TENSOR_MLA_KEYS, keys, (uint32_t[]){cfg->attention.heads, keys.rows, keys.columns}, 3);
    list_entry(l, TENSOR_MLA_VALUES, values, (uint32_t[]){cfg->attention.heads, values.rows, values.columns},
               3);
}

static void list_latent(struct lister *l, const struct attention_weights *w)
{
    list_matrix(l, TENSOR_MLA_DOWN, w->key);
    list_vector(l, TENSOR_MLA_NORM, w->key_norm);
    list_matrix(l, TENSOR_MLA_QUERY_DOWN, w->query_down);
    list_vector(l, TENSOR_MLA_QUERY_NORM, w->query_norm);
    list_matrix(l, w->query_down.rows ? TENSOR_MLA_QUERY_UP : TENSOR_QUERY, w->query);
    list_latent_heads(l);
    list_matrix(l, TENSOR_ATTENTION_OUTPUT, w->output);
}

/* Floats in any shape. Rates of decay go from their logarithms to their negatives. */
static void list_numbers(struct lister *l, enum tensor_role role, struct tiling tiling, const uint32_t *shape,
                         uint32_t rank)
{
    struct entry entry = entry_of(role, rank == 1 ? shape[0] : shape[0] * shape[1], 1);
    entry.tiling = tiling;
    entry.change = role == TENSOR_RECURRENT_RATES ? CHANGE_NEGATIVE_EXP : CHANGE_NONE;
    list_entry(l, role, entry, shape, rank);
}

static void list_convolution(struct lister *l, const struct recurrent_weights *w, struct tiling columns)
{
    uint32_t taps = l->config->recurrent.conv_kernel;
    columns.first *= taps;
    columns.head_dim *= taps;
    list_numbers(l, TENSOR_RECURRENT_CONVOLUTION, columns, (uint32_t[]){w->convolution.length / taps, taps},
                 2);
    if (w->convolution_bias.length)
        list_bias(l, TENSOR_RECURRENT_CONVOLUTION, w->convolution_bias.length);
}

static void list_delta(struct lister *l, const struct recurrent_weights *w)
{
    struct ssm_shape m = l->config->recurrent.ssm;
    struct tiling heads = {.head_dim = 1, .key_heads = m.key_heads, .group = m.value_heads / m.key_heads};
    struct tiling values = heads;
    values.head_dim = m.value_dim;
    struct tiling inputs = values, outputs = values;
    inputs.first = 2 * m.key_heads * m.key_dim;
    outputs.of_columns = true;

    list_tiled(l, TENSOR_RECURRENT_INPUT, w->input, inputs);
    list_tiled(l, TENSOR_RECURRENT_DECAY, w->decay, heads);
    list_tiled(l, TENSOR_RECURRENT_STRENGTH, w->beta, heads);
    list_tiled(l, TENSOR_RECURRENT_GATE, w->gate, values);
    list_convolution(l, w, inputs);
    list_numbers(l, TENSOR_RECURRENT_DECAY_BIAS, heads, &m.value_heads, 1);
    list_numbers(l, TENSOR_RECURRENT_RATES, heads, &m.value_heads, 1);
    list_vector(l, TENSOR_RECURRENT_NORM, w->norm);
    list_tiled(l, TENSOR_RECURRENT_OUTPUT, w->output, outputs);
}

/* Its inputs are all one matrix. */
static void list_convolved(struct lister *l, const struct recurrent_weights *w)
{
    struct matrix all = w->input;
    all.rows += w->gate.rows + w->beta.rows;
    list_matrix(l, TENSOR_RECURRENT_INPUT, all);
    list_convolution(l, w, (struct tiling){0});
    list_matrix(l, TENSOR_RECURRENT_OUTPUT, w->output);
}

static void list_mamba(struct lister *l, const struct recurrent_weights *w)
{
    struct ssm_shape m = l->config->recurrent.ssm;
    struct tiling none = {0};
    list_convolved(l, w);
    list_vector(l, TENSOR_RECURRENT_DECAY_BIAS, w->decay_bias);
    list_numbers(l, TENSOR_RECURRENT_RATES, none, (uint32_t[]){m.value_heads, 1}, 2);
    list_numbers(l, TENSOR_RECURRENT_SKIPS, none, (uint32_t[]){m.value_heads, 1}, 2);
    list_numbers(l, TENSOR_RECURRENT_NORM, none, (uint32_t[]){m.key_heads, w->norm.length / m.key_heads}, 2);
}

void list_mixer(struct lister *l, const struct layer *layer)
{
    switch (layer->config->blocks[MIXER]) {
    case BLOCK_ATTENTION: list_attention(l, &layer->attention); break;
    case BLOCK_MLA: list_latent(l, &layer->attention); break;
    case BLOCK_GATED_DELTANET: list_delta(l, &layer->recurrent); break;
    case BLOCK_MAMBA: list_mamba(l, &layer->recurrent); break;
    case BLOCK_SHORT_CONV: list_convolved(l, &layer->recurrent); break;
    default: break;
    }
}
