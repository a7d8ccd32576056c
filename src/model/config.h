/* A model's architecture as data: which blocks each layer has, with which sizes and options, under which
 * tensor names. A family fills it in from config.json or GGUF's metadata, and the one forward pass runs it.
 *
 * It is read in two stages. The first fills in the model_config, which holds the usual config of each block.
 * In the second, each layer starts as a copy of those, and the family changes what sets that layer apart.
 * Blocks read only their own layer's config, so layers may differ in anything but the number of experts. */
#pragma once

#include "backend/device.h"
#include "base/arith.h"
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

/* A layer's mixer combines positions, and its feed-forward block transforms each row. It may lack either. */
enum sublayer_kind { MIXER, FEED_FORWARD, SUBLAYERS };

enum rope_scaling { ROPE_PLAIN, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_LONG, ROPE_NONE };

struct rope {
    enum rope_scaling scaling;
    uint32_t dims;       /* the columns of each head that are rotated */
    uint32_t nope_pairs; /* the number of lowest-frequency pairs that are not rotated at all */
    bool undivided;      /* GGUF's tensor of frequency divisors does not apply to this RoPE */
    double theta, factor, original_context;
    /* Scaling ramps up between the pairs that rotate beta_fast and beta_slow times in original_context. */
    double beta_fast, beta_slow;
    bool truncate_ramp;      /* both ends of that ramp are rounded to whole pairs */
    double attention_factor; /* multiplies the cosines and sines */
    double yarn_mscale;      /* MLA multiplies its whole queries and keys by 1 plus this */
    /* LongRoPE's divisors in config.json: for a context window within the original one, and beyond it. */
    const json_object *short_divisors, *long_divisors;
};

/* GGUF keeps divisors of RoPE's frequencies as tensors: one list, or LongRoPE's two. */
#define ROPE_DIVISORS "rope_freqs.weight"
#define SHORT_DIVISORS "rope_factors_short.weight"
#define LONG_DIVISORS "rope_factors_long.weight"

/* Queries and keys are normalized head by head before RoPE, or after it, or with all heads as one row. */
enum qk_norm_kind { QK_NORM_PER_HEAD, QK_NORM_AFTER_ROPE, QK_NORM_ALL_HEADS };

/* For BLOCK_ATTENTION and BLOCK_MLA. */
struct attention_config {
    uint32_t heads, kv_heads, head_dim;
    uint32_t window; /* the positions that a row sees, its own included; 0 for all */
    float scale;     /* of the scores */
    struct rope rope;
    enum rope_style rope_style;
    bool qkv_biases, output_bias, sinks;
    bool qk_norms;
    enum qk_norm_kind qk_norm_kind;
    float query_gain; /* if not zero, QK norms have no tensors: this is the queries' gain, and 1 the keys' */
    bool value_norms; /* values get an RMSNorm with no gain */
    bool keys_are_values;    /* there is no value matrix, and values are the keys before their norm */
    bool fused_gate;         /* each head's query is followed by a sigmoid gate for its output */
    bool gate_matrix;        /* such gates come from a matrix of their own */
    bool double_width_input; /* the input has twice the hidden size, as in EAGLE-3 */
    bool shares_kv;          /* the layer has no KV cache, and reads that of config_kv_owner */
    bool non_causal;         /* rows attend up to their sequence's horizon */

    /* MLA caches one head, of head_dim = kv_lora_rank + rope.dims. */
    uint32_t kv_lora_rank, q_lora_rank;    /* the second is 0 where queries come from one matrix */
    uint32_t qk_nope_head_dim, v_head_dim; /* of the heads that the latent expands to */
};

/* For the recurrent blocks: a short causal convolution, then a state-space scan if `ssm` has any heads. */
struct recurrent_config {
    uint32_t conv_kernel;
    bool conv_bias;
    struct ssm_shape ssm;
};

/* MLP_GATED is SwiGLU or GeGLU, by the activation. The other two have no gate matrix. */
enum mlp_form { MLP_GATED, MLP_RELU_SQUARED, MLP_XIELU };

/* For BLOCK_MLP. A layer's experts have the same form and activation. */
struct mlp_config {
    uint32_t intermediate_size;
    enum mlp_form form;
    enum activation activation;
    bool fused_gate_up;
    const json_object *xielu_lists[XIELU_PARAMS]; /* by layer, in GGUF; NULL where they are tensors */
};

enum router_kind { ROUTER_SOFTMAX, ROUTER_SIGMOID };

/* For BLOCK_MOE. */
struct moe_config {
    uint32_t experts, active_experts, intermediate_size;
    enum router_kind router;
    bool norm_topk_prob; /* the chosen experts' weights are scaled to a sum of one */

    /* These apply to ROUTER_SIGMOID alone. */
    float routed_scaling_factor;
    bool score_bias;                /* experts are chosen by their score plus e_score_correction_bias */
    uint32_t groups, active_groups; /* if not zero, a row chooses only within the best groups of experts */

    uint32_t latent_size; /* if not zero, the experts work on rows that are projected to this width */
    bool biases;          /* on the router and on each expert's matrices */
    bool transposed;      /* experts are stored as [inputs, outputs], with gate and up interleaved */
    uint32_t shared_intermediate_size; /* of the shared expert, which every row takes; 0 for none */
    bool shared_gate;                  /* a sigmoid gate weighs the shared expert */
    bool own_norms; /* Gemma 4: norms for the router and both kinds of expert, and expert scales */
};

struct layer_config {
    enum block_kind blocks[SUBLAYERS];
    struct attention_config attention;
    struct recurrent_config recurrent;
    struct mlp_config mlp;
    struct moe_config moe;
};

static inline bool layer_attends(const struct layer_config *layer)
{
    return layer->blocks[MIXER] == BLOCK_ATTENTION || layer->blocks[MIXER] == BLOCK_MLA;
}

static inline bool layer_recurs(const struct layer_config *layer)
{
    return layer->blocks[MIXER] >= BLOCK_GATED_DELTANET && layer->blocks[MIXER] <= BLOCK_SHORT_CONV;
}

/* What a tensor is for. names.c has the usual name of each. */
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
    TENSOR_RECURRENT_INPUT_GATE, /* fused, in place of the input and the gate */
    TENSOR_RECURRENT_BETA_DECAY, /* fused, in place of beta and the decay */
    TENSOR_RECURRENT_CONVOLUTION,
    TENSOR_RECURRENT_DECAY_BIAS,
    TENSOR_RECURRENT_RATES,
    TENSOR_RECURRENT_SKIPS,
    TENSOR_RECURRENT_NORM,
    TENSOR_RECURRENT_OUTPUT,
    TENSOR_GATE_UP, /* fused, in place of the next two */
    TENSOR_GATE,
    TENSOR_UP,
    TENSOR_DOWN,
    TENSOR_XIELU, /* the first of its parameters */
    TENSOR_SHARED_GATE = TENSOR_XIELU + XIELU_PARAMS,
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

/* A role's pattern of names in each format. names.c explains the patterns. */
struct tensor_name {
    const char *gguf, *checkpoint;
};

struct model_config {
    const char *family;
    uint32_t layer_count, hidden_size, max_positions;
    uint32_t loop_length;              /* if not zero, layers this far apart have the same weights */
    bool loop_norms;                   /* the final norm ends every loop */
    float rms_norm_eps, post_norm_eps; /* the second is 0 unless it differs */
    bool norms_add_one;                /* a norm's gain is 1 plus its tensor, as in Gemma */
    bool plain_final_norm;             /* the final norm does not add that one */
    bool no_pre_norms, post_norms;     /* blocks have no norm before them; they have one after */
    bool normed_embedding, tie_embeddings;
    float embedding_scale, residual_scale, logit_scale;
    float logit_softcap;           /* 0 for none */
    bool layer_scales;             /* each layer ends by multiplying the hidden state by a scalar */
    uint32_t per_layer_embed_size; /* of the token's embedding for each layer; 0 for none */

    /* What each layer starts from. */
    struct attention_config attention;
    struct recurrent_config recurrent;
    struct mlp_config mlp;
    struct moe_config moe;
    uint32_t dense_layers;        /* the number of leading layers that have an MLP in place of MoE */
    double partial_rotary_factor; /* the family's default for that key; 0 for 1 */
    /* What layer_slide changes in a layer. Sizes of zero stay as they are. */
    struct {
        uint32_t window, kv_heads, head_dim;
        struct rope rope;
    } sliding;

    struct tensor_name names[TENSOR_ROLES]; /* NULL where they are the usual ones */
    struct layer_config *layers;            /* [layer_count] */
};

/* Picks the family and lets it read the metadata. Whatever would change the arithmetic and is not
 * implemented is refused by name. The config starts zeroed, and needs config_free even after a failure. */
bool config_read(const struct catalog *catalog, struct model_config *config, sl_error *error);
void config_free(struct model_config *config);

/* Like config_read, for a family and metadata that the caller has picked. */
struct family;
struct settings;
bool config_read_as(const struct family *family, struct settings meta, struct model_config *config);

/* The index of the last sliding, or full, attention layer below `count` that has its own KV cache; or -1. */
int config_kv_owner(const struct model_config *cfg, uint32_t count, bool sliding);

/* The layers that have weights of their own. */
static inline uint32_t stored_layer_count(const struct model_config *config)
{
    return config->loop_length ? config->loop_length : config->layer_count;
}

/* The width of the rows that experts take and give. */
static inline uint32_t expert_row_width(const struct moe_config *moe, uint32_t hidden_size)
{
    return moe->latent_size ? moe->latent_size : hidden_size;
}
