/* Bringing files from the hub into a snapshot. A file appears there only once it is whole and its hash is
 * right; until then its bytes wait under another name, for a later run to resume. */
#pragma once

#include "hub/cache.h"
#include "hub/remote.h"

/* Skips the files that the cache has, and refuses at the start if the rest would not fit the disk. */
bool download_files(struct remote *remote, const struct cache *cache, const struct remote_file *files,
                    size_t count, const sl_observer *observer, sl_error *error);
