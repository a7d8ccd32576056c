/* The parts of attention.c that MLA and trained drafters use too. */
#pragma once

#include "model/blocks/block.h"

/* The device's description of a layer's attention in this pass, with scratch of its own. The caller sets the
 * queries and the output. A pass that is only measured may call it. */
struct attention attention_prepare(struct pass *pass, const struct layer *layer);

/* output = softmax(scale * queries @ keys^T) @ values over the KV cache, its spilled pages included. The
 * pass's own keys and values must be stored first. A pass calls it for each attention layer, in order. */
bool attention_attend(struct pass *pass, const struct layer *layer, const struct attention *attention);

/* Computes and stores the keys and values of `normed`, without attending. It leaves its scratch taken. */
bool attention_store_kv(struct pass *pass, const struct layer *layer);
