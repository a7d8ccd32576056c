/* The sluice program: finds the command, runs it, and turns the outcome into a message and an exit status. */
#include "cli/args/command.h"

#include <string.h>

enum exit_status { STATUS_DONE, STATUS_FAILED, STATUS_USAGE };

const struct command *const commands[] = {
    &chat_command,       &generate_command, &batch_command,
    &web_command,        &serve_command,    &claude_command,
    &codex_command,      &plan_command,     &bench_command,
    &pull_command,       &pack_command,     &models_command,
    &doctor_command,     &tokenize_command, &template_command,
    &completion_command, &help_command,     NULL,
};

const struct command *command_find(const char *name, sl_error *error)
{
    struct suggestion suggestion = {.word = name, .length = strlen(name)};
    for (const struct command *const *command = commands; *command; command++) {
        if (strcmp((*command)->name, name) == 0)
            return *command;
        suggestion_consider(&suggestion, (*command)->name);
    }
    suggestion_consider(&suggestion, "--version");
    error_set(error, SL_ERROR_ARGUMENT, "'%s' is not a command; %ssee 'sluice --help'", name,
              suggestion_text(&suggestion).text);
    return NULL;
}

static enum exit_status dispatch(char *const *words, struct console *console, sl_error *error)
{
    if (!words[0]) {
        error_set(error, SL_ERROR_ARGUMENT, "no command was given; see 'sluice --help'");
        return STATUS_USAGE;
    }
    if (text_equals(words[0], "--version")) {
        printf("sluice %s\n", sl_version());
        return STATUS_DONE;
    }
    bool wants_help = text_equals(words[0], "--help") || text_equals(words[0], "-h");
    const struct command *command = wants_help ? &help_command : command_find(words[0], error);
    if (!command)
        return STATUS_USAGE;

    struct arguments arguments;
    enum exit_status status = STATUS_DONE;
    if (!arguments_parse(command, words + 1, &arguments, error)) {
        status = STATUS_USAGE;
    } else if (arguments.help) {
        help_describe(command);
    } else {
        arguments.engine.observer = &console->observer;
        status = command->run(&arguments, console, error) ? STATUS_DONE : STATUS_FAILED;
    }
    arguments_free(&arguments);
    return status;
}

int main(int argc, char **argv)
{
    struct console console;
    console_open(&console);

    sl_error error = {0};
    enum exit_status status = dispatch(argc > 0 ? argv + 1 : argv, &console, &error);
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
