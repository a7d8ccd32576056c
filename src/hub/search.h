/* Looking through the folders where programs keep models. Only local.c starts a search.
 *
 * What cannot be read is passed over, since most of these folders exist on no one machine. So only a lack of
 * memory fails a search. That sticks, and the steps go on without checking. */
#pragma once

#include "base/path.h"
#include "hub/local.h"

#include <limits.h>

struct search {
    const char *source, *prefix; /* of the names */
    struct finds *finds;
    const sl_observer *observer;
    sl_error *error;
    bool failed;
    bool superseded; /* what is found now is an earlier revision, and is passed over if its name is taken */
};

/* Empty if it would be too long, and so the path of nothing. */
struct path_text {
    char text[PATH_MAX];
};
__attribute__((format(printf, 1, 2))) struct path_text search_path(const char *format, ...);

/* The caller frees the names. */
struct names search_entries(struct search *search, const char *folder);

/* Returns the new one, or NULL. */
struct find *search_add(struct search *search, const char *name, const char *path, const char *problem);

/* Adds the GGUF models and checkpoints in and below a folder. They are named by their paths from there or,
 * with `as_repositories`, as org/repo[:QUANT]. */
void search_folder(struct search *search, const char *folder, bool as_repositories);

/* Adds the models of a Hugging Face cache. */
void search_cache(struct search *search, const char *root);

/* Adds the models of one of Ollama's stores. */
void search_ollama(struct search *search, const char *root);
