#include "hub/environment.h"

#include "base/arith.h"
#include "base/file.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { DEFAULT_SECONDS = 30, LONGEST_SECONDS = 24 * 60 * 60, TOKEN_FILE_LIMIT = 16 * KIB };

const char *environment_variable(const char *name, const char *other)
{
    const char *value = getenv(name);
    if (value && *value)
        return value;
    return other ? environment_variable(other, NULL) : NULL;
}

static bool is_true(const char *value)
{
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; value && i < COUNT_OF(spellings); i++)
        if (strcasecmp(value, spellings[i]) == 0)
            return true;
    return false;
}

static double timeout_variable(const char *name)
{
    const char *text = environment_variable(name, NULL);
    long value = text ? strtol(text, NULL, 10) : 0;
    return value > 0 ? MIN(value, LONGEST_SECONDS) : DEFAULT_SECONDS;
}

/* Returns `given` if that is set, or else folder/name, for the caller to free. A leading "~/" is expanded,
 * since container and service files set variables without a shell to do it. */
static char *locate(const char *given, const char *folder, const char *name, sl_error *error)
{
    const char *home = environment_variable("HOME", NULL);
    char *path = given ? string_format(error, "%s", given) : path_join(folder, name, error);
    if (!path || !home || !text_starts_with(path, "~/"))
        return path;
    char *expanded = path_join(home, path + 2, error);
    free(path);
    return expanded;
}

static bool read_paths(struct hf_environment *environment, sl_error *error)
{
    const char *caches = environment_variable("XDG_CACHE_HOME", NULL);
    char *home =
        locate(environment_variable("HF_HOME", NULL), caches ? caches : "~/.cache", "huggingface", error);
    if (!home)
        return false;
    environment->cache =
        locate(environment_variable("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), home, "hub", error);
    environment->token_path = locate(environment_variable("HF_TOKEN_PATH", NULL), home, "token", error);
    char *assets =
        locate(environment_variable("HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE"), home, "assets", error);
    environment->header_cache = assets ? path_join(assets, "sluice/headers", error) : NULL;
    free(assets);
    free(home);
    if (!environment->cache || !environment->token_path || !environment->header_cache)
        return false;
    return !text_starts_with(environment->cache, "~/") ||
           FAIL(error, SL_ERROR_ARGUMENT, "HOME is not set, so the cache has no place; set HF_HOME");
}

bool environment_read(struct hf_environment *environment, sl_error *error)
{
    environment->token = environment_variable("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    environment->certificates = environment_variable("SSL_CERT_FILE", "CURL_CA_BUNDLE");
    environment->certificate_folder = environment_variable("SSL_CERT_DIR", NULL);
    environment->metadata_seconds = timeout_variable("HF_HUB_ETAG_TIMEOUT");
    environment->stall_seconds = timeout_variable("HF_HUB_DOWNLOAD_TIMEOUT");
    environment->offline = is_true(environment_variable("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));

    const char *endpoint = environment_variable("HF_ENDPOINT", NULL);
    if (!endpoint)
        endpoint = "https://huggingface.co";
    int length = (int)strlen(endpoint);
    while (length && endpoint[length - 1] == '/')
        length--;
    environment->endpoint = string_format(error, "%.*s", length, endpoint);
    return environment->endpoint && read_paths(environment, error);
}

void environment_free(struct hf_environment *environment)
{
    free(environment->endpoint);
    free(environment->cache);
    free(environment->header_cache);
    free(environment->token_path);
}

/* Trims the token, and refuses all but printable ASCII, since a line break would inject an HTTP header. */
static bool append_token(const char *source, const char *text, size_t length, struct string *out,
                         sl_error *error)
{
    for (; length && isspace((unsigned char)*text); length--)
        text++;
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    for (size_t i = 0; i < length; i++)
        if (text[i] <= ' ' || text[i] > '~')
            return FAIL(error, SL_ERROR_ARGUMENT, "%s holds more than an access token; correct it", source);
    return string_append(out, text, length, error);
}

bool environment_token(const struct hf_environment *environment, struct string *out, sl_error *error)
{
    if (is_true(environment_variable("HF_HUB_DISABLE_IMPLICIT_TOKEN", NULL)))
        return true;
    if (environment->token)
        return append_token("HF_TOKEN", environment->token, strlen(environment->token), out, error);
    if (!file_exists(environment->token_path))
        return true;
    struct string text = {0};
    bool ok = file_read(environment->token_path, TOKEN_FILE_LIMIT, &text, error) &&
              append_token(environment->token_path, text.items, text.count, out, error);
    free(text.items);
    return ok;
}
