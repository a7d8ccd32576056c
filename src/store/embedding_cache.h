/* The tables that snippets come from, in pinned memory. A GPU would spend a tenth of a token waiting for the
 * disk to give it one row. They are read a piece at a time, as they are needed. */
#pragma once

#include "store/pinned.h"

struct embedding_cache {
    const struct weight_index *weight_index;
    struct source *disk;
    struct pinned memory;
    bool *loaded; /* for each piece */
};

/* The memory that holds all the tables. */
uint64_t embedding_cache_bytes(const struct weight_index *weight_index);

/* It starts with no memory. */
bool embedding_cache_init(struct embedding_cache *embeddings, const struct weight_index *weight_index,
                          struct source *disk, struct copy_queue *copies, struct ledger *ledger,
                          sl_error *error);
void embedding_cache_free(struct embedding_cache *embeddings);

/* To nothing or to embedding_cache_bytes, as pinned_resize. */
void embedding_cache_resize(struct embedding_cache *embeddings, uint64_t size);

/* Sends a snippet over the link. False, with nothing sent, if it is of no table or cannot be read. */
bool embedding_cache_send(struct embedding_cache *embeddings, struct io_item embedding_row, buffer *to);
