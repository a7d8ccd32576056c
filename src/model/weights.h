/* Where each block finds its weights: in the store, or among the resident vectors. */
#pragma once

#include "backend/device.h"
#include "format/catalog.h"
#include "store/weight_index.h"

/* Norms, biases and the like stay in memory as floats, all in one buffer. This is a range of it. */
struct vector {
    uint64_t offset;
    uint32_t length; /* 0 where the model has none */
};

/* A [rows, columns] matrix that every pass uses, cut into slabs of `slab_rows` rows. */
struct matrix {
    enum dtype type;
    uint32_t rows, columns;
    uint32_t first_slab, slab_rows;
    struct vector bias;
    struct grouping grouping;
};

/* The slab that starts at `row`. `data` is where the store has put its ranges. */
static inline struct weights matrix_slab(const struct matrix *matrix, uint32_t row, const buffer *const *data)
{
    struct grouping grouping = matrix->grouping;
    if (grouping.rows)
        grouping.skipped_rows = (grouping.skipped_rows + row) % grouping.rows;
    return weights_in(data, 1, matrix->type, grouping, MIN(matrix->slab_rows, matrix->rows - row),
                      matrix->columns);
}

struct attention_weights {
    struct matrix query, key, value, output, gate;
    /* In MLA, `key` makes the latents, and `absorb` (Wk_b) and `value` (Wv_b) have a matrix for each head. */
    struct matrix query_down, absorb;
    struct vector query_norm, key_norm, sinks;

    unsigned rope;      /* its index in layout->ropes */
    unsigned group;     /* of the KV cache */
    struct kv_shape kv; /* its part of that group's pages */
};

struct recurrent_weights {
    struct matrix input, decay, beta, gate, output;
    struct vector convolution, convolution_bias, norm;
    struct vector decay_bias, rates, skips; /* [value_heads] each: dt_bias, A_log and D */
    uint32_t output_width;                  /* value_heads * value_dim, or with no scan the hidden size */
    uint32_t conv_width;                    /* the queries, keys and values */
    uint32_t input_width;                   /* those, then a decay for each head, then for DeltaNet a beta */
    uint64_t state_offset, log_offset;      /* the earlier layers' part of state_bytes and of log_row_bytes */
};

struct mlp_weights {
    struct matrix gate, up, down;
    struct vector xielu[XIELU_PARAMS];
};

/* An expert's matrices, in the order in which the store lists them. */
enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN };

struct moe_weights {
    struct matrix router, shared_weight, latent_in, latent_out;
    enum dtype types[EXPERT_MATRICES];
    struct grouping groupings[EXPERT_MATRICES];
    bool interleaved; /* the gate's matrix has the rows of gate and up alternating, and the up's is empty */
    uint32_t group;   /* of experts in the store */
    struct vector biases[EXPERT_MATRICES], scales; /* [experts, outputs] and [experts] */
    struct vector e_score_correction_bias, router_norm, norm, post_norm, shared_post_norm;
};

struct per_layer_embed_weights {
    struct matrix gate, output;
};

/* How model_open fills a vector. */
struct vector_source {
    struct vector vector;
    const struct tensor *tensor; /* or NULL, where every element is the constant */
    float constant;
    bool add_one;
    uint32_t interleave; /* if not zero, the tensor is [n, interleave] and the vector [interleave, n] */
};
