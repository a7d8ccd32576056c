/* What a device is told of recurrences. Each reads its state `from` one buffer and leaves it in another, or
 * the same. */
#pragma once

#include "backend/rows.h"

#include <stdbool.h>

enum { CONV_KERNEL_LIMIT = 8 };

/* A causal convolution of each column. The state is the last taps - 1 input rows. */
struct conv1d {
    struct rows input, output;
    uint32_t kernel_size;
    const buffer *weights; /* a row for each tap, oldest first */
    const buffer *bias;    /* or NULL */
    bool then_silu;
    const buffer *from;
    buffer *to;
};

/* Both let a matrix decay, write a value under a key, and read with a query. The gated delta rule writes only
 * what the key does not recall already. Mamba-2 writes it all, and lets some of the value skip the state. */
enum ssm_rule { SSM_GATED_DELTA, SSM_MAMBA2 };

/* The state is a key_size by value_size matrix for each value head. */
struct ssm_shape {
    enum ssm_rule rule;
    uint32_t key_heads, value_heads, key_dim, value_dim;
    bool tiled;          /* value heads take the key heads in turn, and not in groups */
    bool negative_rates; /* rates of decay are given as their negatives, and not as their logarithms */
};

struct ssm_scan {
    struct ssm_shape shape;
    struct rows queries, keys, values;
    /* A column for each value head, before their activations. Only the delta rule has strengths. */
    struct rows decay, beta;
    const buffer *decay_bias, *rates, *skips;
    struct rows output;
    const buffer *from;
    buffer *to;
};
