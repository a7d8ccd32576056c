/* A model's architecture as data: which blocks, with which sizes and options, under which tensor names.
 * A family fills one in, and the one forward pass runs it. */
#pragma once

#include "format/catalog.h"
#include "kernels/device.h"

enum { LAYER_LIMIT = 512 };

enum block_kind { BLOCK_ATTENTION, BLOCK_DELTA, BLOCK_MLP, BLOCK_EXPERTS, BLOCK_KINDS };

/* A layer mixes positions with one block and then transforms each row with another. */
enum half { MIXER, FEED_FORWARD, HALVES };

/* How far back an attention layer sees. Each reach has its own pages and its own RoPE. */
enum reach { REACH_ALL, REACH_WINDOW, REACHES };

struct layer_description {
    uint8_t blocks[HALVES]; /* enum block_kind */
    uint8_t reach;
    bool borrows; /* it has no keys and values, and reads those of the last layer of its reach that has */
};

/* Queries and keys are normalized head by head before RoPE, or after it, or with all heads as one row. */
enum qk_norm_place { NORM_HEADS, NORM_TURNED_HEADS, NORM_ROWS };

enum rope_scaling { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG };

struct rope {
    enum rope_scaling scaling;
    uint32_t columns;     /* of each head that turn */
    uint32_t still_pairs; /* among those, the slowest, which turn by no angle */
    bool undivided;       /* GGUF's tensor of divisors is not for this one */
    double base, factor, original_context;
    double fast_turns, slow_turns; /* over that context: where scaling starts, and where it is complete */
    bool whole_ramp;
    double amplitude;
    /* LongRoPE's divisors in config.json: for a context window within the original one, and beyond it. */
    const json_object *short_divisors, *long_divisors;
};

/* GGUF keeps divisors of RoPE's speeds as tensors: one list, or LongRoPE's two. */
#define ROPE_DIVISORS "rope_freqs.weight"
#define SHORT_DIVISORS "rope_factors_short.weight"
#define LONG_DIVISORS "rope_factors_long.weight"

enum tensor_role {
    TENSOR_EMBEDDING,
    TENSOR_FINAL_NORM,
    TENSOR_INPUTS_EMBEDDING,
    TENSOR_INPUTS_PROJECTION,
    TENSOR_INPUTS_NORM,
    /* From here up to the output, each layer has its own. */
    TENSOR_MIXER_NORM,
    TENSOR_MIXER_POST_NORM,
    TENSOR_FEED_FORWARD_NORM,
    TENSOR_FEED_FORWARD_POST_NORM,
    TENSOR_QUERY_KEY_VALUE, /* fused, in place of the next three */
    TENSOR_QUERY,
    TENSOR_KEY,
    TENSOR_VALUE,
    TENSOR_ATTENTION_OUTPUT,
    TENSOR_QUERY_NORM,
    TENSOR_KEY_NORM,
    TENSOR_SINKS,
    TENSOR_DELTA_INPUT,
    TENSOR_DELTA_DECAY,
    TENSOR_DELTA_STRENGTH,
    TENSOR_DELTA_GATE,
    TENSOR_DELTA_CONVOLUTION,
    TENSOR_DELTA_DECAY_BIAS,
    TENSOR_DELTA_LOG_RATE,
    TENSOR_DELTA_NORM,
    TENSOR_DELTA_OUTPUT,
    TENSOR_GATE_UP, /* likewise */
    TENSOR_GATE,
    TENSOR_UP,
    TENSOR_DOWN,
    TENSOR_SHARED_GATE,
    TENSOR_SHARED_UP,
    TENSOR_SHARED_DOWN,
    TENSOR_ROUTER,
    TENSOR_ROUTER_NORM,
    TENSOR_CHOICE_BIAS,
    /* Experts come stacked, with gate and up fused or apart, or as a tensor each. */
    TENSOR_EXPERTS_GATE_UP,
    TENSOR_EXPERTS_GATE,
    TENSOR_EXPERTS_UP,
    TENSOR_EXPERTS_DOWN,
    TENSOR_EXPERTS_SCALE,
    TENSOR_EXPERTS_NORM,
    TENSOR_EXPERTS_POST_NORM,
    TENSOR_SHARED_POST_NORM,
    TENSOR_INPUT_GATE,
    TENSOR_INPUT_OUTPUT,
    TENSOR_INPUT_POST_NORM,
    TENSOR_LAYER_SCALE,
    TENSOR_OUTPUT,
    TENSOR_ROLES,
};

struct description {
    const char *family;
    uint32_t layer_count, width, context;
    float norm_epsilon;
    bool norms_add_one, post_norms, tied_output;
    bool raw_inputs; /* blocks have no norm before them */
    float embedding_scale, residual_scale, logit_scale;
    float logit_cap;      /* 0 for none */
    bool layer_scales;    /* each layer ends by multiplying the hidden state by a number */
    uint32_t input_width; /* of the embedding that each layer has of the token; 0 for none */

    uint32_t heads, kv_heads, head_size, window;
    uint32_t window_kv_heads, window_head_size; /* 0 unless windowed layers have their own */
    float attention_scale;
    bool qkv_biases, output_bias, qk_norms, sinks;
    enum qk_norm_place qk_norm_place;
    bool value_norms;     /* which have no gains */
    bool keys_are_values; /* in layers with no window, up to their norms */
    bool attention_gate;  /* each head's query is followed by a gate for its output */
    enum pairing pairing;
    double rope_share; /* of a head that turns where the settings do not say; 0 for all */
    struct rope ropes[REACHES];

    uint32_t delta_key_heads, delta_value_heads, delta_key_size, delta_value_size, delta_taps;

    enum activation activation;
    uint32_t mlp_width, borrower_mlp_width;
    bool fused_gate_up;
    uint32_t experts, active_experts, expert_width;
    bool renormalize_experts;
    /* If not zero, an expert weighs this times the sigmoid of its score, and is chosen with a bias added. */
    float sigmoid_weight;
    bool expert_biases; /* and one on the router */
    /* Each is stored with a row for each input, and the columns of its gate and up alternate. */
    bool transposed_experts;
    uint32_t shared_width; /* of an MLP that every row takes beside its experts; 0 for none */
    /* The router, the experts and that MLP each have norms of their own, and each expert has a factor. */
    bool expert_norms;

    /* Where names differ from the usual ones in names.c. */
    const char *checkpoint_names[TENSOR_ROLES], *gguf_names[TENSOR_ROLES];
    struct layer_description layers[LAYER_LIMIT];
};

/* Picks the family and lets it read the settings. Whatever would change the arithmetic and is not
 * implemented is refused by name. */
bool describe(const struct catalog *catalog, struct description *description, sl_error *error);

static inline uint32_t kv_heads_of(const struct description *d, enum reach reach)
{
    return reach == REACH_WINDOW && d->window_kv_heads ? d->window_kv_heads : d->kv_heads;
}

static inline uint32_t head_size_of(const struct description *d, enum reach reach)
{
    return reach == REACH_WINDOW && d->window_head_size ? d->window_head_size : d->head_size;
}

static inline uint32_t delta_value_width(const struct description *d)
{
    return d->delta_value_heads * d->delta_value_size;
}

/* All queries, keys and values. */
static inline uint32_t delta_input_width(const struct description *d)
{
    return 2 * d->delta_key_heads * d->delta_key_size + delta_value_width(d);
}
