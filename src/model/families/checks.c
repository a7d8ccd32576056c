/* Checks of a config's sizes. The metadata is untrusted, and kernels keep heads in arrays of a fixed size. */
#include "model/families/family.h"

#include "kv/sequence.h"

/* Within these limits, the products of sizes and rows that are kept in 32 bits cannot overflow. */
enum { HEAD_LIMIT = 1024, WIDTH_LIMIT = 1 << 20 };
enum { SELECTED_LIMIT = 1 << 16, RATIO_LIMIT = 1024, INDEX_BLOCK_LIMIT = 1024, ITERATION_LIMIT = 256 };

static void check_heads(struct settings *meta, const char *kind, uint32_t heads, uint32_t key_heads,
                        uint32_t size)
{
    if (heads % key_heads || !size)
        settings_damaged(meta, "%u %s heads of size %u cannot share %u key heads", heads, kind, size,
                         key_heads);
    if (heads > HEAD_LIMIT || size > HEAD_DIM_LIMIT)
        settings_unsupported(meta, "a layer with %u %s heads of size %u", heads, kind, size);
}

void check_attention(struct settings *meta, const struct attention_config *attention)
{
    const struct rope *rope = &attention->rope;
    check_heads(meta, "attention", attention->heads, attention->kv_heads, attention->head_dim);
    if ((!rope->dims && rope->scaling != ROPE_NONE) || rope->dims % 2 || rope->dims > attention->head_dim)
        settings_damaged(meta, "RoPE cannot rotate %u columns of %u", rope->dims, attention->head_dim);
    if (attention->kv_lora_rank) {
        check_heads(meta, "latent", attention->heads, 1, attention->qk_nope_head_dim);
        check_heads(meta, "latent", attention->heads, 1, attention->v_head_dim);
    } else if (attention->v_head_dim > attention->head_dim) {
        settings_unsupported(meta, "a head whose values are wider than its keys");
    }
    if (attention->output_groups && attention->heads % attention->output_groups)
        settings_damaged(meta, "%u heads do not make %u groups", attention->heads, attention->output_groups);
}

static void check_kernel(struct settings *meta, uint32_t size)
{
    if (size > CONV_KERNEL_LIMIT)
        settings_unsupported(meta, "a convolution with a kernel size of %u", size);
}

static void check_recurrent(struct settings *meta, const struct recurrent_config *recurrent)
{
    const struct ssm_shape *ssm = &recurrent->ssm;
    if (ssm->value_heads) {
        check_heads(meta, "recurrent", ssm->value_heads, ssm->key_heads, ssm->key_dim);
        check_heads(meta, "recurrent", ssm->value_heads, ssm->key_heads, ssm->value_dim);
    }
    check_kernel(meta, recurrent->conv_kernel);
}

static void check_moe(struct settings *meta, const struct moe_config *moe)
{
    if (moe->active_experts > moe->experts)
        settings_damaged(meta, "%u of only %u experts are to be active", moe->active_experts, moe->experts);
    if (moe->experts > EXPERT_LIMIT || moe->active_experts > ACTIVE_EXPERT_LIMIT)
        settings_unsupported(meta, "a layer with %u of %u experts active", moe->active_experts, moe->experts);
    if (!moe->experts && settings_count(meta, NULL, "expert_count", 0) > 1)
        settings_refuse(meta, NULL, "expert_count");
    /* llama.cpp groups the experts of any router, but Sluice not those of a softmax. */
    if (moe->experts && moe->router == ROUTER_SOFTMAX &&
        settings_count(meta, NULL, "expert_group_count", 0) > 1)
        settings_refuse(meta, NULL, "expert_group_count");
}

static void check_widths(struct settings *meta, const struct model_config *cfg,
                         const struct layer_config *layer)
{
    const uint64_t widths[] = {(uint64_t)cfg->hidden_size * cfg->residual.streams,
                               cfg->residual.rank,
                               (uint64_t)layer->attention.output_groups * layer->attention.output_rank,
                               (uint64_t)cfg->per_layer_embed_size * cfg->layer_count,
                               layer->attention.q_lora_rank,
                               layer->mlp.intermediate_size,
                               layer->moe.intermediate_size,
                               layer->moe.shared_intermediate_size,
                               layer->moe.latent_size};
    for (size_t i = 0; i < COUNT_OF(widths); i++)
        if (widths[i] > WIDTH_LIMIT)
            settings_unsupported(meta, "a width above %d", WIDTH_LIMIT);
}

/* A count that GGUF lists by layer must be the one that the layer runs with. */
static void check_listed_counts(struct settings *meta, const struct layer_config *layer)
{
    if (layer_attends(layer))
        settings_expect_in_layer(meta, "attention.head_count", layer->attention.heads);
    if (layer->blocks[MIXER] == BLOCK_ATTENTION && !layer->attention.shares_kv)
        settings_expect_in_layer(meta, "attention.head_count_kv", layer->attention.kv_heads);
    if (layer->blocks[FEED_FORWARD] == BLOCK_MLP)
        settings_expect_in_layer(meta, "feed_forward_length", layer->mlp.intermediate_size);
    if (layer->blocks[FEED_FORWARD] == BLOCK_MOE) {
        settings_expect_in_layer(meta, "expert_used_count", layer->moe.active_experts);
        settings_expect_in_layer(meta, "expert_feed_forward_length", layer->moe.intermediate_size);
    }
}

static bool is_power_of_two(uint32_t count, uint32_t limit)
{
    return count && count <= limit && !(count & (count - 1));
}

static void check_compressor(struct settings *meta, const struct compressor_config *compressor)
{
    if (compressor->ratio && !is_power_of_two(compressor->ratio, RATIO_LIMIT))
        settings_unsupported(meta, "a compression of %u tokens into one", compressor->ratio);
}

/* The latest earlier layer that selects for itself, or NULL. */
static const struct attention_config *latest_indexer(const struct model_config *cfg, uint32_t layer)
{
    while (layer--) {
        const struct attention_config *attention = &cfg->layers[layer].attention;
        if (layer_attends(&cfg->layers[layer]) && attention->indexer.top_k && !attention->indexer.shared)
            return attention;
    }
    return NULL;
}

/* What a layer takes from an earlier one must be there, and be about the same entries. */
static void check_sharing(struct settings *meta, const struct model_config *cfg,
                          const struct attention_config *attention)
{
    const struct indexer_config *indexer = &attention->indexer;
    const struct attention_config *source = latest_indexer(cfg, meta->layer);
    bool takes = indexer->shared || indexer->keys.shared || attention->compressor.shared ||
                 indexer->candidates.use == CANDIDATES_TAKEN;
    if (indexer->shared && attention->compressor.ratio && !attention->compressor.shared)
        settings_damaged(meta, "layer %u has entries of its own, but no indexer for them", meta->layer);
    if (takes && (!source || source->indexer.keys.ratio != indexer->keys.ratio))
        settings_damaged(meta,
                         "layer %u takes the keys or the selection of an indexer, but none before it fits",
                         meta->layer);
}

static void check_indexer(struct settings *meta, const struct attention_config *attention)
{
    const struct indexer_config *indexer = &attention->indexer;
    check_heads(meta, "indexer", indexer->heads, 1, indexer->head_dim);
    check_compressor(meta, &indexer->keys);
    if (rope_width(&attention->rope) > indexer->head_dim)
        settings_damaged(meta, "RoPE cannot rotate %u columns of the indexer's %u", attention->rope.dims,
                         indexer->head_dim);
    if (indexer->scoring == INDEX_WEIGHTED && !attention->q_lora_rank)
        settings_damaged(meta, "the indexer's queries need a q_lora_rank");
    if (indexer->scoring == INDEX_BY_HEAD && indexer->heads != attention->kv_heads)
        settings_unsupported(meta, "an indexer with %u heads for %u KV heads", indexer->heads,
                             attention->kv_heads);
    if (!is_power_of_two(indexer->block, INDEX_BLOCK_LIMIT) || indexer->forced > indexer->top_k ||
        (uint64_t)indexer->top_k * indexer->block > SELECTED_LIMIT / MAX(indexer->keys.ratio, 1))
        settings_unsupported(meta, "a selection of %u blocks of %u keys", indexer->top_k, indexer->block);

    /* The latest block of candidates may be nearly empty, and the others must still hold enough. */
    uint64_t candidates = indexer->candidates.top_k, block = indexer->candidates.block;
    if (indexer->candidates.use != CANDIDATES_ALL &&
        (!is_power_of_two((uint32_t)block, INDEX_BLOCK_LIMIT) || candidates > SELECTED_LIMIT ||
         (candidates - 1) * block < indexer->top_k))
        settings_unsupported(meta, "a selection of %u keys among %u blocks of %u", indexer->top_k,
                             (uint32_t)candidates, (uint32_t)block);
}

static void check_sparse(struct settings *meta, const struct model_config *cfg,
                         const struct attention_config *attention)
{
    check_compressor(meta, &attention->compressor);
    check_sharing(meta, cfg, attention);
    if (attention->indexer.top_k)
        check_indexer(meta, attention);
    if (attention->window > SELECTED_LIMIT)
        settings_unsupported(meta, "a window of %u tokens beside compressed ones", attention->window);
}

static void check_ngrams(struct settings *meta, const struct ngram_config *ngrams)
{
    if (ngrams->size < 2 || ngrams->size > NGRAM_LIMIT || ngrams->heads > NGRAM_HEAD_LIMIT ||
        ngram_rows(ngrams) > NGRAM_HEAD_LIMIT || !ngrams->head_dim ||
        ngrams->head_dim > WIDTH_LIMIT / NGRAM_HEAD_LIMIT / NGRAM_TABLE_LIMIT)
        settings_unsupported(meta, "a table of %u-grams with %u heads of size %u", ngrams->size,
                             ngrams->heads, ngrams->head_dim);
    check_kernel(meta, ngrams->conv_kernel);
}

void check_residual(struct settings *meta, const struct model_config *cfg)
{
    const struct residual_config *residual = &cfg->residual;
    if (residual->streams > (residual->kind == RESIDUAL_SINKHORN ? SINKHORN_LIMIT : RESIDUAL_LIMIT))
        settings_unsupported(meta, "a model with %u residual streams", residual->streams);
    if (residual->iterations > ITERATION_LIMIT)
        settings_unsupported(meta, "a Sinkhorn normalization of %u iterations", residual->iterations);
}

void check_layer(struct settings *meta, const struct model_config *cfg, const struct layer_config *layer)
{
    check_attention(meta, &layer->attention);
    check_listed_counts(meta, layer);
    check_recurrent(meta, &layer->recurrent);
    check_widths(meta, cfg, layer);
    check_moe(meta, &layer->moe);
    if (layer_gathers(layer))
        check_sparse(meta, cfg, &layer->attention);
    if (layer->ngrams.size)
        check_ngrams(meta, &layer->ngrams);
}
