/* Who may use the server. A web page can reach a loopback address too, directly or by DNS rebinding. */
#include "server/server.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

static const char *find(const char *const *list, size_t count, const char *name)
{
    for (size_t i = 0; name && i < count; i++)
        if (strcasecmp(list[i], name) == 0)
            return list[i];
    return NULL;
}

/* Any literal address passes, since only a name can be rebound. */
static bool is_known_host(const sl_server_options *options, const char *host)
{
    bool bracketed = *host == '[';
    const char *start = bracketed ? host + 1 : host;
    char name[256];
    struct in6_addr address;
    snprintf(name, sizeof name, "%.*s", (int)strcspn(start, bracketed ? "]" : ":"), start);
    return inet_pton(bracketed ? AF_INET6 : AF_INET, name, &address) == 1 ||
           strcasecmp(name, "localhost") == 0 || strcasecmp(name, options->host) == 0 ||
           find(options->allowed_hosts, options->allowed_host_count, name);
}

static bool is_own_origin(const char *origin, const char *host)
{
    const char *authority = strstr(origin, "://");
    return host && authority && strcasecmp(authority + strlen("://"), host) == 0;
}

/* Digests are compared, so that the time tells nothing of the key, not even its length. */
static bool is_key(const char *given, const char *key)
{
    unsigned char digests[2][SHA256_DIGEST_LENGTH];
    return given && SHA256((const unsigned char *)given, strlen(given), digests[0]) &&
           SHA256((const unsigned char *)key, strlen(key), digests[1]) &&
           CRYPTO_memcmp(digests[0], digests[1], sizeof *digests) == 0;
}

/* Whether the request carries this secret, as a Bearer token or as x-api-key. NULL matches nothing. */
static bool has_secret(const struct http_request *http, const char *secret)
{
    static const char scheme[] = "Bearer ";
    const char *authorization = http_request_header(http, "Authorization");
    bool bearer = authorization && strncasecmp(authorization, scheme, strlen(scheme)) == 0;
    return secret && (is_key(http_request_header(http, "x-api-key"), secret) ||
                      (bearer && is_key(authorization + strlen(scheme), secret)));
}

bool auth_check(struct http_request *http, enum auth_need need)
{
    const sl_server_options *options = &http->server->options;
    const char *host = http_request_header(http, "Host"), *origin = http_request_header(http, "Origin");
    bool has_key = has_secret(http, options->api_key), has_token = has_secret(http, options->admin_token);
    http->trusted = has_key || has_token;
    http->allowed_origin = find(options->allowed_origins, options->allowed_origin_count, origin);
    if (!options->api_key && host && !is_known_host(options, host))
        return REFUSE(&http->failure, HTTP_FORBIDDEN,
                      "the server does not answer to that Host; name it with --allow-host, or set --api-key");
    if (origin && !is_own_origin(origin, host) && !http->allowed_origin)
        return REFUSE(&http->failure, HTTP_FORBIDDEN,
                      "pages from that Origin may not use the server; name it with --allow-origin");
    if (!options->api_key || has_key || need == AUTH_NOTHING ||
        (need == AUTH_KEY_OR_ADMIN_TOKEN && has_token))
        return true;
    return REFUSE(&http->failure, HTTP_UNAUTHORIZED,
                  "the API key is missing or wrong; send it as a Bearer token or as x-api-key");
}
