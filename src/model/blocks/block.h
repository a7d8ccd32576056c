/* Blocks, and the pass that they work in. A block reads `normed` and writes `update`, by enqueuing operations
 * on the device. It never sees a family, a file or an instruction set. */
#pragma once

#include "model/binder.h"
#include "model/runs.h"

struct pass {
    const struct model_layout *layout;
    const struct model_config *config;
    struct model *model; /* NULL while the pass is only measured */
    struct device *device;
    sl_error *error;
    struct scratch device_scratch, host_scratch;

    uint32_t count;
    const struct run *runs;
    uint32_t run_count;
    struct rows hidden, update, rope_cos_sin[ROPE_LIMIT];
    struct operand normed;
    struct rows per_layer_inputs; /* each layer's own embedding of the tokens, side by side */
};

struct block {
    void (*bind)(struct binder *binder, struct layer *layer);
    /* Takes the scratch that `run` takes, and does nothing with it. */
    void (*measure)(struct pass *pass, const struct layer *layer);
    bool (*run)(struct pass *pass, const struct layer *layer);
    /* Adds what `run` does for one row. */
    void (*count_work)(const struct layer *layer, struct model_work *work);
    /* Tells the store what `run` will probably need, while the mixer has yet to run. May be NULL. */
    void (*prefetch)(struct pass *pass, const struct layer *layer);
};

extern const struct block attention_block, mla_block, gated_deltanet_block, mamba_block, short_conv_block,
    mlp_block, moe_block;
extern const struct block *const blocks[BLOCK_KINDS];

/* How a sublayer meets the residual stream. The forward pass does nothing else to `hidden` around a block, so
 * a model with another kind of connection, such as several streams, needs only another of these. */
struct residual {
    /* Makes the block's input, `normed`, from the stream. NULL for a block that reads `hidden` itself. */
    void (*read)(struct pass *pass, const struct sublayer *sublayer);
    /* Puts the block's `update` into the stream. */
    void (*write)(struct pass *pass, const struct sublayer *sublayer);
};

/* hidden += residual_scale * post_norm(block(norm(hidden))). The second has no norm before the block. */
extern const struct residual additive_residual, unnormed_residual;

/* For count_work: adds the matrices' weights to their types' counts. A matrix that a layer lacks has no rows.
 */
void count_weights(double by_type[DTYPE_LIMIT], const struct matrix *const *matrices);
#define COUNT_WEIGHTS(by_type, ...) count_weights(by_type, (const struct matrix *[]){__VA_ARGS__, NULL})

/* Scratch. What a block takes is taken back when it returns. */
void *pass_host(struct pass *pass, uint64_t count, size_t size);
struct rows pass_rows(struct pass *pass, uint32_t count, uint32_t width);
buffer *pass_workspace(struct pass *pass, uint32_t count, uint32_t width); /* of an operand */
struct operand pass_operand(struct pass *pass, uint32_t count, uint32_t width);

/* The first layer from this one on that has a feed-forward block, or NULL. */
const struct layer *pass_next_feed_forward(const struct pass *pass, const struct layer *layer);

/* Copies gapless rows to the host, and waits for them. */
void pass_read(struct pass *pass, float *to, struct rows rows);

/* `gain` may be empty. */
void pass_rms_norm(struct pass *pass, struct rows output, struct rows input, struct vector gain);

/* Makes `normed` anew from `hidden`. With an empty gain it is a plain copy. */
void pass_norm_input(struct pass *pass, struct vector gain);

/* Adds as many floats of `biases` as a row has, from number `first` on, to each row. */
void pass_add_bias(struct pass *pass, struct rows rows, struct vector biases, uint64_t first);

struct projection {
    const struct matrix *matrix;
    struct rows output;
};

/* Multiplies one input by each matrix and adds its bias, slab by slab as the store has them. */
bool project(struct pass *pass, struct operand *input, const struct projection *projections, size_t count);

/* The same out of turn. It does nothing and returns false unless the matrix is kept. */
bool project_if_resident(struct pass *pass, struct operand *input, struct projection projection);

/* Which rows of each matrix of a stack are used, and whether they stand for the input's columns. */
struct head_rows {
    uint32_t first, rows;
    bool transposed;
};

/* For a stack with a matrix for each head: the heads' rows are interleaved in `input` and `output`. The
 * workspace holds operands for HEAD_BATCH heads. */
enum { HEAD_BATCH = 16 };
bool project_heads(struct pass *pass, struct operand input, struct projection projection, uint32_t heads,
                   struct head_rows share);

/* Fills `output` with the table's row for each token. */
bool embedding_lookup(struct pass *pass, const struct tensor *table, const struct row *rows,
                      struct rows output);

/* Fills `hidden` with the tokens' embeddings. */
bool embed(struct pass *pass, const struct row *rows);
