/* Addresses, read by the same parser that libcurl connects by. */
#pragma once

#include "base/array.h"

/* "scheme://host:port" for the caller to free. NULL unless the address is HTTP or HTTPS. */
char *url_origin(const char *url);

bool url_is_secure(const char *origin);

/* Appends the endpoint as it is, and the path escaped. */
bool url_build(const char *endpoint, const char *path, struct string *url, sl_error *error);
