/* The drafter heads that are published for well-known models. */
#pragma once

#include "sluice.h"

struct published_head {
    const char *target, *mode, *repo;
};

/* The heads for the model at `path`, best first, going by its name; NULL past the last. Start with `after`
 * NULL. */
const struct published_head *heads_next(const char *path, const struct published_head *after);

/* The bytes to download, or 0 if the hub has not told. It asks briefly, and remembers the answer. */
uint64_t heads_size(const struct published_head *head);
