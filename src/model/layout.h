/* All that the headers tell of a model: its description, with every weight found, checked and listed for the
 * store. It holds no weights and needs no device, so a plan can be made from it. */
#pragma once

#include "base/arith.h"
#include "model/config.h"
#include "model/weights.h"

struct layer {
    struct layer_config config;
    struct vector norms[SUBLAYERS], post_norms[SUBLAYERS];
    union {
        struct attention_weights attention;
        struct recurrent_weights recurrent;
    };
    union {
        struct mlp_weights mlp;
        struct moe_weights moe;
    };
    struct per_layer_embed_weights per_layer;
    struct vector scale, loop_norm;
};

enum { AUX_LAYER_LIMIT = 16 };

/* The hidden states that sequences keep for a drafter. See taps.h. */
struct aux_layers {
    uint32_t count;
    /* Each is taken after so many layers. After all of them, it is taken after the final norm too. */
    uint32_t depths[AUX_LAYER_LIMIT];
    uint32_t window; /* the latest tokens that they are kept for */
};

struct model_layout {
    const struct catalog *catalog;
    struct model_config config;
    uint32_t vocab_size;
    const struct tensor *embedding;
    /* The embeddings of all layers, side by side: from a table, and from the usual embedding. */
    const struct tensor *per_layer_embedding;
    struct matrix per_layer_projection;
    struct vector per_layer_norm;
    struct layer *layers;
    struct vector final_norm;
    struct matrix output;
    bool output_is_embedding;
    const struct tensor *rope_divisors; /* how GGUF stores Llama 3's scaling, or NULL */
    bool short_rope;                    /* the context window lets LongRoPE take its short divisors */

    struct aux_layers aux_layers;
    bool for_gpu;
    struct weight_index weight_index;
    struct ARRAY_OF(struct vector_source) vectors;
    uint64_t vector_bytes;
    uint64_t page_bytes[ATTN_KINDS]; /* a page of keys and values spans all the layers of one reach */
    uint32_t kv_bits;
    uint64_t kv_budget; /* for all of a model's sequences together; 0 for no limit */
    uint32_t recurrent_layers;
};

/* The catalog must outlive the blueprint. */
struct model_layout *layout_create(const struct catalog *catalog, sl_error *error);
/* The same with larger slabs, since each transfer to a GPU has a cost of its own. */
struct model_layout *layout_create_for_gpu(const struct catalog *catalog, sl_error *error);
void layout_free(struct model_layout *layout);

/* For a blueprint that is put together elsewhere: binds the binder's layer. */
struct binder;
void layout_bind_layer(struct binder *binder);

/* Changes how keys and values are kept, from 16 bits and no limit. Only before the first sequence. */
bool layout_choose_kv(struct model_layout *layout, uint32_t bits, uint64_t budget, sl_error *error);

/* The context window starts as the longest that the model allows. Only before model_open. */
void layout_choose_window(struct model_layout *layout, uint32_t tokens);

static inline struct kv_shape layout_kv(const struct model_layout *layout, enum attn_kind attn_kind,
                                        uint64_t page_offset)
{
    const struct model_config *cfg = &layout->config;
    return (struct kv_shape){kv_heads_of(cfg, attn_kind), head_dim_of(cfg, attn_kind), layout->kv_bits,
                             page_offset, cfg->kv_lora_rank != 0};
}

/* One layer's share of a page. */
static inline uint64_t layout_layer_page_bytes(const struct model_layout *layout, enum attn_kind attn_kind)
{
    struct kv_shape kv = layout_kv(layout, attn_kind, 0);
    return kv.heads * kv_head_bytes(kv);
}

/* The spill file is read in pieces of one size, which hold a share of either reach. */
static inline uint64_t layout_piece_bytes(const struct model_layout *layout)
{
    return MAX(layout_layer_page_bytes(layout, ATTN_FULL), layout_layer_page_bytes(layout, ATTN_SLIDING));
}
