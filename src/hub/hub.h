/* Turns a model's name into local files. A name is a path, a model that a program keeps on this machine (see
 * local.h), or org/repo[:QUANT] on the Hugging Face hub, which is downloaded into the Hugging Face cache.
 *
 * Any thread may call these functions. Those that use the network block until they are done. */
#pragma once

#include "sluice.h"

enum hub_flags {
    HUB_CACHE_FIRST = 0, /* use the network only if the cache lacks the model */
    HUB_REFRESH = 1,     /* ask the hub for the newest revision */
    HUB_CACHE_ONLY = 2,  /* never use the network */
    HUB_MAYBE_HEAD = 4,  /* a cached checkpoint is complete without a tokenizer, as a drafter head is */
    HUB_NO_PATH = 8,     /* do not try the name as a path */
};

/* Returns the path of a GGUF file or a checkpoint folder, for the caller to free. Symbolic links are left
 * unresolved, so that the other shards are found beside the first. */
char *hub_resolve(const char *name, unsigned flags, const sl_observer *observer, sl_error *error);

/* Whether the name has the form org/repo[:QUANT], and no file has that path. */
bool hub_is_repository(const char *name);

/* Replaces a model's path with its name in an error's message. An I/O error keeps the path. */
void hub_name_in_error(sl_error *error, const char *path, const char *name);

/* The headers of a model on the hub, fetched without its weights so that it can be checked or planned first.
 *
 * They are kept in the Hugging Face assets folder, in the layout of the cache. A checkpoint's small files are
 * complete there. Each weight file has only its start, which grows by range requests as it is read. */
struct hub_headers;

/* Like hub_resolve, but where that would download the model, this fetches only the headers, and sets *headers
 * for the caller to close. Otherwise *headers is NULL. The observer must outlive the headers. With `headers`
 * NULL, it is hub_resolve. */
char *hub_peek(const char *name, unsigned flags, const sl_observer *observer, struct hub_headers **headers,
               sl_error *error);

/* The start of a file has no hash to verify it, so if the headers did not parse, set `keep` to false to
 * delete them. In this function and the next three, `headers` may be NULL. */
void headers_close(struct hub_headers *headers, bool keep);

/* Replaces the headers' folder with the repository's name in an error's message. */
void headers_name_in_error(const struct hub_headers *headers, sl_error *error);

/* Returns the size on the hub of the weight file at `path`, or `size` for any other file. */
uint64_t headers_full_size(const struct hub_headers *headers, const char *path, uint64_t size);

/* Fetches the weight file at `path` up to byte `end` at least, or to its end. Ignores any other file. */
bool headers_extend(struct hub_headers *headers, const char *path, uint64_t end, sl_error *error);

/* A drafter head that is published for a well-known model. heads.def lists them. */
struct published_head {
    const char *target, *mode, *repo;
};

/* Iterates over the heads for the model at `path`, best first, going by the model's name. Start with `after`
 * NULL. Returns NULL after the last. */
const struct published_head *heads_next(const char *path, const struct published_head *after);
