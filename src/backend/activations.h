/* The choices that operations on rows have. */
#pragma once

/* The clamped SiLU is gpt-oss's: x * sigmoid(CLAMPED_SLOPE * x), with the gate held below CLAMPED_LIMIT. It
 * also holds the value within that limit, and adds one to it. */
enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_CLAMPED_SILU,
    ACTIVATION_SIGMOID,
    ACTIVATION_RELU,
    ACTIVATION_NONE,
};
#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F

/* xIELU's learned numbers: softplus(ABOVE) x^2 + SLOPE x above zero, and otherwise
 * (softplus(BELOW) + SLOPE) (exp(min(x, EDGE)) - 1 - x) + SLOPE x. */
enum { XIELU_ABOVE, XIELU_BELOW, XIELU_SLOPE, XIELU_EDGE, XIELU_NUMBERS };

/* How RoPE pairs the columns of a head. */
enum rope_style { ROPE_NEOX, ROPE_INTERLEAVED };
