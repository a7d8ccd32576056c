/* Where each block finds its weights: in the store, or among the resident vectors. */
#pragma once

#include "backend/device.h"
#include "format/catalog.h"
#include "store/weight_index.h"

/* Norms, biases and the like stay in memory as floats, all in one buffer. This is a range of it. */
struct vector {
    uint64_t offset;
    uint32_t length; /* 0 where the model has none */
};

/* A [rows, columns] matrix that every pass uses, cut into slabs of `slab_rows` rows. */
struct matrix {
    enum dtype type;
    uint32_t rows, columns;
    uint32_t first_slab, slab_rows;
    uint32_t part_rows; /* if not zero, each run of so many rows comes from another matrix of a stack */
    struct vector bias;
    struct grouping grouping;
};

/* The slab that starts at `row`. `data` is where the store has put its ranges. */
static inline struct weights matrix_slab(const struct matrix *matrix, uint32_t row, const buffer *const *data)
{
    struct grouping grouping = matrix->grouping;
    uint32_t within_part = matrix->part_rows ? row % matrix->part_rows : row;
    if (grouping.rows)
        grouping.skipped_rows = (grouping.skipped_rows + within_part) % grouping.rows;
    return weights_in(data, 1, matrix->type, grouping, MIN(matrix->slab_rows, matrix->rows - row),
                      matrix->columns);
}

/* Integers stay in the host's memory, all in one array. This is a range of it. */
struct integers {
    size_t offset;
    uint32_t length; /* 0 where the model has none */
};

/* A layer's parts of the KV cache's pages: its tokens' keys and values, the entries that it compresses them
 * into, and its indexer's keys. */
enum kv_part_kind { KV_TOKENS, KV_COMPRESSED, KV_INDEX, KV_PART_KINDS };

struct kv_part {
    struct kv_shape kv; /* with no heads where the layer lacks the part */
    unsigned group;     /* of the KV cache */
    bool shared;        /* it is an earlier layer's */
    bool always_16_bits;
    uint64_t log_offset; /* of a compressed part's branch entries, within log_row_bytes */
};

struct compressor_weights {
    struct matrix values, gate;
    struct vector bias, norm, norm_bias;
    unsigned rope; /* its table in layout->ropes, which has the position of a group's first token */
};

struct attention_weights {
    struct matrix query, key, value, output, gate;
    /* In MLA, `key` makes the latents, and `absorb` (Wk_b) and `value` (Wv_b) have a matrix for each head. In
     * compressed attention, `value` has one for each group of heads. */
    struct matrix query_down, absorb;
    struct vector query_norm, key_norm, sinks;
    unsigned rope, inverse_rope; /* their tables in layout->ropes */
    struct kv_part parts[KV_PART_KINDS];

    struct compressor_weights compressor, index_keys;
    struct matrix index_query, index_weights;
    struct vector index_query_norm;
};

/* A computation whose state is carried from row to row. See blocks/recurrence.h. */
enum recurrence_kind {
    RECURRENCE_MIXER,
    RECURRENCE_NGRAMS,
    RECURRENCE_COMPRESSOR,
    RECURRENCE_INDEX,
    RECURRENCE_KINDS
};

struct recurrence_step;

struct recurrence {
    void (*advance)(const struct recurrence_step *step); /* NULL where the layer lacks it */
    uint32_t input_width, work_width, output_width;
    uint64_t state_offset, log_offset; /* within state_bytes and log_row_bytes */
};

struct recurrent_weights {
    struct matrix input, decay, beta, gate, output;
    struct matrix keys, values, decay_down, gate_down; /* KDA's; `input` may then make only the queries */
    struct vector convolutions[QKV];                   /* one for all columns, or for each of those three */
    struct vector convolution_bias, norm;
    struct vector decay_bias, rates, skips; /* dt_bias, A_log and D */
    uint32_t output_width;                  /* value_heads * value_dim, or with no scan the hidden size */
    uint32_t conv_width;                    /* the queries, keys and values */
    uint32_t input_width; /* those, then the decays, then for the delta rules a beta a head */
};

struct ngram_weights {
    uint32_t first_shard, shard_count; /* in layout->ngram_shards; all but the last have equally many rows */
    uint32_t first_column;             /* in a pass's ngram_embeddings */
    struct integers multipliers, sizes, offsets;
    struct vector table_scale;
    struct matrix key, value;
    struct vector key_norm, query_norm, convolution_norm, convolution, ones;
};

/* Each kind of residual uses some of these. */
struct residual_weights {
    struct matrix down, up, inject, logits;
    struct vector norm, base, scales, query;
    struct vector ones, twos, mean; /* constants */
    uint32_t sources;               /* the streams that attention residuals have filled so far */
    bool starts_block;              /* it fills one more of those */
    bool is_first;                  /* of the model's sublayers */
};

struct mlp_weights {
    struct matrix gate, up, down;
    struct vector xielu[XIELU_PARAMS];
};

struct moe_weights {
    struct matrix router, shared_weight, latent_in, latent_out;
    enum dtype types[EXPERT_MATRICES];
    struct grouping groupings[EXPERT_MATRICES];
    bool interleaved; /* the gate's matrix has the rows of gate and up alternating, and the up's is empty */
    uint32_t group;   /* of experts in the store */
    struct vector biases[EXPERT_MATRICES], scales; /* [experts, outputs] and [experts] */
    struct vector e_score_correction_bias, router_norm, norm, post_norm, shared_post_norm, latent_norm;
    struct integers token_experts; /* [vocab_size, active_experts] */
};

struct per_layer_embed_weights {
    struct matrix gate, output;
};

/* How model_open fills a vector. */
struct vector_source {
    struct vector vector;
    const struct tensor *tensor; /* or NULL, where every element is the constant */
    float constant;
    bool add_one;
    uint32_t interleave; /* if not zero, the tensor is [n, interleave] and the vector [interleave, n] */
};

/* How model_open fills integers. Each must lie in [least, limit). */
struct integer_source {
    struct integers integers;
    const struct tensor *tensor;
    const json_object *list; /* in place of a tensor, from item `first` on */
    size_t first;
    const char *name;
    uint64_t least, limit;
};

/* Integers that may not fit in 32 bits take two words each, the low one first. */
static inline uint32_t integer_words(const struct integer_source *source)
{
    return source->limit > UINT32_MAX ? 2 : 1;
}
