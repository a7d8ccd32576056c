/* Where each block finds its weights: in the store, or among the resident vectors. */
#pragma once

#include "backend/device.h"
#include "format/catalog.h"
#include "store/weight_index.h"

/* Norms, biases and the like stay in memory as floats, all in one buffer. This is a place in it. */
struct vector {
    uint64_t offset;
    uint32_t length; /* 0 where the model has none */
};

/* A matrix that every pass uses, cut into slabs of `slab_rows` rows. */
struct matrix {
    enum dtype type;
    uint32_t rows, columns;
    uint32_t first_slab, slab_rows;
    struct vector bias;
    struct grouping grouping;
};

/* The slab that starts at `row`, given where its ranges are. */
static inline struct weights matrix_slab(const struct matrix *matrix, uint32_t row, const buffer *const *data)
{
    struct grouping grouping = matrix->grouping;
    if (grouping.rows)
        grouping.skipped_rows = (grouping.skipped_rows + row) % grouping.rows;
    return weights_in(data, 1, matrix->type, grouping, MIN(matrix->slab_rows, matrix->rows - row),
                      matrix->columns);
}

struct attention_weights {
    struct matrix query, key, value, output;
    struct matrix gate;
    /* Latent attention makes its latents with `key`. `absorb` and `value` are stacks, with a matrix for each
     * head. */
    struct matrix query_down, absorb;
    struct vector query_norm, key_norm, sinks;

    unsigned rope;      /* its place among the layout's */
    unsigned group;     /* of the KV cache */
    struct kv_shape kv; /* its part of that group's pages */
};

struct recurrent_weights {
    struct matrix input, decay, beta, gate, output;
    struct vector convolution, convolution_bias, decay_bias, rates, skips, norm;
    /* Columns of a row: that are convolved (queries, keys and values, or with no scan the hidden size), that
     * come out, and that its step depends on (the convolved ones, then a decay for each head, then for
     * DeltaNet a beta). */
    uint32_t conv_width, output_width, input_width;
    uint64_t state_offset, log_offset; /* in a sequence's state, and in bytes for each row of its log */
};

struct mlp_weights {
    struct matrix gate, up, down;
    struct vector xielu[XIELU_NUMBERS];
};

/* The parts of an expert's bundle. */
enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN };

struct moe_weights {
    struct matrix router, shared_weight, latent_in, latent_out;
    enum dtype types[EXPERT_MATRICES];
    struct grouping groupings[EXPERT_MATRICES];
    bool interleaved; /* the gate's part has the rows of gate and up in turn, and the up's is empty */
    uint32_t group;
    struct vector biases[EXPERT_MATRICES], scales; /* expert by expert */
    struct vector e_score_correction_bias, router_norm, norm, post_norm, shared_post_norm;
    struct mlp_weights shared;
};

/* What a layer makes of its own embedding of the token. */
struct per_layer_embed_weights {
    struct matrix gate, output;
};

struct vector_source {
    struct vector vector;
    const struct tensor *tensor; /* or NULL, where every element is the constant */
    float constant;
    bool add_one;
    uint32_t conv_kernel; /* if not zero, the tensor is [columns][taps] and the vector [taps][columns] */
};
