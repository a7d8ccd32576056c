/* The models that are on this machine already, wherever the usual programs keep them, and their names. */
#pragma once

#include "base/array.h"

struct find {
    const char *source;
    char *name, *path;
    const char *problem; /* that shows before the model is opened, or NULL */
};

struct finds ARRAY_OF(struct find);

/* Fills in a zeroed list, place by place. Free it after a failure too. No two have the same name. */
bool local_list(struct finds *out, const sl_observer *observer, sl_error *error);
void local_free(struct finds *finds);

/* Sets *path, for the caller to free, to that of the model with this name outside the Hugging Face cache, or
 * to NULL. A name that starts with a program's prefix is an error unless that program has the model. */
bool local_find(const char *name, char **path, sl_error *error);
