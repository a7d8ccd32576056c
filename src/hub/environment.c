#include "hub/environment.h"

#include "base/arith.h"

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

struct path_text environment_expand(const char *path)
{
    const char *home = environment_variable("HOME", NULL);
    return home && text_starts_with(path, "~/") ? path_join(home, path + 2) : path_format("%s", path);
}

/* Returns the path in the variable `name` or `other`, or else folder/entry. */
static struct path_text locate(const char *name, const char *other, const char *folder, const char *entry)
{
    const char *given = environment_variable(name, other);
    return given ? environment_expand(given) : environment_expand(path_join(folder, entry).text);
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
    environment->endpoint = path_format("%.*s", length, endpoint);

    const char *caches = environment_variable("XDG_CACHE_HOME", NULL);
    struct path_text home = locate("HF_HOME", NULL, caches ? caches : "~/.cache", "huggingface");
    struct path_text assets = locate("HF_ASSETS_CACHE", "HUGGINGFACE_ASSETS_CACHE", home.text, "assets");
    environment->cache = locate("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", home.text, "hub");
    environment->token_path = locate("HF_TOKEN_PATH", NULL, home.text, "token");
    environment->header_cache = path_join(assets.text, "sluice/headers");
    return !text_starts_with(environment->cache.text, "~/") || FAIL(error, SL_ERROR_ARGUMENT, NO_HOME);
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
    if (!file_exists(environment->token_path.text))
        return true;
    struct string text = {0};
    bool ok = file_read(environment->token_path.text, TOKEN_FILE_LIMIT, &text, error) &&
              append_token(environment->token_path.text, text.items, text.count, out, error);
    free(text.items);
    return ok;
}
