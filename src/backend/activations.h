/* Activation functions, and the other options of operations on rows. */
#pragma once

/* The clamped SiLU is gpt-oss's SwiGLU. With g = min(gate, CLAMPED_LIMIT), it gives g * sigmoid(CLAMPED_SLOPE
 * * g) * (clamp(up, -CLAMPED_LIMIT, CLAMPED_LIMIT) + 1). */
enum activation {
    ACTIVATION_SILU,
    ACTIVATION_GELU_TANH,
    ACTIVATION_CLAMPED_SILU,
    ACTIVATION_SIGMOID,
    ACTIVATION_RELU,
    ACTIVATION_NONE,
    ACTIVATION_ROOT_SIGMOID, /* sigmoid(sign(x) * sqrt(max(|x|, ROOT_FLOOR))) */
};
#define CLAMPED_SLOPE 1.702F
#define CLAMPED_LIMIT 7.0F
#define ROOT_FLOOR 1e-6F

/* What an MLP does between its matrices: function(gate) * up, with these changes where they are not zero. */
struct mlp_activation {
    enum activation function;
    float limit; /* the gate is at most this, and `up` is clamped to it both ways */
    /* Kimi K3's SiTU: softcap(gate, gate_cap) * sigmoid(gate) * softcap(up, up_cap). */
    float gate_cap, up_cap;
};

/* xIELU's learned parameters: alpha_p, alpha_n, beta and eps.
 *     x > 0:   softplus(alpha_p) x^2 + beta x
 *     x <= 0:  (softplus(alpha_n) + beta) (exp(min(x, eps)) - 1 - x) + beta x */
enum { XIELU_ALPHA_P, XIELU_ALPHA_N, XIELU_BETA, XIELU_EPS, XIELU_PARAMS };

/* The columns that RoPE pairs: i with i + dims / 2, or 2 i with 2 i + 1. */
enum rope_style { ROPE_NEOX, ROPE_INTERLEAVED };
