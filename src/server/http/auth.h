/* Who may use the server. A web page can reach loopback too, by its own name or by rebinding one. */
#pragma once

#include "server/http/error.h"

/* Each is NULL if the request lacks it. */
struct credentials {
    const char *host, *origin, *authorization, *api_key;
};

bool auth_check_source(const sl_server_options *options, struct credentials given, struct http_error *fault);
bool auth_check_key(const sl_server_options *options, struct credentials given, struct http_error *fault);

/* Whether the request has this secret, as a Bearer token or as x-api-key. None has a NULL one. */
bool auth_has_secret(struct credentials given, const char *secret);

/* The allowed origin that this one is, or NULL. */
const char *auth_find_origin(const sl_server_options *options, const char *origin);
