/* The models that are on this machine already, wherever the usual programs keep them, and their names. */
#pragma once

#include "base/array.h"

struct find {
    const char *source;
    char *name, *path;
    char *manifest;      /* the path of an Ollama model's, or NULL */
    const char *problem; /* that shows before the model is opened, or NULL */
};

void find_free(struct find *find);

/* Whether its name was taken. */
bool find_goes_by_path(const struct find *find);

struct finds ARRAY_OF(struct find);

/* Fills in a zeroed list, place by place. Free it after a failure too. No two have the same name. */
bool local_list(struct finds *out, const sl_observer *observer, sl_error *error);
void local_free(struct finds *finds);

/* Sets *path, for the caller to free, to that of the model with this name outside the Hugging Face cache, or
 * to NULL. A name that starts with a program's prefix is an error unless that program has the model. */
bool local_find(const char *name, char **path, sl_error *error);

/* Fills in a zeroed one if the name is an Ollama model's. The caller frees it. */
bool local_find_ollama(const char *name, struct find *out, sl_error *error);
