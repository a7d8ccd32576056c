/* The arguments of a device's recurrent operations. Each takes its rows strictly in order. It reads the
 * initial state at `from` and writes the final one at `to`, which may be the same buffer. */
#pragma once

#include "backend/rows.h"

#include <stdbool.h>

enum { CONV_KERNEL_LIMIT = 8 };

/* A depthwise causal convolution: output[t, c] = bias[c] + the sum over j of weights[j, c] * input[t -
 * (kernel_size - 1) + j, c]. The state is the previous inputs, [kernel_size - 1, channels]. */
struct conv1d {
    struct rows input, output; /* [tokens, channels] */
    uint32_t kernel_size;
    const buffer *weights; /* [kernel_size, channels] */
    const buffer *bias;    /* [channels], or NULL */
    bool then_silu;
    const buffer *from;
    buffer *to;
};

/* For each token and value head, with the state S as [key_dim, value_dim], dt = softplus(decay + decay_bias)
 * and a = exp(A dt):
 *
 *     Gated DeltaNet:  S = a S + sigmoid(beta) k (v - a S^T k)^T    output = S^T q / sqrt(key_dim)
 *     Mamba-2:         S = a S + dt k v^T                           output = S^T q + D v
 *
 * Gated DeltaNet first scales q and k to unit length. In Mamba-2, (q, k, v) are called (C, B, x). */
enum ssm_rule { SSM_GATED_DELTA, SSM_MAMBA2 };

/* The state is [value_heads, key_dim, value_dim]. */
struct ssm_shape {
    enum ssm_rule rule;
    uint32_t key_heads, value_heads, key_dim, value_dim;
    bool tiled;          /* value head h uses key head h % key_heads, not h / (value_heads / key_heads) */
    bool negative_rates; /* `rates` holds A itself, not A_log, where A = -exp(A_log) */
};

struct ssm_scan {
    struct ssm_shape shape;
    struct rows queries, keys;                /* [tokens, key_heads * key_dim] */
    struct rows values;                       /* [tokens, value_heads * value_dim] */
    struct rows decay, beta;                  /* [tokens, value_heads]; Mamba-2 has no beta */
    const buffer *decay_bias, *rates, *skips; /* [value_heads]; `skips` is Mamba-2's D */
    struct rows output;                       /* the shape of `values` */
    const buffer *from;
    buffer *to;
};
