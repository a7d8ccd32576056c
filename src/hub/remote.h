/* The hub's protocol, for the main branch of one repository. */
#pragma once

#include "base/path.h"
#include "hub/http.h"

struct remote {
    struct http *http;
    const char *repo;
    char commit[SHA1_DIGITS + 1]; /* empty until a file has been described */
    bool moved;                   /* the failure was that the branch moved meanwhile: start over */
};

struct remote_file {
    const char *name;
    char hash[SHA256_DIGITS + 1];
    uint64_t size;
};

/* Adds the names of the files that could be part of a model. */
bool remote_list(struct remote *remote, struct names *out, sl_error *error);

bool remote_describe(struct remote *remote, const char *name, struct remote_file *out, sl_error *error);

/* Fetches the rest of a file. Of `request`, the caller sets `store`, `context`, `position` and `end`. */
bool remote_fetch(struct remote *remote, const struct remote_file *file, struct http_request *request,
                  sl_error *error);
