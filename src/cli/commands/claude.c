#include "cli/commands/launch.h"

#include <json-c/json.h>
#include <stdio.h>

/* A prompt can take this long to read on a slow disk, and the client's timers do not count pings. */
#define SIX_HOURS_IN_MS "21600000"

enum {
    /* Claude Code's own prompt takes up to half of this, and a quarter is kept for the reply. */
    LEAST_WINDOW = 32768,
    /* It compacts a conversation that comes within this margin, and its output limit, of the window. */
    COMPACTION_MARGIN = 13000,
    MOST_OUTPUT_RESERVED = 20000,
    USUAL_OUTPUT_LIMIT = 32000,
    USUAL_RESULT_LIMIT = 25000, /* of a file that it reads, or an MCP tool's result */
};

struct number {
    char text[24];
};

static struct number number(long value)
{
    struct number out;
    snprintf(out.text, sizeof out.text, "%ld", value);
    return out;
}

static long smaller(long a, long b)
{
    return a < b ? a : b;
}

static bool print_settings(const struct setting *environment, sl_error *error)
{
    json_object *settings = json_tokener_parse("{'env': {}}"),
                *variables = json_object_object_get(settings, "env");
    for (; variables && environment->name; environment++)
        json_object_object_add(variables, environment->name, json_object_new_string(environment->value));
    const char *text = json_object_to_json_string_ext(
        settings, JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);
    bool ok = (variables && text) || FAIL_MEMORY(error);
    if (ok)
        puts(text);
    json_object_put(settings);
    return ok;
}

static bool run(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)console;
    struct target target;
    if (!target_find(arguments, LEAST_WINDOW, &target, error))
        return false;
    /* Its reserve is sized for a window of 200,000, and of 40,960 would leave less than its own prompt. So it
     * is told of a window that puts the compaction at three quarters of the real one. */
    long quarter = target.window / 4, output = smaller(quarter, USUAL_OUTPUT_LIMIT);
    long reserve = COMPACTION_MARGIN + smaller(output, MOST_OUTPUT_RESERVED);
    struct number window = number(target.window + reserve - smaller(reserve, quarter));
    struct number output_limit = number(output), result_limit = number(smaller(quarter, USUAL_RESULT_LIMIT));
    const struct setting environment[] = {
        {"ANTHROPIC_BASE_URL", target.url},
        {"ANTHROPIC_AUTH_TOKEN", target.key},
        {"ANTHROPIC_API_KEY", ""}, /* the user's own must not be sent here */
        {"ANTHROPIC_MODEL", target.model},
        {"ANTHROPIC_DEFAULT_OPUS_MODEL", target.model},
        {"ANTHROPIC_DEFAULT_SONNET_MODEL", target.model},
        {"ANTHROPIC_DEFAULT_HAIKU_MODEL", target.model},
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
        launch_print_environment(environment);
    if (arguments->print_settings)
        return print_settings(environment, error);
    return arguments->print_env || launch("claude", NULL, environment, arguments, error);
}

static const struct example examples[] = {
    {"sluice claude", "Start it against 'sluice serve' on this machine."},
    {"sluice claude --port 9000 -- -p \"Explain main.c\"", "Ask one question of a server on another port."},
    {0},
};

const struct command claude_command = {
    .name = "claude",
    .operand = "[-- ARGUMENT...]",
    .summary = "Start Claude Code against the running server",
    .description =
        "Starts Claude Code with an environment that points it at 'sluice serve'. No file is changed. "
        "What follows -- goes to the client.",
    .groups = FLAG_GROUPS(&launch_flags, &help_flags),
    .passes_on = true,
    .examples = examples,
    .check = launch_check,
    .run = run,
};
