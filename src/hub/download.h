/* Bringing files from the hub into a snapshot. A file appears there only once it is whole and its hash is
 * right; until then its bytes wait under another name, for a later run to resume. */
#pragma once

#include "hub/cache.h"
#include "hub/remote.h"

/* Asks the hub about the `wanted` files of its `listing`, and turns the cache to their commit. The caller
 * frees the result, which has an item for each. */
struct remote_file *download_describe(struct remote *remote, struct cache *cache, const struct names *listing,
                                      const struct names *wanted, sl_error *error);

/* Does that, and fetches them. It skips those that the cache has, and refuses at the start if the rest would
 * not fit the disk. */
bool download_files(struct remote *remote, struct cache *cache, const struct names *listing,
                    const struct names *wanted, const sl_observer *observer, sl_error *error);
