/* Blocks: the parts that layers are made of. A block reads pass->normed and writes pass->update, by
 * enqueuing operations on the device. It knows its layer's config and weights, and nothing of families, files
 * or instruction sets.
 *
 * A new block needs a block_kind and its options in config.h, its weights in weights.h, its tensors' names in
 * names.c, and an entry in layout.c's table. mlp.c is a short example. */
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
};

extern const struct block attention_block, mla_block, gated_deltanet_block, mamba_block, short_conv_block,
    mlp_block, moe_block, per_layer_embed_block;

/* How a sublayer is connected to the residual stream. The forward pass does nothing else to `hidden` around a
 * block, so a model with another kind of connection, such as several streams, needs only another of these. */
struct residual {
    /* Makes the block's input, `normed`, from the stream. NULL for a block that reads `hidden` itself. */
    void (*read)(struct pass *pass, const struct sublayer *sublayer);
    /* Puts the block's `update` into the stream. */
    void (*write)(struct pass *pass, const struct sublayer *sublayer);
};

/* Both compute hidden += residual_scale * post_norm(update). Only additive_residual has a norm before. */
extern const struct residual additive_residual, unnormed_residual;

/* The parts of blocks that other blocks and trained heads use too */

/* The device's description of a layer's attention in this pass, with scratch of its own. The caller sets the
 * queries and the output. A pass that is only measured may call it. */
struct attention attention_prepare(struct pass *pass, const struct layer *layer);

/* output = softmax(scale * queries @ keys^T) @ values over the KV cache, its spilled pages included. The
 * pass's own keys and values must be stored first. A pass calls it for each attention layer, in order. */
bool attention_attend(struct pass *pass, const struct layer *layer, const struct attention *attention);

/* Computes and stores the keys and values of `normed`, without attending. It leaves its scratch taken. */
bool attention_store_kv(struct pass *pass, const struct layer *layer);

/* Binds layer->mlp, for mlp_block to run. `gate` is the first of three roles: gate, up and down. */
void mlp_bind(struct binder *binder, struct layer *layer, enum tensor_role gate, uint32_t width);
/* up = activation(gate) * up, or relu(up)^2 for an MLP with no gate. */
void mlp_activate(struct pass *pass, const struct mlp_config *cfg, struct rows gate, struct rows up);

/* The token embeddings. `embed` fills `hidden`, and `per_layer_inputs` if the model has them. */
void embed_bind(struct binder *binder);
bool embed(struct pass *pass, const struct row *rows);
/* Fills each row of `output` with the table's row for its token. */
bool embedding_lookup(struct pass *pass, const struct tensor *table, const struct row *rows,
                      struct rows output);
