/* A model's architecture as data: which blocks, with which sizes and options, under which tensor names.
 * A family fills one in, and the one forward pass runs it. */
#pragma once

#include "backend/device.h"
#include "format/catalog.h"

enum { LAYER_LIMIT = 512, EXPERT_GROUP_LIMIT = 256 };

enum block_kind {
    BLOCK_ATTENTION,
    BLOCK_MLA,
    BLOCK_GATED_DELTANET,
    BLOCK_MAMBA,
    BLOCK_SHORT_CONV,
    BLOCK_MLP,
    BLOCK_MOE,
    BLOCK_NONE,
    BLOCK_KINDS,
};

/* A layer mixes positions with one block and then transforms each row with another. It may lack either. */
enum sublayer { MIXER, FEED_FORWARD, SUBLAYERS };

/* How far back an attention layer sees. Each reach has its own pages and its own RoPE. */
enum attn_kind { ATTN_FULL, ATTN_SLIDING, ATTN_KINDS };

struct layer_config {
    uint8_t blocks[SUBLAYERS]; /* enum block_kind */
    uint8_t attn_kind;
    bool shares_kv;  /* it has no keys and values, and reads those of the last layer of its reach that has */
    bool non_causal; /* its rows attend up to their sequence's horizon */
};

static inline bool layer_attends(struct layer_config layer)
{
    return layer.blocks[MIXER] == BLOCK_ATTENTION || layer.blocks[MIXER] == BLOCK_MLA;
}

static inline bool layer_recurs(struct layer_config layer)
{
    return layer.blocks[MIXER] >= BLOCK_GATED_DELTANET && layer.blocks[MIXER] <= BLOCK_SHORT_CONV;
}

/* An MLP without a gate squares its ReLU, or has an xIELU. */
enum mlp_form { MLP_GATED, MLP_RELU_SQUARED, MLP_XIELU };

/* Queries and keys are normalized head by head before RoPE, or after it, or with all heads as one row. */
enum qk_norm_place { QK_NORM_PER_HEAD, QK_NORM_AFTER_ROPE, QK_NORM_ALL_HEADS };

enum rope_scaling { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG, ROPE_NONE };

struct rope {
    enum rope_scaling scaling;
    uint32_t dims;       /* of each head that turn */
    uint32_t nope_pairs; /* among those, the slowest, which turn by no angle */
    bool undivided;      /* GGUF's tensor of divisors is not for this one */
    double theta, factor, original_context;
    double beta_fast, beta_slow; /* over that context: where scaling starts, and where it is complete */
    bool whole_ramp;
    double attention_factor;
    double yarn_mscale; /* what YaRN adds to 1 for a factor on all the columns of latent queries and keys */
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
    TENSOR_PER_LAYER_EMBEDDING,
    TENSOR_PER_LAYER_PROJECTION,
    TENSOR_PER_LAYER_NORM,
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
    TENSOR_ATTENTION_GATE,
    TENSOR_MLA_QUERY_DOWN,
    TENSOR_MLA_QUERY_NORM,
    TENSOR_MLA_QUERY_UP,
    TENSOR_MLA_DOWN,
    TENSOR_MLA_NORM,
    TENSOR_MLA_UP, /* fused, in place of the next two */
    TENSOR_MLA_KEYS,
    TENSOR_MLA_VALUES,
    TENSOR_RECURRENT_INPUT,
    TENSOR_RECURRENT_DECAY,
    TENSOR_RECURRENT_STRENGTH,
    TENSOR_RECURRENT_GATE,
    TENSOR_RECURRENT_INPUT_GATE,     /* fused, in place of two of those four */
    TENSOR_RECURRENT_STRENGTH_DECAY, /* and of the other two */
    TENSOR_RECURRENT_CONVOLUTION,
    TENSOR_RECURRENT_DECAY_BIAS,
    TENSOR_RECURRENT_RATES,
    TENSOR_RECURRENT_SKIPS,
    TENSOR_RECURRENT_NORM,
    TENSOR_RECURRENT_OUTPUT,
    TENSOR_GATE_UP, /* likewise */
    TENSOR_GATE,
    TENSOR_UP,
    TENSOR_DOWN,
    TENSOR_XIELU, /* the first of its numbers */
    TENSOR_SHARED_GATE = TENSOR_XIELU + XIELU_NUMBERS,
    TENSOR_SHARED_UP,
    TENSOR_SHARED_DOWN,
    TENSOR_SHARED_WEIGHT,
    TENSOR_MOE_LATENT_IN,
    TENSOR_MOE_LATENT_OUT,
    TENSOR_ROUTER,
    TENSOR_ROUTER_NORM,
    TENSOR_SCORE_CORRECTION_BIAS,
    /* Experts come stacked, with gate and up fused or apart, or as a tensor each. */
    TENSOR_EXPERTS_GATE_UP,
    TENSOR_EXPERTS_GATE,
    TENSOR_EXPERTS_UP,
    TENSOR_EXPERTS_DOWN,
    TENSOR_EXPERTS_SCALE,
    TENSOR_EXPERTS_NORM,
    TENSOR_EXPERTS_POST_NORM,
    TENSOR_SHARED_POST_NORM,
    TENSOR_PER_LAYER_GATE,
    TENSOR_PER_LAYER_OUTPUT,
    TENSOR_PER_LAYER_POST_NORM,
    TENSOR_LAYER_SCALE,
    TENSOR_OUTPUT,
    TENSOR_ROLES,
};

struct model_config {
    const char *family;
    uint32_t layer_count, hidden_size, max_positions;
    uint32_t loop_length;              /* if not zero, layers this far apart have the same weights */
    bool loop_norms;                   /* the final norm ends every loop */
    float rms_norm_eps, post_norm_eps; /* the second is 0 unless it differs */
    bool plain_final_norm;             /* even where the others add one */
    bool normed_embedding;
    bool norms_add_one, post_norms, tie_embeddings;
    bool no_pre_norms; /* blocks have no norm before them */
    float embedding_scale, residual_scale, logit_scale;
    float logit_softcap;           /* 0 for none */
    bool layer_scales;             /* each layer ends by multiplying the hidden state by a number */
    uint32_t per_layer_embed_size; /* of the embedding that each layer has of the token; 0 for none */

    uint32_t heads, kv_heads, head_dim, window;
    uint32_t window_kv_heads, window_head_dim; /* 0 unless windowed layers have their own */
    float attention_scale;
    bool qkv_biases, output_bias, qk_norms, sinks;
    enum qk_norm_place qk_norm_place;
    bool value_norms;     /* which have no gains */
    bool keys_are_values; /* in layers with no window, up to their norms */
    bool attention_gate;  /* each head's query is followed by a gate for its output */
    bool gate_matrix;     /* or those gates have a matrix of their own */
    float query_gain; /* if not zero, the norms of queries and keys have no tensors, and this gain and 1 */
    bool double_width_input; /* queries, keys and values are made from rows of twice the width */
    enum rope_style rope_style;
    double partial_rotary_factor; /* of a head that turns where the settings do not say; 0 for all */
    struct rope ropes[ATTN_KINDS];

    /* Latent attention keeps one head: `kv_lora_rank` columns, and then those that RoPE turns. */
    uint32_t kv_lora_rank, q_lora_rank;    /* a rank of 0 for queries from one matrix */
    uint32_t qk_nope_head_dim, v_head_dim; /* of the heads that the latent stands for */

    /* A recurrent layer has a convolution, and unless the memory has no heads, that too. */
    uint32_t conv_kernel;
    bool convolution_bias;
    struct ssm_shape ssm;

    enum activation activation;
    enum mlp_form mlp_form;                        /* of the experts too */
    const json_object *xielu_lists[XIELU_NUMBERS]; /* or NULL where they are tensors */
    uint32_t intermediate_size, shared_kv_intermediate_size;
    bool fused_gate_up;
    uint32_t experts, active_experts, moe_intermediate_size;
    bool norm_topk_prob;
    /* If not zero, an expert weighs this times the sigmoid of its score, and is chosen with a bias added. */
    float sigmoid_weight;
    bool unbiased_choice; /* but for the bias */
    /* If not zero, a row chooses only within the groups that have the best pairs of experts. */
    uint32_t expert_groups, active_groups;
    uint32_t moe_latent_size; /* if not zero, the experts work on rows that are projected to this width */
    bool expert_biases;       /* and one on the router */
    /* Each is stored with a row for each input, and the columns of its gate and up alternate. */
    bool transposed_experts;
    uint32_t shared_intermediate_size; /* of an MLP that every row takes beside its experts; 0 for none */
    bool weighted_shared;              /* each row weighs that MLP by a sigmoid */
    /* The router, the experts and that MLP each have norms of their own, and each expert has a factor. */
    bool expert_norms;

    /* Where names differ from the usual ones in names.c. */
    const char *checkpoint_names[TENSOR_ROLES], *gguf_names[TENSOR_ROLES];
    struct layer_config layers[LAYER_LIMIT];
};

/* Picks the family and lets it read the settings. Whatever would change the arithmetic and is not
 * implemented is refused by name. */
bool config_read(const struct catalog *catalog, struct model_config *config, sl_error *error);

/* The same for a family that the caller has picked, and settings that it has found. */
struct family;
struct settings;
bool config_read_as(const struct family *family, struct settings settings, struct model_config *config);

static inline uint32_t kv_heads_of(const struct model_config *cfg, enum attn_kind attn_kind)
{
    return attn_kind == ATTN_SLIDING && cfg->window_kv_heads ? cfg->window_kv_heads : cfg->kv_heads;
}

static inline uint32_t head_dim_of(const struct model_config *cfg, enum attn_kind attn_kind)
{
    return attn_kind == ATTN_SLIDING && cfg->window_head_dim ? cfg->window_head_dim : cfg->head_dim;
}

/* The layers that have weights of their own. */
static inline uint32_t stored_layer_count(const struct model_config *cfg)
{
    return cfg->loop_length ? cfg->loop_length : cfg->layer_count;
}

/* Of the rows that experts take and give. */
static inline uint32_t expert_row_width(const struct model_config *cfg)
{
    return cfg->moe_latent_size ? cfg->moe_latent_size : cfg->hidden_size;
}
