/* sluice claude and sluice codex: start a coding agent against a running server. Only the agent's environment
 * and arguments are set; no file is changed. */
#include "base/json/write.h"
#include "cli/args/command.h"

#include <curl/curl.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct environment_variable {
    const char *name, *value; /* a NULL name ends a list */
};

struct agent_server {
    char url[512], model[256];
    long window;     /* the context window, in tokens */
    const char *key; /* a placeholder if there is none, since the agents insist on one */
};

/* curl would guess a missing scheme, but the agents do not. */
static bool launch_check(const struct arguments *arguments, sl_error *error)
{
    const char *url = arguments->url;
    return !url || strncasecmp(url, "http://", strlen("http://")) == 0 ||
           strncasecmp(url, "https://", strlen("https://")) == 0 ||
           FAIL_USAGE(error, "--url cannot be '%s'; start it with http:// or https://", url);
}

/* The caller frees *body. */
static bool get_models(const struct agent_server *server, char **body, long *status, sl_error *error)
{
    size_t length;
    CURL *curl = curl_easy_init();
    FILE *stream = curl ? open_memstream(body, &length) : NULL;
    if (!stream) {
        curl_easy_cleanup(curl);
        return FAIL_MEMORY(error);
    }
    curl_easy_setopt(curl, CURLOPT_URL, phrase("%s/v1/models", server->url).text);
    curl_easy_setopt(curl, CURLOPT_PROXY, "");
    curl_easy_setopt(curl, CURLOPT_TIMEOUT, 10L);
    curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, server->key);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, stream);
    CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, status);
    curl_easy_cleanup(curl);
    if (fclose(stream) != 0)
        return FAIL_MEMORY(error);
    return *status || FAIL(error, SL_ERROR_NETWORK,
                           "no server answers at %s: %s; start one with 'sluice serve MODEL', or give --url",
                           server->url, curl_easy_strerror(code));
}

static const char *text_at(json_object *json, const char *pointer)
{
    json_object *value = NULL;
    return json && json_pointer_get(json, pointer, &value) == 0 ? json_object_get_string(value) : NULL;
}

static void drop_ending(char *text, const char *ending)
{
    if (text_ends_with(text, strlen(text), ending))
        text[strlen(text) - strlen(ending)] = '\0';
}

static bool find_server(const struct arguments *arguments, long min_window, struct agent_server *server,
                        sl_error *error)
{
    *server =
        (struct agent_server){.key = arguments_api_key(arguments) ? arguments_api_key(arguments) : "none"};
    if (arguments->url)
        snprintf(server->url, sizeof server->url, "%s", arguments->url);
    else
        snprintf(server->url, sizeof server->url, "http://127.0.0.1:%u", arguments->server.port);
    drop_ending(server->url, "/");
    drop_ending(server->url, "/v1"); /* as OpenAI's clients write it */
    char *body = NULL;
    long status = 0;
    bool answered = get_models(server, &body, &status, error);
    json_object *json = answered ? json_tokener_parse(body) : NULL;
    free(body);
    if (!answered)
        return false;

    /* The server's own model comes first. */
    const char *model = text_at(json, "/data/0/id"), *context = text_at(json, "/data/0/context_length");
    const char *refusal = text_at(json, "/error/message");
    bool found = model && context;
    if (found) {
        snprintf(server->model, sizeof server->model, "%s", model);
        server->window = strtol(context, NULL, 10);
    } else if (status == 401) {
        error_set(error, SL_ERROR_NETWORK,
                  "the server at %s wants its key; give --api-key or set SLUICE_API_KEY", server->url);
    } else if (status == 403 && refusal) {
        error_set(error, SL_ERROR_NETWORK, "the server at %s refuses: %.400s", server->url, refusal);
    } else {
        error_set(error, SL_ERROR_NETWORK,
                  "the server at %s has no model, or is not Sluice; wait until its /health says ready",
                  server->url);
    }
    json_object_put(json);
    /* In too small a window, an agent would compact its conversation at every turn. */
    if (found && server->window < min_window)
        return FAIL(error, SL_ERROR_CONTEXT,
                    "%s has room for %ld tokens, and this agent needs %ld; start the server with a larger "
                    "--budget or --context-window, with --kv-bits 8, or with another model",
                    server->model, server->window, min_window);
    return found;
}

static void print_environment(const struct environment_variable *environment)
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

/* Replaces this process with the agent, and returns only if that fails. Each line of `settings`, which may be
 * NULL, becomes an argument after -c. The user's arguments follow. */
static bool launch(const char *program, char *settings, const struct environment_variable *environment,
                   const struct arguments *arguments, sl_error *error)
{
    struct text_list words = {0};
    bool ok = ARRAY_PUSH(&words, program, error);
    while (ok && settings)
        ok = ARRAY_PUSH(&words, "-c", error) && ARRAY_PUSH(&words, strsep(&settings, "\n"), error);
    for (const char *const *word = arguments->rest; ok && *word; word++)
        ok = ARRAY_PUSH(&words, *word, error);
    for (; ok && environment->name; environment++)
        ok = setenv(environment->name, environment->value, true) == 0 || FAIL_MEMORY(error);
    if (ok && ARRAY_PUSH(&words, NULL, error)) {
        /* The console ignores these signals, and the agent would inherit that. */
        signal(SIGPIPE, SIG_DFL);
        signal(SIGXFSZ, SIG_DFL);
        execvp(program, (char *const *)words.items);
        error_set(error, SL_ERROR_NOT_FOUND, "cannot start %s: %s; install it, or put it on PATH", program,
                  strerror(errno));
    }
    free(words.items);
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

static const struct flag_group launch_flags = {"Server", flags};

/* Claude Code */

/* A prompt can take this long to read on a slow disk, and the client's timers do not count pings. */
#define SIX_HOURS_IN_MS "21600000"

enum {
    /* Claude Code's own prompt takes up to half of this, and a quarter is kept for the reply. */
    CLAUDE_MIN_WINDOW = 32768,
    /* It compacts a conversation that comes within this margin, and its output limit, of the window. */
    COMPACTION_MARGIN = 13000,
    MAX_OUTPUT_RESERVED = 20000,
    DEFAULT_OUTPUT_LIMIT = 32000,
    DEFAULT_RESULT_LIMIT = 25000, /* of a file that it reads, or an MCP tool's result */
};

static void print_claude_settings(const struct environment_variable *environment)
{
    struct json_writer json = {.stream = stdout};
    json_print(&json, "{\n  'env': {");
    for (; environment->name; environment++) {
        json_next(&json);
        json_print(&json, "\n    %s: %s", environment->name, environment->value);
    }
    json_print(&json, "\n  }\n}\n");
}

static bool run_claude(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)console;
    struct agent_server server;
    if (!find_server(arguments, CLAUDE_MIN_WINDOW, &server, error))
        return false;
    /* Claude Code's reserve is sized for a window of 200,000 tokens. In one of 40,960, what remains is less
     * than its own prompt. So it is told of a larger window, which puts compaction at three quarters of the
     * real one. */
    long quarter = server.window / 4, output = MIN(quarter, DEFAULT_OUTPUT_LIMIT);
    long reserve = COMPACTION_MARGIN + MIN(output, MAX_OUTPUT_RESERVED);
    struct phrase window = phrase("%ld", server.window + reserve - MIN(reserve, quarter));
    struct phrase output_limit = phrase("%ld", output),
                  result_limit = phrase("%ld", MIN(quarter, DEFAULT_RESULT_LIMIT));
    const struct environment_variable environment[] = {
        {"ANTHROPIC_BASE_URL", server.url},
        {"ANTHROPIC_AUTH_TOKEN", server.key},
        {"ANTHROPIC_API_KEY", ""}, /* the user's own must not be sent here */
        {"ANTHROPIC_MODEL", server.model},
        {"ANTHROPIC_DEFAULT_OPUS_MODEL", server.model},
        {"ANTHROPIC_DEFAULT_SONNET_MODEL", server.model},
        {"ANTHROPIC_DEFAULT_HAIKU_MODEL", server.model},
        {"CLAUDE_CODE_MAX_CONTEXT_TOKENS", window.text},
        {"CLAUDE_CODE_MAX_OUTPUT_TOKENS", output_limit.text},
        {"CLAUDE_CODE_FILE_READ_MAX_OUTPUT_TOKENS", result_limit.text},
        {"MAX_MCP_OUTPUT_TOKENS", result_limit.text},
        {"CLAUDE_CODE_ATTRIBUTION_HEADER", "0"},
        {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"},
        {"API_TIMEOUT_MS", SIX_HOURS_IN_MS},
        {"CLAUDE_STREAM_IDLE_TIMEOUT_MS", SIX_HOURS_IN_MS},
        {0},
    };
    if (arguments->print_env)
        print_environment(environment);
    if (arguments->print_settings)
        print_claude_settings(environment);
    return arguments->print_env || arguments->print_settings ||
           launch("claude", NULL, environment, arguments, error);
}

const struct command claude_command = {
    .name = "claude",
    .operand = "[-- ARGUMENT...]",
    .summary = "Start Claude Code against the running server",
    .description =
        "Starts Claude Code with an environment that points it at 'sluice serve'. No file is changed. "
        "What follows -- goes to the client.",
    .groups = FLAG_GROUPS(&launch_flags, &help_flags),
    .forwards_rest = true,
    .examples = {{"sluice claude", "Start it against 'sluice serve' on this machine."},
                 {"sluice claude --port 9000 -- -p \"Explain main.c\"",
                  "Ask one question of a server on another port."}},
    .check = launch_check,
    .run = run_claude,
};

/* Codex */

enum { CODEX_MIN_WINDOW = 16384 }; /* Codex's own prompt takes up to half of this */

static bool run_codex(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)console;
    struct agent_server server;
    if (!find_server(arguments, CODEX_MIN_WINDOW, &server, error))
        return false;
    /* The settings are lines of TOML, whose strings are escaped as in JSON. By default Codex compacts at nine
     * tenths of the window, which in a small one leaves no room to write the summary. */
    struct json_writer toml = {0};
    json_print(&toml,
               "model = %s\n"
               "model_context_window = %zu\n"
               "model_auto_compact_token_limit = %zu\n"
               "model_provider = 'sluice'\n"
               "model_providers.sluice.name = 'Sluice'\n"
               "model_providers.sluice.base_url = %s\n"
               "model_providers.sluice.wire_api = 'responses'\n"
               "model_providers.sluice.env_key = 'SLUICE_API_KEY'",
               server.model, (size_t)server.window, (size_t)(server.window - server.window / 4),
               phrase("%s/v1", server.url).text);
    const struct environment_variable environment[] = {{"SLUICE_API_KEY", server.key}, {0}};
    bool ok = !toml.failed || FAIL_MEMORY(error);
    if (ok && arguments->print_settings)
        puts(toml.text.items);
    if (ok && arguments->print_env)
        print_environment(environment);
    if (ok && !arguments->print_env && !arguments->print_settings)
        ok = launch("codex", toml.text.items, environment, arguments, error);
    free(toml.text.items);
    return ok;
}

const struct command codex_command = {
    .name = "codex",
    .operand = "[-- ARGUMENT...]",
    .summary = "Start Codex against the running server",
    .description = "Starts the Codex CLI with arguments that point it at 'sluice serve'. No file is changed. "
                   "What follows -- goes to the client.",
    .groups = FLAG_GROUPS(&launch_flags, &help_flags),
    .forwards_rest = true,
    .examples = {{"sluice codex", "Start it against 'sluice serve' on this machine."},
                 {"sluice codex -- exec \"Explain main.c\"", "Run one task."}},
    .check = launch_check,
    .run = run_codex,
};
