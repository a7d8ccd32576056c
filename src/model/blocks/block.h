/* Blocks: the parts that layers are made of. A block reads pass->normed and writes pass->update, by
 * enqueuing operations on the device. It knows its layer's config and weights, and nothing of families, files
 * or instruction sets.
 *
 * A new block needs a block_kind and its options in config.h, its weights in weights.h, its tensors in
 * roles.h and names.c, and an entry in layout.c's table. mlp.c is a short example. */
#pragma once

#include "model/binder.h"
#include "model/pass.h"

struct block {
    /* Finds and checks the layer's tensors, and adds to layout->work what the binder does not count. */
    void (*bind)(struct binder *binder, struct layer *layer);
    /* Takes the scratch that `run` takes, and does nothing with it. */
    void (*measure)(struct pass *pass, const struct layer *layer);
    bool (*run)(struct pass *pass, const struct layer *layer);
    /* Optional. Called before the preceding mixer runs, to tell the store what `run` will probably need. */
    void (*prefetch)(struct pass *pass, const struct layer *layer);
    /* For attention. Stores the keys and values of `normed` without attending, and leaves its scratch taken.
     */
    bool (*store_kv)(struct pass *pass, const struct layer *layer);
};

extern const struct block attention_block, mla_block, compressed_attention_block, gated_deltanet_block,
    kda_block, mamba_block, short_conv_block, mlp_block, moe_block, ngram_block, per_layer_embed_block;

/* How a sublayer is connected to the residual streams. The forward pass does nothing else to `hidden` around
 * a block. Any of the functions may be NULL. */
struct residual {
    /* `first` is the first of the sublayer's residual_roles. */
    void (*bind)(struct binder *binder, struct residual_weights *weights, enum tensor_role first);
    /* Takes the scratch that `read` and `estimate` take. */
    void (*measure)(struct pass *pass);
    /* Makes the block's input, `normed`, from the streams. */
    bool (*read)(struct pass *pass, const struct sublayer *sublayer);
    /* Puts the block's `update` into the streams. */
    void (*write)(struct pass *pass, const struct sublayer *sublayer);
    /* Writes roughly what `read` would, but with `norm` as the gain. It uses no matrix, and changes nothing
     * else. */
    void (*estimate)(struct pass *pass, const struct sublayer *sublayer, struct vector norm,
                     struct rows output);
};

extern const struct residual additive_residual, gated_residual, sinkhorn_residual, attention_residual;
/* For blocks that read `hidden` themselves. The second is for those that write it too. */
extern const struct residual unnormed_residual, no_residual;

/* The columns of a pass's stream_weights. */
static inline uint32_t stream_weight_count(const struct residual_config *cfg)
{
    return cfg->kind == RESIDUAL_SINKHORN ? (2 + cfg->streams) * cfg->streams : cfg->streams;
}

/* The parts of blocks that other blocks and trained heads use too */

/* Fills every stream with `rows`, [rows, hidden_size]. */
void streams_fill(struct pass *pass, struct rows rows);
/* output = the mean of the streams in `streams`. */
void streams_mean(struct pass *pass, struct rows output, struct rows streams);

/* Adds `rows` to each stream, times that stream's weight. */
void streams_add(struct pass *pass, struct rows rows, struct rows weights);
/* output = the weighted sum of the streams in `streams`. */
void streams_sum(struct pass *pass, struct rows output, struct rows streams, struct rows weights);

static inline bool mixer_store_kv(struct pass *pass, const struct layer *layer)
{
    return layer->sublayers[MIXER].block->store_kv(pass, layer);
}

/* Binds layer->mlp, for mlp_block to run. `gate` is the first of three roles: gate, up and down. */
void mlp_bind(struct binder *binder, struct layer *layer, enum tensor_role gate, uint32_t width);
/* An MLP with no gate takes `up` as its gate too, which gives relu(up)^2. */
struct mlp_activation mlp_activation_of(const struct mlp_config *cfg);

/* The pinned memory through which the CPU shares the experts of a pass on a GPU. */
uint64_t moe_mailbox_bytes(const struct model_layout *layout, uint32_t rows);
/* Waits for the CPU's share of the latest layer, and gives its experts back to the store. */
void moe_finish_cpu(struct pass *pass);

/* The token embeddings. `embed` fills `hidden`, and `per_layer_inputs` and `ngram_embeddings` if the model
 * has them. */
void embed_bind(struct binder *binder);
bool embed(struct pass *pass, const struct row *rows);
/* Fills each row of `output` with the table's row for its token. */
bool embedding_lookup(struct pass *pass, const struct tensor *table, const struct row *rows,
                      struct rows output);

/* Rows of tables that are to be read from disk together. Its count starts at zero. */
struct row_reads {
    uint32_t count;
    struct slab slabs[EMBEDDING_BATCH];
    const struct tensor *tables[EMBEDDING_BATCH];
    struct rows outputs[EMBEDDING_BATCH];
};

/* The row is in `output` after the next row_reads_finish, at the latest. */
bool row_reads_add(struct pass *pass, struct row_reads *reads, const struct tensor *table, uint64_t row,
                   struct rows output);
bool row_reads_finish(struct pass *pass, struct row_reads *reads);

/* Adds the reads that fill the pass's ngram_embeddings. */
bool ngram_request_rows(struct pass *pass, struct row_reads *reads);
