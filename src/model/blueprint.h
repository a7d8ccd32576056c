/* All that the headers tell of a model: its description, with every weight found, checked and listed for the
 * store. It holds no weights and needs no device, so a plan can be made from it. */
#pragma once

#include "model/description.h"
#include "store/inventory.h"

/* Norms, biases and the like stay in memory as floats, all in one buffer. This is a place in it. */
struct vector {
    uint64_t offset;
    uint32_t length; /* 0 where the model has none */
};

/* A matrix that every pass uses, cut into slabs of `slab_rows` rows. */
struct matrix {
    enum dtype type;
    uint32_t rows, columns;
    uint32_t first_slab, slab_rows;
    struct vector bias;
};

struct attention_weights {
    struct matrix query, key, value, output;
    struct vector query_norm, key_norm;
    uint64_t page_offset;
};

struct delta_weights {
    struct matrix input, decay, strength, gate, output;
    struct vector convolution, decay_bias, log_rate, norm;
    uint32_t index; /* among the recurrent layers */
};

struct mlp_weights {
    struct matrix gate, up, down;
};

/* The ranges of an expert's bundle. */
enum { EXPERT_GATE, EXPERT_UP, EXPERT_DOWN };

struct expert_weights {
    struct matrix router;
    enum dtype types[BUNDLE_RANGES];
    uint32_t group;
};

struct layer {
    struct layer_description is;
    struct vector norms[HALVES], post_norms[HALVES];
    union {
        struct attention_weights attention;
        struct delta_weights delta;
    };
    union {
        struct mlp_weights mlp;
        struct expert_weights experts;
    };
};

struct vector_source {
    struct vector vector;
    const struct tensor *tensor;
    bool add_one;
    uint32_t taps; /* if not zero, the tensor is [columns][taps] and the vector [taps][columns] */
};

struct blueprint {
    const struct catalog *catalog;
    struct description description;
    uint32_t vocabulary;
    const struct tensor *embedding;
    struct layer *layers;
    struct vector final_norm;
    struct matrix output;
    bool output_is_embedding;
    const struct tensor *rope_divisors; /* how GGUF stores Llama 3's scaling, or NULL */

    struct inventory inventory;
    struct ARRAY_OF(struct vector_source) vectors;
    uint64_t vector_bytes;
    uint64_t page_bytes[REACHES]; /* a page of keys and values spans all the layers of one reach */
    uint32_t kv_bits;
    uint64_t kv_budget; /* for all of a model's sequences together; 0 for no limit */
    uint32_t recurrent_layers;
};

/* The catalog must outlive the blueprint. */
struct blueprint *blueprint_create(const struct catalog *catalog, sl_error *error);
void blueprint_free(struct blueprint *blueprint);

/* Changes how keys and values are kept, from 16 bits and no limit. Only before the first sequence. */
bool blueprint_choose_kv(struct blueprint *blueprint, uint32_t bits, uint64_t budget, sl_error *error);

static inline struct kv_shape blueprint_kv(const struct blueprint *blueprint, uint64_t page_offset)
{
    const struct description *d = &blueprint->description;
    return (struct kv_shape){d->kv_heads, d->head_size, blueprint->kv_bits, page_offset};
}

/* One layer's share of a page. */
static inline uint64_t blueprint_share_bytes(const struct blueprint *blueprint)
{
    return blueprint->description.kv_heads * kv_head_bytes(blueprint_kv(blueprint, 0));
}
