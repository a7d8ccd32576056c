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
#include "model/roles.h"

enum { LAYER_LIMIT = 512 };

enum block_kind {
    BLOCK_ATTENTION,
    BLOCK_MLA,
    BLOCK_COMPRESSED_ATTENTION,
    BLOCK_GATED_DELTANET,
    BLOCK_KDA,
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

/* MLA may keep the columns for a RoPE that it does not apply. */
static inline uint32_t rope_width(const struct rope *rope)
{
    return rope->scaling == ROPE_NONE ? 0 : rope->dims;
}

/* GGUF keeps divisors of RoPE's frequencies as tensors: one list, or LongRoPE's two. */
#define ROPE_DIVISORS "rope_freqs.weight"
#define SHORT_DIVISORS "rope_factors_short.weight"
#define LONG_DIVISORS "rope_factors_long.weight"

/* Queries and keys are normalized head by head before RoPE, or after it, or with all heads as one row. */
enum qk_norm_kind { QK_NORM_PER_HEAD, QK_NORM_AFTER_ROPE, QK_NORM_ALL_HEADS };

/* A compressor makes the entries of a part of the KV cache: a projection, a norm, and RoPE. With a ratio
 * above one, an entry pools that many tokens, as struct pool_scan describes. */
struct compressor_config {
    uint32_t ratio; /* a power of two; 0 where there is no such part */
    bool gated, biased, overlap;
    float
        layer_norm_eps; /* if not zero, the norm is LayerNorm before the pooling, and not RMSNorm after it */
    bool shared;        /* the layer reads the entries of the latest layer that has its own */
};

/* An indexer selects the entries that each row attends to. */
struct indexer_config {
    uint32_t top_k;  /* of the blocks of its keys; 0 where attention is dense */
    uint32_t block;  /* the keys in a block, which scores as the best of them */
    uint32_t forced; /* the latest blocks, which are always among the top k */
    bool shared;     /* the layer has no indexer, and takes the latest selection */
    uint32_t heads, head_dim;
    enum {
        INDEX_SUM, /* the heads' ReLUs are summed; the queries come from the block's input, with a norm */
        INDEX_WEIGHTED, /* that sum has weights, and the queries come from the queries' latent */
        INDEX_BY_HEAD,  /* as INDEX_SUM, but with no ReLU, and each head selects for one KV head */
    } scoring;
    struct compressor_config keys;
    bool keys_from_entries; /* the keys are made of the compressed entries, and not of the block's input */
    enum rope_style rope_style;
    /* One layer may select wider blocks as well, and later layers then select only within those. */
    struct {
        enum { CANDIDATES_ALL, CANDIDATES_CHOSEN_HERE, CANDIDATES_TAKEN } use;
        uint32_t top_k, block;
    } candidates;
};

/* For BLOCK_ATTENTION, BLOCK_MLA and BLOCK_COMPRESSED_ATTENTION. */
struct attention_config {
    uint32_t heads, kv_heads, head_dim;
    uint32_t v_head_dim; /* 0 for head_dim */
    uint32_t window;     /* the positions that a row sees, its own included; 0 for all */
    bool chunked;        /* the window starts anew at each multiple of its width */
    float scale;         /* of the scores */
    /* If the slope is not zero, queries grow by 1 + slope * log(1 + floor((position + offset) / period)). */
    struct {
        float slope;
        uint32_t period, offset;
    } temperature;
    float value_scale; /* 0 for 1 */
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
    uint32_t kv_lora_rank, q_lora_rank; /* the second is 0 where queries come from one matrix */
    uint32_t qk_nope_head_dim;          /* of the heads that the latent expands to */
    float latent_eps;                   /* of the latents' norms; 0 for 1e-6 */

    /* Compressed attention has one such head too, and its output is projected in groups of heads. */
    uint32_t output_groups, output_rank;
    struct compressor_config compressor;

    struct indexer_config indexer;
};

/* For the recurrent blocks: a short causal convolution, then a state-space scan if `ssm` has any heads. */
struct recurrent_config {
    uint32_t conv_kernel;
    bool conv_bias;
    struct ssm_shape ssm;
    bool sigmoid_gate;  /* Gated DeltaNet's output has that in place of a SiLU */
    bool fused_by_head; /* its fused matrices have the rows of one key head after another */
};

/* MLP_GATED is SwiGLU or GeGLU, by the activation. The other two have no gate matrix. */
enum mlp_form { MLP_GATED, MLP_RELU_SQUARED, MLP_XIELU };

/* For BLOCK_MLP. A layer's experts have the same form and activation. */
struct mlp_config {
    uint32_t intermediate_size;
    enum mlp_form form;
    enum activation activation;
    float limit; /* if not zero, SwiGLU clamps its inputs to this */
    /* If the first is not zero, the activation is SiTU: softcap(gate, gate_cap) * sigmoid(gate), and `up` is
     * capped too if the second is not. */
    float gate_cap, up_cap;
    bool fused_gate_up;
    const json_object *xielu_lists[XIELU_PARAMS]; /* by layer, in GGUF; NULL where they are tensors */
};

/* For BLOCK_MOE. */
struct moe_config {
    uint32_t experts, active_experts, intermediate_size;
    enum router_kind router;
    bool norm_topk_prob; /* the chosen experts' weights are scaled to a sum of one */

    /* These do not apply to ROUTER_SOFTMAX. */
    float routed_scaling_factor;
    bool score_bias;                /* experts are chosen by their score plus e_score_correction_bias */
    uint32_t groups, active_groups; /* if not zero, a row chooses only within the best groups of experts */
    bool by_token;                  /* a table names each token's experts, and the router only weighs them */
    bool weighs_inputs;             /* the weights scale the experts' inputs, and not their outputs */

    uint32_t latent_size; /* if not zero, the experts work on rows that are projected to this width */
    bool latent_norm;     /* their sum is normalized before it is projected back */
    bool biases;          /* on the router and on each expert's matrices */
    bool transposed;      /* experts are stored as [inputs, outputs], with gate and up interleaved */
    bool halves;          /* or, in such an expert, one after the other */
    uint32_t shared_intermediate_size; /* of the shared expert, which every row takes; 0 for none */
    bool shared_gate;                  /* a sigmoid gate weighs the shared expert */
    bool own_norms; /* Gemma 4: norms for the router and both kinds of expert, and expert scales */
};

enum { NGRAM_HEAD_LIMIT = 64, NGRAM_TABLE_LIMIT = 8 };

/* For a layer that starts by looking up the n-grams that end at each token. */
struct ngram_config {
    uint32_t size;  /* of the longest n-gram; 0 for a layer that has no table */
    uint32_t heads; /* the rows that are looked up for each length from 2 on */
    uint32_t head_dim;
    sl_token padding;       /* stands for the tokens before the text */
    bool padding_separates; /* n-grams do not reach back past that token either */
    uint32_t conv_kernel;   /* of a convolution over the result, dilated by `size`; 0 for none */
    /* GGUF lists the constants of the hashes, table after table. In a checkpoint they are tensors. */
    const json_object *multipliers, *sizes, *offsets;
    bool maps_tokens; /* Engram hashes each token's class in its place */
    /* If these are not zero, the files have no constants, and blocks/engram makes them. */
    uint32_t least_head_size, token_classes;
};

static inline uint32_t ngram_rows(const struct ngram_config *ngrams)
{
    return ngrams->size ? (ngrams->size - 1) * ngrams->heads : 0;
}

/* How sublayers read and write the residual stream. src/model/blocks/residual has the formulas. */
enum residual_kind {
    RESIDUAL_ADDITIVE,
    RESIDUAL_GATED,
    RESIDUAL_SINKHORN,
    RESIDUAL_ATTENTION,
    RESIDUAL_KINDS
};

struct residual_config {
    enum residual_kind kind;
    uint32_t streams;
    uint32_t rank; /* of RESIDUAL_GATED's gates */

    /* For RESIDUAL_SINKHORN. */
    uint32_t iterations;
    float epsilon;
    bool reads_late;   /* a sublayer reads by the weights that the one before it computed */
    bool ends_in_mean; /* the output has no weights of its own, and takes the streams' mean */

    uint32_t block_layers; /* RESIDUAL_ATTENTION starts a new stream after so many layers */
};

struct layer_config {
    enum block_kind blocks[SUBLAYERS];
    struct attention_config attention;
    struct recurrent_config recurrent;
    struct mlp_config mlp;
    struct moe_config moe;
    struct ngram_config ngrams;
};

static inline bool layer_attends(const struct layer_config *layer)
{
    return layer->blocks[MIXER] <= BLOCK_COMPRESSED_ATTENTION;
}

/* Whether each row attends to entries that are gathered for it. */
static inline bool layer_gathers(const struct layer_config *layer)
{
    return layer_attends(layer) && (layer->attention.indexer.top_k || layer->attention.compressor.ratio);
}

static inline bool layer_recurs(const struct layer_config *layer)
{
    return layer->blocks[MIXER] >= BLOCK_GATED_DELTANET && layer->blocks[MIXER] <= BLOCK_SHORT_CONV;
}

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

    struct residual_config residual;
    struct ngram_config ngrams; /* for the layers that the family gives a table */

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

/* The width of all the residual streams together. */
static inline uint32_t streams_width(const struct model_config *config)
{
    return config->residual.streams * config->hidden_size;
}

/* The width of the rows that experts take and give. */
static inline uint32_t expert_row_width(const struct moe_config *moe, uint32_t hidden_size)
{
    return moe->latent_size ? moe->latent_size : hidden_size;
}
