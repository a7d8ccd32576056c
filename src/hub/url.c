#include "hub/url.h"

#include <ctype.h>
#include <curl/curl.h>
#include <stdio.h>
#include <string.h>

char *url_origin(const char *url)
{
    char *scheme = NULL, *host = NULL, *port = NULL, *origin = NULL;
    CURLU *parts = curl_url();
    if (parts && curl_url_set(parts, CURLUPART_URL, url, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
        curl_url_get(parts, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
        (strcmp(scheme, "http") == 0 || strcmp(scheme, "https") == 0))
        origin = string_format(&(sl_error){0}, "%s://%s:%s", scheme, host, port);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_url_cleanup(parts);
    return origin;
}

bool url_is_secure(const char *origin)
{
    return strncmp(origin, "https:", 6) == 0;
}

bool url_build(const char *endpoint, const char *path, struct string *url, sl_error *error)
{
    bool ok = string_append(url, endpoint, strlen(endpoint), error);
    for (const unsigned char *c = (const unsigned char *)path; ok && *c; c++) {
        char piece[4];
        bool plain = (*c < 128 && isalnum(*c)) || strchr("/-._~", *c);
        ok = string_append(url, piece, snprintf(piece, sizeof piece, plain ? "%c" : "%%%02X", *c), error);
    }
    return ok;
}
