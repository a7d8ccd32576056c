/* The environment variables that the Hugging Face tools share, read the way they read them. */
#pragma once

#include "base/array.h"

struct environment {
    char *endpoint; /* with no slash at its end */
    char *cache, *assets;
    char *token_path;
    const char *token;                      /* HF_TOKEN, or NULL */
    const char *certificates;               /* a bundle, or NULL for the system's */
    const char *certificate_folder;         /* or NULL */
    double metadata_seconds, stall_seconds; /* how long the hub may be silent */
    bool offline;
};

/* The first of two variables that is set and not empty, or NULL. `other` may be NULL. */
const char *environment_variable(const char *name, const char *other);

/* Fills in a zeroed one. Free it after a failure too. */
bool environment_read(struct environment *environment, sl_error *error);
void environment_free(struct environment *environment);

/* Appends HF_TOKEN, or else the token that `hf auth login` saved. There may be neither, or the user may have
 * asked that none be sent. */
bool environment_token(const struct environment *environment, struct string *out, sl_error *error);
