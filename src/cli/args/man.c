/* sluice(1), in roff. */
#include "cli/args/help.h"

#include <ctype.h>
#include <stdio.h>

struct entry {
    const char *term, *meaning;
};

static const struct entry statuses[] = {
    {"0", "Done."},
    {"1", "Failed. One line on standard error gives the cause and the remedy."},
    {"2", "Wrong usage."},
    {0},
};

static const struct entry variables[] = {
    {"BROWSER", "The program with which web opens its page."},
    {"HF_HOME, HF_HUB_CACHE", "Where models from the hub are kept."},
    {"HF_TOKEN, HF_ENDPOINT, HF_HUB_OFFLINE", "How the hub is reached, and whether it is."},
    {"NO_COLOR", "Unless it is empty, no text is bold or dim."},
    {"SLUICE_API_KEY", "The default for --api-key."},
    {"SLUICE_MODEL_DIRS", "More folders that hold models, with colons between them."},
    {"TMPDIR", "Where a temporary file is written to measure the disk. Default: /var/tmp."},
    {"XDG_CACHE_HOME", "Holds the folder sluice, with caches that may be deleted. Default: ~/.cache."},
    {"XDG_STATE_HOME", "Holds sluice/history, the lines typed in chat. Default: ~/.local/state."},
    {0},
};

/* Dashes and quotes must stay as typed, so that they can be searched for and copied. */
static void escape(const char *text)
{
    for (; *text; text++)
        switch (*text) {
        case '\\': fputs("\\e", stdout); break;
        case '-': fputs("\\-", stdout); break;
        case '\'': fputs("\\(aq", stdout); break;
        case '"': fputs("\\(dq", stdout); break;
        case '~': fputs("\\(ti", stdout); break;
        case '\n': fputs("\n    ", stdout); break;
        default: putchar(*text);
        }
}

/* No line of text may start as a request does. */
static void line(const char *text)
{
    if (!*text)
        return;
    fputs("\\&", stdout);
    escape(text);
    putchar('\n');
}

static void open_entry(const char *term, const char *placeholder)
{
    fputs(".TP\n\\fB", stdout);
    escape(term);
    fputs(placeholder ? "\\fR \\fI" : "", stdout);
    escape(placeholder ? placeholder : "");
    puts("\\fR");
}

static void print_entries(const char *title, const struct entry *entry)
{
    printf(".SH %s\n", title);
    for (; entry->term; entry++) {
        open_entry(entry->term, NULL);
        line(entry->meaning);
    }
}

static void print_flags(const struct flag_group *group)
{
    for (const struct flag *flag = group->flags; flag->name; flag++) {
        open_entry(flag->name, flag->placeholder);
        line(flag->help);
        line(help_note(flag).text);
    }
}

static bool takes(const struct command *command, const struct flag_group *wanted)
{
    for (const struct flag_group *const *group = command->groups; *group; group++)
        if (*group == wanted)
            return true;
    return false;
}

/* A long group is printed once, under the first command that takes it. */
static void print_group(const struct command *command, const struct flag_group *group)
{
    const struct command *const *first = commands;
    while (!takes(*first, group))
        first++;
    printf(".SS %s\n", group->title);
    if (*first == command || !group->flags[1].name || !group->flags[2].name)
        print_flags(group);
    else
        printf("As for \\fBsluice %s\\fR.\n", (*first)->name);
}

static void print_command(const struct command *command)
{
    fputs(".SH SLUICE ", stdout);
    for (const char *c = command->name; *c; c++)
        putchar(toupper((unsigned char)*c));
    printf("\n.B sluice %s\n", command->name);
    line(help_usage(command).text);
    puts(".PP");
    line(command->description);
    for (const struct flag_group *const *group = command->groups; *group; group++)
        print_group(command, *group);
    for (const struct example *example = command->examples; example && example->line; example++) {
        puts(example == command->examples ? ".SS Examples" : ".PP");
        line(example->purpose);
        puts(".RS 2\n.nf");
        line(example->line);
        puts(".fi\n.RE");
    }
}

void man_print(void)
{
    printf(".TH SLUICE 1 \"\" \"sluice %s\" \"User Commands\"\n.nh\n.ad l\n", sl_version());
    puts(".SH NAME\nsluice \\- run language models that are larger than memory");
    puts(".SH SYNOPSIS\n.B sluice\n.I COMMAND MODEL\n.RI [ FLAGS ]\n.SH DESCRIPTION");
    line(HELP_PURPOSE);
    line("It streams their weights from the disk, within a memory budget.");
    line(HELP_MODEL);
    line("Sizes are binary and need a unit, as in 512M or 1.5G.");
    line("Results go to standard output, and progress and notices to standard error.");
    puts(".SH COMMANDS");
    for (const struct command *const *command = commands; *command; command++) {
        open_entry((*command)->name, NULL);
        line((*command)->summary);
    }
    for (const struct command *const *command = commands; *command; command++)
        print_command(*command);
    print_entries("ENVIRONMENT", variables);
    print_entries("EXIT STATUS", statuses);
}
