/* The pieces of a sequence's memory. A page's committed slots never change, so several sequences and a cache
 * may hold one page. */
#pragma once

#include "model/model.h"

/* The first kinds are the reaches, and hold keys and values. The next is a copy of all recurrent state, and
 * the last has hidden states for a drafter. */
enum { PAGE_STATE = ATTN_KINDS, PAGE_AUX_HIDDEN, PAGE_KINDS };

struct page {
    buffer *data;
    uint32_t holders;
    unsigned kind;
};

/* Zero for a kind that the model lacks. */
uint64_t page_bytes(const struct model_layout *layout, unsigned kind);

/* It has one holder. Keys and values must fit the KV budget: see paging_make_room. */
struct page *page_create(struct model *model, unsigned kind, sl_error *error);

static inline struct page *page_hold(struct page *page)
{
    page->holders++;
    return page;
}

/* `page` may be NULL. */
void page_release(struct model *model, struct page *page);
