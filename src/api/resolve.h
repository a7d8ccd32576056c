/* From a model's name to its files, with no download of weights that could not be used. */
#pragma once

#include "format/catalog.h"

enum want {
    WANT_MODEL,
    WANT_DRAFTER, /* a model or a trained head */
    WANT_NEWEST,  /* either, at the hub's newest revision */
};

/* For a caller that has a budget to keep. `lend` is asked for up to `bytes` and returns how many it grants.
 * It is later called with zero to take them back, and not at all unless a download is due. */
struct lender {
    void *context;
    uint64_t (*lend)(void *context, uint64_t bytes);
};

/* Finds a model, or downloads it once its headers and tokenizer show that it can run. Returns its path, for
 * the caller to free. */
char *api_fetch(const char *name, enum want want, const sl_observer *observer, sl_error *error);

/* The same, but it returns the model's address: a name that opens with no network, and is equal for all names
 * of one model. That is its path, except that an Ollama model is more than its file. `lender` may be NULL. */
char *api_resolve(const char *name, enum want want, const struct lender *lender, const sl_observer *observer,
                  sl_error *error);

/* The next two are for names that anyone may send or see. They never take or give a path, use no network, and
 * load no tokenizer. They read one model's headers at a time, within `room` bytes, and assume that a model
 * whose headers need more can run. */

/* Calls `visit` with the name of each model on this machine that can run. */
bool api_local_names(uint64_t room, void (*visit)(void *context, const char *name), void *context,
                     sl_error *error);

/* Sets *address, for the caller to free, or to NULL if no model on this machine has the name. It fails for a
 * model that cannot run. With a `room` of zero it reads no headers. */
bool api_resolve_local(const char *name, uint64_t room, char **address, sl_error *error);

/* The headers of a model, and of one on the hub no more than those. `room` is as for catalog_peek. *path is
 * what messages call the model, and is for the caller to free even after a failure. */
struct catalog *api_peek(const char *name, uint64_t room, const sl_observer *observer, char **path,
                         sl_error *error);

/* The catalog of a model at the `path` that the hub gave for `name`, with its Modelfile if it has one. */
struct catalog *api_catalog(const char *name, const char *path, struct headers *headers, uint64_t room,
                            sl_error *error);

/* Refuses a trained head where a model is wanted. */
bool api_refuse_head(const struct catalog *head, sl_error *error);

/* A little more than a tokenizer takes for each token, once loaded and while loading. */
enum { TOKEN_BYTES = 64, TOKEN_LOAD_BYTES = 192 };
