/* All that the headers tell of a head.
 *
 * A packaging (packagings.c) reads the settings of one way of publishing heads, and picks a course. There are
 * two. A block head (block.c) runs a block of masked rows once a round, and a scorer then makes each row's
 * logits depend on the guess before it. A stepper (stepper.c) runs its layers once for each guess. */
#pragma once

#include "model/names.h"
#include "spec/heads/head.h"

enum { BLOCK_LIMIT = 64, HEAD_LAYER_LIMIT = 16 };

/* A resident matrix that is also read a row at a time. */
struct table {
    const struct tensor *tensor;
    struct matrix matrix;
};

/* DFlash 2 wraps each block in a pair of convolutions, whose kernels depend on the row. */
struct head_convolution {
    struct vector base;
    struct matrix projection;
};

struct block_weights {
    struct vector context_norm;
    struct matrix noise_in, noise_out; /* Bonsai's, which tell the anchor from the masks */
    uint32_t conv_kernel, groups;
    struct head_convolution convolutions[HEAD_LAYER_LIMIT][SUBLAYERS];
};

struct markov_weights {
    enum { MARKOV_VANILLA, MARKOV_GATED, MARKOV_RNN } type;
    struct table embedding;
    struct matrix mixer, output, confidence;
};

struct selector_weights {
    struct table predecessors, successors;
    struct matrix projection;
};

struct bridge_weights {
    struct table codes;
    struct matrix reads[HEAD_LAYER_LIMIT], writes[HEAD_LAYER_LIMIT];
    struct matrix gate, predecessor_gate, message;
};

struct stepper_weights {
    struct vector aux_norm, aux_layer_norms[AUX_LAYER_LIMIT], token_norm, state_norm;
    struct matrix inward;  /* from a token and a state to the layers; without it, attention takes both */
    struct matrix outward; /* from the layers to the next state */
    bool normed_residual, normed_state;
    struct matrix clusters; /* of tokens; only those of the best are scored */
    uint32_t best_clusters;
};

struct head_design {
    struct catalog view; /* the head's own tensors, with their prefixes made uniform */
    char (*names)[NAME_LIMIT];
    struct quantized_view quantized;
    struct model_layout *layout; /* a NULL embedding or an empty output is the target's */
    const struct model_layout *target;
    const struct tensor *output; /* whichever of the two it is */

    const char *mode;
    const struct head_method *method;
    const struct scorer *scorer;
    struct aux_layers aux_layers;
    float threshold;
    uint32_t block, shift; /* row j of the block guesses at depth j + 1 - shift */
    sl_token mask;
    uint32_t vocab_size; /* of its logits */
    uint32_t shortlist;  /* the tokens that are scored for a guess, if not all */
    /* 64-bit integers: the token for each logit, or the members of the clusters. It may be NULL. */
    const struct tensor *token_list;
    bool list_of_offsets;             /* each is to be added to its index */
    uint32_t state_width, note_width; /* of what is kept for each guess, and for each row of the block */
    uint64_t table_bytes;

    struct matrix fusion; /* of the taps */
    struct block_weights backbone;
    struct markov_weights markov;
    struct selector_weights selector;
    struct bridge_weights bridge;
    struct stepper_weights stepper;
};

/* Whether its layers attend to the target's keys and values, and have none of their own. */
static inline bool head_shares_kv(const struct head_design *design)
{
    return design->layout->config.layers->attention.shares_kv;
}

static inline const struct matrix *head_output(const struct head_design *design)
{
    return design->layout->output.rows ? &design->layout->output : &design->target->output;
}

static inline uint64_t head_matrix_bytes(const struct matrix *matrix)
{
    return matrix->rows * dtype_bytes(matrix->type, matrix->columns);
}
