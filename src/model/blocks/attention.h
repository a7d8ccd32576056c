/* What latent attention and trained drafters use of the usual kind. */
#pragma once

#include "model/blocks/block.h"

struct attention_scratch {
    struct rows softmax_state;
    struct attn_span *spans;
};

struct attention_scratch attention_scratch(struct pass *pass, const struct layer *layer);

/* What the device is told of a layer's attention in this pass. */
struct attention attention_plan(struct pass *pass, const struct layer *layer,
                                struct attention_scratch scratch, struct rows queries, struct rows output);

/* Caches the keys and values of `normed`, and attends to nothing. It leaves its scratch taken. */
bool attention_store_kv(struct pass *pass, const struct layer *layer);

/* The part of count_work that is the same for all attention: the scores and the sum of values. */
void attention_count_columns(const struct layer *layer, struct model_work *work);
