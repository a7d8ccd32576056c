/* An error on its way to a client. */
#pragma once

#include "base/error.h"

enum http_status {
    HTTP_OK = 200,
    HTTP_BAD_REQUEST = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_WRONG_METHOD = 405,
    HTTP_CONFLICT = 409,
    HTTP_TOO_LARGE = 413,
    HTTP_BUSY = 429,
    HTTP_FAILED = 500,
    HTTP_UNAVAILABLE = 503,
    HTTP_OVERLOADED = 529,
};

struct http_error {
    enum http_status status; /* 0: it follows from the error */
    sl_error error;
};

/* Error messages name files by their paths, which clients must not learn. This cuts each path down to its
 * last name. Routes, and names such as org/repo, stay. */
void redact_paths(char *message);

/* For `return REFUSE(...)`. */
#define REFUSE(failure, http, ...)                                                                           \
    ((failure)->status = (http), FAIL(&(failure)->error, SL_ERROR_ARGUMENT, __VA_ARGS__))

static inline enum http_status http_error_status(const struct http_error *failure)
{
    if (failure->status)
        return failure->status;
    switch (failure->error.status) {
    case SL_ERROR_NOT_FOUND: return HTTP_NOT_FOUND;
    case SL_ERROR_CANCELLED: return HTTP_CONFLICT;
    case SL_ERROR_MEMORY:
    case SL_ERROR_IO:
    case SL_ERROR_NETWORK: return HTTP_FAILED;
    default: return HTTP_BAD_REQUEST;
    }
}
