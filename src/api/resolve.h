/* From a model's name to its files. Weights are not downloaded unless their headers show that they can run.
 */
#pragma once

#include "sluice_discovery.h"

struct catalog;
struct hub_headers;

enum want {
    WANT_MODEL,
    WANT_DRAFTER, /* a model or a trained head */
    WANT_NEWEST,  /* either, at the hub's newest revision */
};

/* Memory for checking a model's headers before its download, from a caller that has a budget to keep.
 * `resize` is asked for up to `bytes`, returns how many it grants, and is later called with zero. */
struct header_memory {
    void *context;
    uint64_t (*resize)(void *context, uint64_t bytes);
};

/* Finds a model, or downloads it once its headers and tokenizer show that it can run. Returns its path, for
 * the caller to free. `memory` may be NULL. */
char *api_fetch(const char *name, enum want want, const struct header_memory *memory,
                const sl_observer *observer, sl_error *error);

/* Like api_fetch, but returns the model's address: a name that opens with no network, and is equal for all
 * names of one model. That is its path, unless it is an Ollama model, which is more than its weight file. */
char *api_resolve(const char *name, enum want want, const struct header_memory *memory,
                  const sl_observer *observer, sl_error *error);

/* A model's catalog. Of a model on the hub it fetches only the headers. `room` is as for catalog_peek. *path
 * is what messages call the model, and is for the caller to free even after a failure. */
struct catalog *api_peek(const char *name, uint64_t room, const sl_observer *observer, char **path,
                         sl_error *error);

/* The catalog of a model at the `path` that the hub gave for `name`, with its Modelfile if it has one. */
struct catalog *api_catalog(const char *name, const char *path, struct hub_headers *headers, uint64_t room,
                            sl_error *error);

/* Refuses a trained head where a model is wanted. */
bool api_refuse_head(const struct catalog *head, sl_error *error);

/* Whether this speculation mode would download the head that is published for the model at `path`. */
bool api_mode_downloads_head(const char *path, const char *mode);

/* The size of an open model's weight files, and the longest context that it was made for. */
uint64_t api_model_bytes(const sl_model *model);
bool api_model_context_limit(const sl_model *model, uint32_t *limit, sl_error *error);

/* Whether speeds are too old to stand for the machine. */
bool api_speeds_expired(const sl_speeds *speeds);

/* A little more than a tokenizer takes for each token, once loaded and while loading. */
enum { TOKEN_BYTES = 64, TOKEN_LOAD_BYTES = 192 };

/* listing.c: names that any client of a server may send or see. These functions never try a name as a path,
 * use no network, and load no tokenizer. Those with a `room` read one model's headers at a time within so
 * many bytes, and assume that a model whose headers need more can run. */

/* Calls `visit` with the name of each model on this machine that can run. */
bool api_local_names(uint64_t room, void (*visit)(void *context, const char *name), void *context,
                     sl_error *error);

enum { SHORT_NAME_BYTES = 256 };

/* Writes a model's name or path without its folders, its organization and ".gguf". */
void api_short_name(const char *name, char *out, size_t size);

/* Each sets *address, for the caller to free, or to NULL if no model has the name. api_find_local takes any
 * name of a model, its short name too. api_find_listed takes only the name that sl_models lists. */
bool api_find_local(const char *name, char **address, sl_error *error);
bool api_find_listed(const char *name, char **address, sl_error *error);

/* Fails if the name is that of a local model that cannot run. */
bool api_check_local(const char *name, uint64_t room, sl_error *error);

/* Takes over the path that the hub gave for a name, which may be NULL, and returns the model's address. */
char *api_address_of(const char *name, char *path, sl_error *error);
