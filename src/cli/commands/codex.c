#include "cli/commands/launch.h"

#include <stdio.h>

enum {
    LINE_BYTES = 1200,
    LEAST_WINDOW = 16384, /* Codex's own prompt takes up to half of this */
};

/* As a TOML string. */
static void assign(char *line, const char *key, const char *text, const char *suffix)
{
    size_t at = (size_t)snprintf(line, LINE_BYTES, "%s = \"", key);
    for (; *text && at < LINE_BYTES - 16; text++) {
        if (*text == '"' || *text == '\\')
            line[at++] = '\\';
        line[at++] = (unsigned char)*text < ' ' ? ' ' : *text;
    }
    snprintf(line + at, LINE_BYTES - at, "%s\"", suffix);
}

static bool run(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)console;
    struct target target;
    if (!target_find(arguments, LEAST_WINDOW, &target, error))
        return false;
    char model[LINE_BYTES], url[LINE_BYTES], context[LINE_BYTES], compaction[LINE_BYTES];
    assign(model, "model", target.model, "");
    assign(url, "model_providers.sluice.base_url", target.url, "/v1");
    snprintf(context, sizeof context, "model_context_window = %ld", target.window);
    /* Its own nine tenths of a small window leave no room to write the summary in. */
    snprintf(compaction, sizeof compaction, "model_auto_compact_token_limit = %ld",
             target.window - target.window / 4);
    const char *const settings[] = {
        model,
        context,
        compaction,
        "model_provider = \"sluice\"",
        "model_providers.sluice.name = \"Sluice\"",
        url,
        "model_providers.sluice.wire_api = \"responses\"",
        "model_providers.sluice.env_key = \"SLUICE_API_KEY\"",
    };
    enum { COUNT = COUNT_OF(settings) };
    const struct setting environment[] = {{"SLUICE_API_KEY", target.key}, {0}};
    const char *words[2 * COUNT + 1] = {NULL};
    for (size_t i = 0; i < COUNT; i++) {
        words[2 * i] = "-c";
        words[2 * i + 1] = settings[i];
        if (arguments->print_settings)
            puts(settings[i]);
    }
    if (arguments->print_env)
        launch_print_environment(environment);
    return arguments->print_env || arguments->print_settings ||
           launch("codex", words, environment, arguments, error);
}

static const struct example examples[] = {
    {"sluice codex", "Start it against 'sluice serve' on this machine."},
    {"sluice codex -- exec \"Explain main.c\"", "Run one task."},
    {0},
};

const struct command codex_command = {
    .name = "codex",
    .operand = "[-- ARGUMENT...]",
    .summary = "Start Codex against the running server",
    .description = "Starts the Codex CLI with arguments that point it at 'sluice serve'. No file is changed. "
                   "What follows -- goes to the client.",
    .groups = FLAG_GROUPS(&launch_flags, &help_flags),
    .passes_on = true,
    .examples = examples,
    .check = launch_check,
    .run = run,
};
