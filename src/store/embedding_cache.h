/* The tables that snippets come from, in pinned memory. A GPU would spend a tenth of a token waiting for the
 * disk to give it one row. They are read a piece at a time, as they are needed. */
#pragma once

#include "store/pinned.h"

struct mirror {
    const struct inventory *inventory;
    struct source *disk;
    struct pinned memory;
    bool *loaded; /* for each piece */
};

/* The memory that holds all the tables. */
uint64_t mirror_bytes(const struct inventory *inventory);

/* It starts with no memory. */
bool mirror_init(struct mirror *mirror, const struct inventory *inventory, struct source *disk,
                 struct link *link, struct ledger *ledger, sl_error *error);
void mirror_free(struct mirror *mirror);

/* To nothing or to mirror_bytes, as pinned_resize. */
void mirror_resize(struct mirror *mirror, uint64_t size);

/* Sends a snippet over the link. False, with nothing sent, if it is of no table or cannot be read. */
bool mirror_send(struct mirror *mirror, struct item snippet, buffer *to);
