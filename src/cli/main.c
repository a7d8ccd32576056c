#include "command.h"
#include "console.h"
#include "failure.h"

#include <stdio.h>
#include <string.h>

enum status { STATUS_DONE, STATUS_FAILED, STATUS_USAGE };

static const struct command *const commands[] = {
    &generate_command, &serve_command, &claude_command, &codex_command,    &plan_command,     &bench_command,
    &pull_command,     &pack_command,  &models_command, &tokenize_command, &template_command, NULL,
};

static const struct command *find_command(const char *name, sl_error *error)
{
    for (const struct command *const *command = commands; *command; command++)
        if (strcmp((*command)->name, name) == 0)
            return *command;
    failure_set(error, SL_ERROR_ARGUMENT, "'%s' is not a command; see 'sluice --help'", name);
    return NULL;
}

static bool is_help(const char *word)
{
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0 || strcmp(word, "help") == 0;
}

static enum status show_help(const char *topic, sl_error *error)
{
    if (!topic) {
        help_program(commands);
        return STATUS_DONE;
    }
    const struct command *command = find_command(topic, error);
    if (!command)
        return STATUS_USAGE;
    help_command(command);
    return STATUS_DONE;
}

static enum status run_command(const struct command *command, char *const *words, struct console *console,
                               sl_error *error)
{
    struct arguments arguments;
    enum status status = STATUS_DONE;
    if (!arguments_parse(command, words, &arguments, error)) {
        status = STATUS_USAGE;
    } else if (arguments.help) {
        help_command(command);
    } else {
        arguments.engine.observer = &console->observer;
        status = command->run(&arguments, console, error) ? STATUS_DONE : STATUS_FAILED;
    }
    arguments_free(&arguments);
    return status;
}

static enum status dispatch(char *const *words, struct console *console, sl_error *error)
{
    if (!words[0]) {
        failure_set(error, SL_ERROR_ARGUMENT, "no command was given; see 'sluice --help'");
        return STATUS_USAGE;
    }
    if (is_help(words[0]))
        return show_help(words[1], error);
    if (strcmp(words[0], "--version") == 0) {
        printf("sluice %s\n", sl_version());
        return STATUS_DONE;
    }
    const struct command *command = find_command(words[0], error);
    return command ? run_command(command, words + 1, console, error) : STATUS_USAGE;
}

int main(int argc, char **argv)
{
    struct console console;
    console_open(&console);

    sl_error error = {0};
    enum status status = dispatch(argv + (argc > 0), &console, &error);
    if (status == STATUS_DONE && !console_flush(&error))
        status = STATUS_FAILED;
    /* Whoever pressed Ctrl-C or closed the pipe knows why the work ended. */
    if (status == STATUS_FAILED && (error.status == SL_ERROR_CANCELLED || console_interrupted()))
        status = STATUS_DONE;
    if (status != STATUS_DONE)
        console_notice(&console, "%s", error.message);
    console_close(&console);
    return status;
}
