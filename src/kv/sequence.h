/* What a model remembers of one text: pages of keys and values, and recurrent state.
 *
 * Attention, windows and recurrences all keep one contract. A pass adds tentative rows, which form a tree
 * under the committed text and are numbered from zero in the order that they ran. Further passes may add
 * more. Committing one row makes its path part of the text and forgets all the others. Until then, the
 * committed state is never written to, so a pass that fails or is cancelled loses nothing. */
#pragma once

#include "kv/page.h"

/* As a parent, or as the row to commit: the end of the committed text. */
enum { COMMITTED = -1 };

struct tentative_row {
    int32_t parent;
    uint32_t position;
};

struct page_entry {
    struct page *page;
    uint64_t spill_offset; /* in the spill file */
};

/* See taps.h. */
struct aux_hidden {
    bool on;
    uint32_t first;                       /* the first position that has them */
    struct ARRAY_OF(struct page *) pages; /* NULL below that */
};

struct sequence {
    struct model *model;
    struct sequence *next; /* in the model's list */
    uint32_t length;       /* committed */
    /* Tentative row i keeps its keys and values in slot length + i. */
    struct ARRAY_OF(struct tentative_row) tentative;
    /* A window has passed the pages below `first_page`, and those from there to `first_resident` are in the
     * spill file. Both kinds are NULL here, and in their places. */
    struct ARRAY_OF(buffer *) pages[ATTN_KINDS];
    struct ARRAY_OF(struct page_entry) entries[ATTN_KINDS];
    size_t first_page[ATTN_KINDS], first_resident[ATTN_KINDS];

    /* A recurrence cannot be undone. `working` is the state after one tentative row, and that after another
     * is made again from `committed` and the log of the first `draft_limit` rows' inputs. */
    buffer *committed, *working, *log;
    int32_t working_after; /* COMMITTED when it holds nothing */
    uint32_t draft_limit;

    struct aux_hidden aux;
    uint32_t floor, horizon; /* for a drafter's sequence: see struct span */
};

/* While there are more than `draft_limit` tentative rows, they must be one chain, committed whole or not at
 * all. That spares a prefill the log. */
struct sequence *sequence_create(struct model *model, uint32_t draft_limit, sl_error *error);
void sequence_free(struct sequence *sequence);

/* Forgets the tentative rows, and gives back all that was held for drafts: from now on the limit is zero. */
void sequence_stop_drafting(struct sequence *sequence);

/* The most that a sequence charges to the ledger on its way to `tokens`, in passes of up to `pass_rows`. */
uint64_t sequence_bytes(const struct model_layout *layout, uint64_t tokens, uint32_t pass_rows,
                        uint32_t draft_limit);

/* Adds a tentative row, with a slot for it. */
bool sequence_add(struct sequence *sequence, int32_t parent, sl_error *error);

/* Forgets the tentative rows from `count` on. */
void sequence_truncate(struct sequence *sequence, size_t count);

/* It reads no weights. If it fails, nothing has changed. */
bool sequence_commit(struct sequence *sequence, int32_t last, sl_error *error);

/* The tentative rows from the first down to `last`; none for COMMITTED. */
static inline uint32_t sequence_depth(const struct sequence *sequence, int32_t last)
{
    return last == COMMITTED ? 0 : sequence->tentative.items[last].position + 1 - sequence->length;
}

/* Writes out those rows' numbers, plus `offset`. */
void sequence_path(const struct sequence *sequence, int32_t last, uint32_t offset, uint32_t *path);

/* The most tentative rows that may branch. */
enum { DRAFT_LIMIT = 1024 };
