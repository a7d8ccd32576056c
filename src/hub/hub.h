/* Turns a model's name into local files: a path as given, a model that is on this machine, or a download into
 * the Hugging Face cache. */
#pragma once

#include "sluice.h"

enum hub_flags {
    HUB_CACHE_FIRST = 0, /* touch the network only when the cache lacks the model */
    HUB_REFRESH = 1,     /* ask the hub for the newest revision */
    HUB_CACHE_ONLY = 2,
    HUB_MAYBE_HEAD = 4, /* a checkpoint in the cache is whole without a tokenizer */
    HUB_NO_PATH = 8,    /* the name is not looked for among the files */
};

/* Returns the path of a GGUF file or a checkpoint folder, for the caller to free. Symbolic links are left
 * unresolved, so that sibling shards are found beside it. */
char *hub_resolve(const char *name, unsigned flags, const sl_observer *observer, sl_error *error);

/* The same, but of a model that would be downloaded it fetches the headers, and sets *headers for the caller
 * to close. */
struct headers;
char *hub_peek(const char *name, unsigned flags, const sl_observer *observer, struct headers **headers,
               sl_error *error);

/* Whether the name is org/repo[:QUANT], and no file's. */
bool hub_is_repository(const char *name);

/* Puts a model's name in place of its path in a message, unless that is about the disk. */
void hub_retell(sl_error *error, const char *path, const char *name);

/* What a download of the repository would take; 0 if the hub does not tell. */
uint64_t hub_size(const char *repo, const sl_observer *observer);
