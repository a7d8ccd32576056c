/* All that the headers tell of a model: its description, with every weight found, checked and listed for the
 * store. It holds no weights and needs no device, so a plan can be made from it. */
#pragma once

#include "base/arith.h"
#include "model/config.h"
#include "model/weights.h"

struct layer {
    struct layer_description is;
    struct vector norms[HALVES], post_norms[HALVES];
    union {
        struct attention_weights attention;
        struct recurrent_weights recurrent;
    };
    union {
        struct mlp_weights mlp;
        struct expert_weights experts;
    };
    struct input_weights input;
    struct vector scale, loop_norm;
};

enum { TAP_LIMIT = 16 };

/* The hidden states that sequences keep for a drafter. See taps.h. */
struct tapping {
    uint32_t count;
    /* Each is taken after so many layers. After all of them, it is taken after the final norm too. */
    uint32_t depths[TAP_LIMIT];
    uint32_t window; /* the latest tokens that they are kept for */
};

struct blueprint {
    const struct catalog *catalog;
    struct description description;
    uint32_t vocabulary;
    const struct tensor *embedding;
    /* The embeddings of all layers, side by side: from a table, and from the usual embedding. */
    const struct tensor *inputs_embedding;
    struct matrix inputs_projection;
    struct vector inputs_norm;
    struct layer *layers;
    struct vector final_norm;
    struct matrix output;
    bool output_is_embedding;
    const struct tensor *rope_divisors; /* how GGUF stores Llama 3's scaling, or NULL */
    bool short_rope;                    /* the context window lets LongRoPE take its short divisors */

    struct tapping tapping;
    bool for_gpu;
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
/* The same with larger slabs, since each transfer to a GPU has a cost of its own. */
struct blueprint *blueprint_create_for_gpu(const struct catalog *catalog, sl_error *error);
void blueprint_free(struct blueprint *blueprint);

/* For a blueprint that is put together elsewhere: binds the binder's layer. */
struct binder;
void blueprint_bind_layer(struct binder *binder);

/* Changes how keys and values are kept, from 16 bits and no limit. Only before the first sequence. */
bool blueprint_choose_kv(struct blueprint *blueprint, uint32_t bits, uint64_t budget, sl_error *error);

/* The context window starts as the longest that the model allows. Only before model_open. */
void blueprint_choose_window(struct blueprint *blueprint, uint32_t tokens);

static inline struct kv_shape blueprint_kv(const struct blueprint *blueprint, enum reach reach,
                                           uint64_t page_offset)
{
    const struct description *d = &blueprint->description;
    return (struct kv_shape){kv_heads_of(d, reach), head_size_of(d, reach), blueprint->kv_bits, page_offset,
                             d->latent_width != 0};
}

/* One layer's share of a page. */
static inline uint64_t blueprint_share_bytes(const struct blueprint *blueprint, enum reach reach)
{
    struct kv_shape kv = blueprint_kv(blueprint, reach, 0);
    return kv.heads * kv_head_bytes(kv);
}

/* The spill file is read in pieces of one size, which hold a share of either reach. */
static inline uint64_t blueprint_piece_bytes(const struct blueprint *blueprint)
{
    return MAX(blueprint_share_bytes(blueprint, REACH_ALL), blueprint_share_bytes(blueprint, REACH_WINDOW));
}
