/* Auxiliary hidden states: those of a sequence's latest tokens at a few layers, which trained heads such as
 * EAGLE-3 read.
 *
 * They belong to the target's sequence and not to the head. So they are tentative and committed with its
 * rows, the prefix cache keeps them, and a head can start at any time without the target running again. A
 * token's slot is [aux layers, hidden_size] in BF16, the type that heads are trained on. */
#pragma once

#include "kv/sequence.h"

/* The most that they charge to the ledger on the way to `tokens`, with up to `rows` tentative at a time. */
uint64_t aux_hidden_bytes(const struct kv_layout *layout, uint64_t tokens, uint32_t rows);

/* The first position that a head may read. */
uint32_t aux_hidden_floor(const struct sequence *sequence);

/* Fills each row of `output` with a committed position's slot, from position `first` on. */
void aux_hidden_read(const struct sequence *sequence, uint32_t first, struct rows output);

/* Frees the sequence's hidden states, and keeps none from now on. */
void aux_hidden_stop(struct sequence *sequence);

/* For the pass and the sequence */

/* Makes sure that `slot`, which is at most one past the last so far, has a page. */
bool aux_hidden_ensure(struct sequence *sequence, size_t slot, sl_error *error);

/* Stores a tentative row's hidden state at aux layer number `index`. */
void aux_hidden_write(const struct sequence *sequence, uint32_t row, uint32_t index, struct rows hidden);

/* For a sequence that keeps hidden states: these copy one slot, and free the pages below the window. */
void aux_hidden_move(const struct sequence *sequence, uint32_t to, uint32_t from);
void aux_hidden_slide(struct sequence *sequence);

/* For the prefix cache */

/* NULL unless the sequence has this page's hidden states from its first token on. */
struct page *aux_hidden_page(const struct sequence *sequence, size_t index);

/* A resumed sequence starts with no hidden states. The cache then prepends pages while earlier ones are
 * wanted. */
bool aux_hidden_resume(struct sequence *sequence, sl_error *error);
bool aux_hidden_wants_earlier(const struct sequence *sequence);
void aux_hidden_prepend(struct sequence *sequence, struct page *page);
