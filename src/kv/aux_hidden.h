/* Taps: the hidden states of a sequence's latest tokens at some layers, which trained drafters read.
 *
 * They belong to the target's sequence and not to the drafter, so they are tentative and committed with its
 * rows, and the prefix cache keeps them. So a drafter can wake at any time without the target running again.
 * A slot has a token's taps side by side in BF16, which is what drafters are trained on. */
#pragma once

#include "kv/sequence.h"

/* The most that they charge to the ledger on the way to `tokens`, with up to `rows` tentative at a time. */
uint64_t aux_hidden_bytes(const struct kv_layout *layout, uint64_t tokens, uint32_t rows);

/* The first position that a drafter may read. */
uint32_t aux_hidden_floor(const struct sequence *sequence);

/* Decodes those of the committed positions from `first` on. */
void aux_hidden_read(const struct sequence *sequence, uint32_t first, struct rows output);

/* Gives them back, and takes no more. */
void aux_hidden_stop(struct sequence *sequence);

/* For the pass and the sequence */

/* Makes sure that `slot`, which is at most one past the last so far, has a page. */
bool aux_hidden_ensure(struct sequence *sequence, size_t slot, sl_error *error);

/* Keeps a tentative row's hidden state, which is the `index`th of those in its slot. */
void aux_hidden_write(const struct sequence *sequence, uint32_t row, uint32_t index, struct rows hidden);

/* Call it while the path down to `last` is still tentative. */
void aux_hidden_commit(struct sequence *sequence, int32_t last);

/* For the prefix cache */

/* NULL unless it has the page from its start. */
struct page *aux_hidden_page(const struct sequence *sequence, size_t index);

/* Starts with none for the sequence's committed text. Then the pages come back from the last to the first. */
bool aux_hidden_resume(struct sequence *sequence, sl_error *error);
bool aux_hidden_wants_earlier(const struct sequence *sequence);
void aux_hidden_prepend(struct sequence *sequence, struct page *page);
