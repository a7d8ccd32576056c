/* Turns a model's name into local files: a path as given, the Hugging Face cache, or a download into it. */
#pragma once

#include "sluice.h"

enum hub_mode {
    HUB_CACHE_FIRST, /* touch the network only when the cache lacks the model */
    HUB_REFRESH,     /* ask the hub for the newest revision */
};

/* Returns the path of a GGUF file or a checkpoint folder, for the caller to free. Symbolic links are left
 * unresolved, so that sibling shards are found beside it. */
char *hub_resolve(const char *name, enum hub_mode mode, const sl_observer *observer, sl_error *error);
