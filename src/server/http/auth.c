#include "server/http/auth.h"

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

const char *auth_find_origin(const sl_server_options *options, const char *origin)
{
    return find(options->allowed_origins, options->allowed_origin_count, origin);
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

static bool is_own_origin(struct credentials given)
{
    const char *authority = strstr(given.origin, "://");
    return given.host && authority && strcasecmp(authority + strlen("://"), given.host) == 0;
}

bool auth_check_source(const sl_server_options *options, struct credentials given, struct http_error *failure)
{
    if (!options->api_key && given.host && !is_known_host(options, given.host))
        return REFUSE(failure, HTTP_FORBIDDEN,
                      "the server does not answer to that Host; name it with --allow-host, or set --api-key");
    if (given.origin && !is_own_origin(given) && !auth_find_origin(options, given.origin))
        return REFUSE(failure, HTTP_FORBIDDEN,
                      "pages from that Origin may not use the server; name it with --allow-origin");
    return true;
}

/* Digests are compared, so that the time tells nothing of the key, not even its length. */
static bool is_key(const char *given, const char *key)
{
    unsigned char digests[2][SHA256_DIGEST_LENGTH];
    return given && SHA256((const unsigned char *)given, strlen(given), digests[0]) &&
           SHA256((const unsigned char *)key, strlen(key), digests[1]) &&
           CRYPTO_memcmp(digests[0], digests[1], sizeof *digests) == 0;
}

bool auth_has_secret(struct credentials given, const char *secret)
{
    static const char scheme[] = "Bearer ";
    bool bearer = given.authorization && strncasecmp(given.authorization, scheme, strlen(scheme)) == 0;
    return secret && (is_key(given.api_key, secret) ||
                      (bearer && is_key(given.authorization + strlen(scheme), secret)));
}

bool auth_check_key(const sl_server_options *options, struct credentials given, struct http_error *failure)
{
    return !options->api_key || auth_has_secret(given, options->api_key) ||
           REFUSE(failure, HTTP_UNAUTHORIZED,
                  "the API key is missing or wrong; send it as a Bearer token or as x-api-key");
}
