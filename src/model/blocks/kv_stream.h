/* Attention over the pages that are on disk. A pass needs them layer by layer, then sequence by sequence,
 * then oldest first, and they are asked for in that order as far ahead as the spill's ring allows. So each is
 * read once a pass, and the next layer's arrive while this one computes. */
#pragma once

#include "model/blocks/block.h"

/* Whether a run is the first in the pass of its sequence. Sequences take their turns in that order. */
bool run_is_first(const struct pass *pass, uint32_t run);

/* Brings the spilled pages into the carry, and notes that in the attention's own `spans`. A pass calls it
 * for each attention layer in turn. */
bool kv_stream_attend(struct pass *pass, const struct layer *layer, const struct attention *attention,
                      struct attn_span *spans);
