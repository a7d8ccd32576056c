/* Where the pages of a model's sequences are. When a new page would pass the KV budget, the oldest one that
 * is full and committed goes to the spill file. Such a page never changes, so it is written once. */
#pragma once

#include "kv/sequence.h"

/* Makes room in the KV budget for one more page. */
bool paging_make_room(struct model *model, enum attn_kind attn_kind, sl_error *error);

/* Takes over a hold on the sequence's next page, even if it fails. NULL is one that a window has passed. */
bool paging_append(struct sequence *sequence, enum attn_kind attn_kind, struct page *page, sl_error *error);

/* NULL unless it is in memory. */
static inline struct page *paging_page(const struct sequence *sequence, enum attn_kind attn_kind,
                                       size_t index)
{
    return index < sequence->entries[attn_kind].count ? sequence->entries[attn_kind].items[index].page : NULL;
}

/* The first page that a window still sees, after `length` tokens. */
static inline size_t paging_first_seen(const struct model_layout *layout, size_t length)
{
    return saturating_sub(length + 1, layout->config.window) / PAGE_TOKENS;
}

/* Makes sure that `slot`, which is at most one past the last so far, has a page. */
bool paging_ensure(struct sequence *sequence, enum attn_kind attn_kind, size_t slot, sl_error *error);

/* Forgets the pages below page `end`. */
void paging_release(struct sequence *sequence, enum attn_kind attn_kind, size_t end);

/* Forgets the pages past the one for the next token, which only tentative rows have used. */
void paging_trim(struct sequence *sequence, enum attn_kind attn_kind);

/* These three are for one sequence on its way to `tokens`, with up to `rows` tentative at a time. */

/* The most that its pages and their spilling charge to the ledger. */
uint64_t paging_bytes(const struct model_layout *layout, uint64_t tokens, uint32_t rows);

/* The least KV budget that works. */
uint64_t paging_smallest_budget(const struct model_layout *layout, uint64_t tokens, uint32_t rows);

/* How much less it would charge with the fewest bits, or with the least KV budget. */
uint64_t paging_most_saved(const struct model_layout *layout, uint64_t tokens, uint32_t rows);

/* The part of the KV budget that brings spilled pages back. */
uint64_t paging_ring_bytes(const struct model_layout *layout);
