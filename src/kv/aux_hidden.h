/* Taps: the hidden states of a sequence's latest tokens at some layers, which trained drafters read.
 *
 * They belong to the target's sequence and not to the drafter, so they are tentative and committed with its
 * rows, and the prefix cache keeps them. So a drafter can wake at any time without the target running again.
 * A slot has a token's taps side by side in BF16, which is what drafters are trained on. */
#pragma once

#include "model/blocks/block.h"

static inline uint32_t aux_hidden_width(const struct model_layout *layout)
{
    return layout->aux_layers.count * layout->config.hidden_size;
}

static inline uint64_t aux_hidden_slot_bytes(const struct model_layout *layout)
{
    return dtype_bytes(DTYPE_BF16, aux_hidden_width(layout));
}

/* The most that they charge to the ledger on the way to `tokens`, with up to `rows` tentative at a time. */
uint64_t aux_hidden_bytes(const struct model_layout *layout, uint64_t tokens, uint32_t rows);

/* The first position that a drafter may read. */
uint32_t aux_hidden_floor(const struct sequence *sequence);

/* Decodes those of the committed positions from `first` on. */
void aux_hidden_read(const struct sequence *sequence, uint32_t first, struct rows output);

/* Gives them back, and takes no more. */
void aux_hidden_stop(struct sequence *sequence);

/* For the pass and the sequence */

/* Makes sure that `slot`, which is at most one past the last so far, has a page. */
bool aux_hidden_ensure(struct sequence *sequence, size_t slot, sl_error *error);

/* Keeps the pass's hidden states, if they are tapped after so many layers. */
void aux_hidden_capture(struct pass *pass, uint32_t depth, struct rows hidden);

/* Whether all of the pass's rows must go on to the final norm. */
bool aux_hidden_needs_final(const struct pass *pass);

/* Call it while the path down to `last` is still tentative. */
void aux_hidden_commit(struct sequence *sequence, int32_t last);

/* For the prefix cache */

/* NULL unless it has the page from its start. */
struct page *aux_hidden_page(const struct sequence *sequence, size_t index);

/* Starts with none for the sequence's committed text. Then the pages come back from the last to the first. */
bool aux_hidden_resume(struct sequence *sequence, sl_error *error);
bool aux_hidden_wants_earlier(const struct sequence *sequence);
void aux_hidden_prepend(struct sequence *sequence, struct page *page);
