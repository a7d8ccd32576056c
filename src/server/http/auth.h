/* Who may use the server. A web page can reach a loopback address too, directly or by DNS rebinding. */
#pragma once

#include "server/http/error.h"

/* Each is NULL if the request lacks it. */
struct credentials {
    const char *host, *origin, *authorization, *api_key;
};

/* Checks the Host and the Origin. */
bool auth_check_source(const sl_server_options *options, struct credentials given,
                       struct http_error *failure);

bool auth_check_key(const sl_server_options *options, struct credentials given, struct http_error *failure);

/* Whether the request carries this secret, as a Bearer token or as x-api-key. A NULL secret matches nothing.
 */
bool auth_has_secret(struct credentials given, const char *secret);

/* The entry of --allow-origin that matches, or NULL. */
const char *auth_find_origin(const sl_server_options *options, const char *origin);
