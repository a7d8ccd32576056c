/* The environment variables that the Hugging Face tools share, read as those tools read them. */
#pragma once

#include "base/file.h"

#define NO_HOME "HOME is not set, so the cache has no place; set HF_HOME"

struct hf_environment {
    struct path_text endpoint; /* with no slash at its end */
    struct path_text cache, token_path;
    struct path_text header_cache;          /* Sluice's folder among the tools' assets */
    const char *token;                      /* HF_TOKEN, or NULL */
    const char *certificates;               /* a bundle, or NULL for the system's */
    const char *certificate_folder;         /* or NULL */
    double metadata_seconds, stall_seconds; /* timeouts for a metadata request and a stalled download */
    bool offline;
};

/* Returns the value of `name`, or else that of `other`, which may be NULL. An empty variable counts as unset.
 */
const char *environment_variable(const char *name, const char *other);

/* Expands a leading "~/", since container and service files set variables without a shell to do it. If HOME
 * is not set, the path stays as it is. */
struct path_text environment_expand(const char *path);

bool environment_read(struct hf_environment *environment, sl_error *error);

/* Appends HF_TOKEN, or else the token that `hf auth login` saved. Appends nothing if there is neither, or if
 * HF_HUB_DISABLE_IMPLICIT_TOKEN is set. */
bool environment_token(const struct hf_environment *environment, struct string *out, sl_error *error);
