#include "cli/commands/launch.h"

#include <curl/curl.h>
#include <errno.h>
#include <json-c/json.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct answer {
    char *text;
    size_t length;
    long status;
};

/* curl would guess a scheme, and the clients do not. */
bool launch_check(const struct arguments *arguments, sl_error *error)
{
    const char *url = arguments->url;
    return !url || strncasecmp(url, "http://", strlen("http://")) == 0 ||
           strncasecmp(url, "https://", strlen("https://")) == 0 ||
           FAIL_USAGE(error, "--url cannot be '%s'; start it with http:// or https://", url);
}

static bool api_request_for_models(const struct target *target, struct answer *answer, sl_error *error)
{
    char url[sizeof target->url + 16];
    snprintf(url, sizeof url, "%s/v1/models", target->url);
    CURL *curl = curl_easy_init();
    FILE *stream = curl ? open_memstream(&answer->text, &answer->length) : NULL;
    if (!stream) {
        curl_easy_cleanup(curl);
        return FAIL_MEMORY(error);
    }
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 10L);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, target->key);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, stream);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &answer->status);
    curl_easy_cleanup(curl);
    if (fclose(stream) != 0)
        return FAIL_MEMORY(error);
    return answer->status ||
           FAIL(error, SL_ERROR_NETWORK,
                "no server answers at %s: %s; start one with 'sluice serve MODEL', or give --url",
                target->url, curl_easy_strerror(code));
}

static const char *text_at(json_object *json, const char *pointer)
{
    json_object *value = NULL;
    return json && json_pointer_get(json, pointer, &value) == 0 ? json_object_get_string(value) : NULL;
}

static void drop_ending(char *text, const char *ending)
{
    size_t length = strlen(text), dropped = strlen(ending);
    if (length >= dropped && strcmp(text + length - dropped, ending) == 0)
        text[length - dropped] = '\0';
}

static bool check_window(const struct target *target, long least, sl_error *error)
{
    return target->window >= least ||
           FAIL(error, SL_ERROR_CONTEXT,
                "%s has room for %ld tokens, and this agent needs %ld; start the server with a larger "
                "--budget or --context-window, with --kv-bits 8, or with another model",
                target->model, target->window, least);
}

bool target_find(const struct arguments *arguments, long least, struct target *target, sl_error *error)
{
    *target = (struct target){.key = arguments_api_key(arguments) ? arguments_api_key(arguments) : "none"};
    if (arguments->url)
        snprintf(target->url, sizeof target->url, "%s", arguments->url);
    else
        snprintf(target->url, sizeof target->url, "http://127.0.0.1:%u", arguments->server.port);
    drop_ending(target->url, "/");
    drop_ending(target->url, "/v1"); /* as OpenAI's clients write it */
    struct answer answer = {.length = 0};
    bool answered = api_request_for_models(target, &answer, error);
    json_object *json = answered ? json_tokener_parse(answer.text) : NULL;
    free(answer.text);
    if (!answered)
        return false;

    /* The server's own model comes first. */
    const char *model = text_at(json, "/data/0/id"), *context = text_at(json, "/data/0/context_length");
    const char *refusal = text_at(json, "/error/message");
    bool found = model && context;
    if (found) {
        snprintf(target->model, sizeof target->model, "%s", model);
        target->window = strtol(context, NULL, 10);
    } else if (answer.status == 401) {
        error_set(error, SL_ERROR_NETWORK,
                  "the server at %s wants its key; give --api-key or set SLUICE_API_KEY", target->url);
    } else if (answer.status == 403 && refusal) {
        error_set(error, SL_ERROR_NETWORK, "the server at %s refuses: %.400s", target->url, refusal);
    } else {
        error_set(error, SL_ERROR_NETWORK,
                  "the server at %s has no model, or is not Sluice; wait until its /health says ready",
                  target->url);
    }
    json_object_put(json);
    return found && check_window(target, least, error);
}

void launch_print_environment(const struct setting *environment)
{
    for (; environment->name; environment++) {
        printf("export %s='", environment->name);
        for (const char *c = environment->value; *c; c++)
            if (*c == '\'')
                fputs("'\\''", stdout);
            else
                putchar(*c);
        puts("'");
    }
}

static size_t count_words(const char *const *words)
{
    size_t count = 0;
    while (words && words[count])
        count++;
    return count;
}

bool launch(const char *program, const char *const *words, const struct setting *environment,
            const struct arguments *arguments, sl_error *error)
{
    size_t ours = count_words(words), theirs = count_words(arguments->rest);
    const char **all = calloc(ours + theirs + 2, sizeof *all);
    bool ok = all != NULL;
    if (ok)
        *all = program;
    for (size_t i = 0; ok && i < ours + theirs; i++)
        all[i + 1] = i < ours ? words[i] : arguments->rest[i - ours];
    for (; ok && environment->name; environment++)
        ok = setenv(environment->name, environment->value, true) == 0;
    /* These were ignored for our own sake, and that would be inherited. */
    signal(SIGPIPE, SIG_DFL);
    signal(SIGXFSZ, SIG_DFL);
    if (ok)
        execvp(program, (char *const *)all);
    error_set(error, SL_ERROR_NOT_FOUND, "cannot start %s: %s; install it, or put it on PATH", program,
              strerror(errno));
    free(all);
    return false;
}

static const struct flag flags[] = {
    {"--port", "N", FLAG_INTEGER, ARGUMENT(server.port), .min = 1, .max = 65535,
     .help = "The server's port on this machine. Default: 8080."},
    {"--url", "URL", FLAG_PATH, ARGUMENT(url), .help = "The server's address, in place of that."},
    {"--api-key", "KEY", FLAG_PATH, ARGUMENT(server.api_key),
     .help = "The server's key. Default: SLUICE_API_KEY, or none."},
    {"--print-env", NULL, FLAG_SWITCH, ARGUMENT(print_env),
     .help = "Print its environment for a shell, and start nothing."},
    {"--print-settings", NULL, FLAG_SWITCH, ARGUMENT(print_settings),
     .help = "Print what its settings file would need, and start nothing."},
    {0},
};

const struct flag_group launch_flags = {"Server", flags};
