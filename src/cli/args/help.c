/* The help text and the man page, both generated from the tables of commands and flags. */
#include "cli/args/command.h"

#include <ctype.h>
#include <string.h>
#include <unistd.h>

#define HELP_PURPOSE "Sluice runs language models that are larger than memory."
#define HELP_MODEL                                                                                           \
    "MODEL is a GGUF file (any shard), a checkpoint folder, or org/repo[:QUANT] on the Hugging Face hub."

enum { PAGE_WIDTH = 80, FLAG_COLUMN = 24 };

/* Word-wraps text between `indent` and the page's edge. Takes the cursor's column and returns the new one. */
static int wrap_text(const char *text, int indent, int column)
{
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column > indent && column + 1 + length > PAGE_WIDTH) {
            putchar('\n');
            column = 0;
        }
        int gap = column > indent ? 1 : indent - column;
        column += printf("%*s%.*s", gap, "", length, text);
        text += length + strspn(text + length, " ");
    }
    return column;
}

static void paragraph(const char *text)
{
    putchar('\n');
    wrap_text(text, 0, 0);
    putchar('\n');
}

static void heading(const char *title)
{
    struct styles styles = console_styles(STDOUT_FILENO);
    printf("\n%s%s:%s\n", styles.bold, title, styles.plain);
}

struct phrase help_choices(const char *const *choices)
{
    struct phrase out = phrase("%s", *choices);
    for (const char *const *choice = choices + 1; *choice; choice++)
        out = phrase("%s%s%s", out.text, choice[1] ? ", " : " or ", *choice);
    return out;
}

/* What follows a command's name in its usage line. */
static struct phrase help_usage(const struct command *command)
{
    if (!command->operand)
        return phrase("[FLAGS]");
    return phrase(command->forwards_rest ? "[FLAGS] %s" : "%s [FLAGS]", command->operand);
}

/* A sentence to follow a flag's help, with its choices or its alias. */
static struct phrase help_note(const struct flag *flag)
{
    if (flag->choices)
        return phrase("%s is %s.", flag->placeholder, help_choices(flag->choices).text);
    return flag->alias ? phrase("Also %s.", flag->alias) : (struct phrase){""};
}

static void describe_flag(const struct flag *flag)
{
    int column = printf("  %s %s", flag->name, flag->placeholder ? flag->placeholder : "");
    if (column >= FLAG_COLUMN) {
        putchar('\n');
        column = 0;
    }
    wrap_text(help_note(flag).text, FLAG_COLUMN, wrap_text(flag->help, FLAG_COLUMN, column));
    putchar('\n');
}

static void show_examples(const struct example examples[MAX_EXAMPLES])
{
    struct styles styles = console_styles(STDOUT_FILENO);
    heading("Examples");
    for (const struct example *example = examples; example < examples + MAX_EXAMPLES && example->line;
         example++) {
        printf("%s  %s# %s%s\n  ", example == examples ? "" : "\n", styles.dim, example->purpose,
               styles.plain);
        for (const char *c = example->line; *c; c++)
            printf(*c == '\n' ? "%c      " : "%c", *c);
        putchar('\n');
    }
}

/* The examples come last, where a terminal leaves them in view. */
void help_describe(const struct command *command)
{
    printf("Usage: sluice %s %s\n", command->name, help_usage(command).text);
    paragraph(command->description);
    for (const struct flag_group *const *group = command->groups; *group; group++) {
        heading((*group)->title);
        for (const struct flag *flag = (*group)->flags; flag->name; flag++)
            describe_flag(flag);
    }
    show_examples(command->examples);
}

static void describe_program(void)
{
    static const struct example first_steps[MAX_EXAMPLES] = {
        {"sluice chat HuggingFaceTB/SmolLM2-135M-Instruct", "Download a small model and talk to it."},
        {"sluice generate model.gguf --budget 4G --prompt \"What is a sluice?\"",
         "Run a large one in 4 GiB."},
    };
    puts("Usage: sluice COMMAND MODEL [FLAGS]");
    paragraph(HELP_PURPOSE);
    heading("Commands");
    for (const struct command *const *command = commands; *command; command++)
        printf("  %-11s %s\n", (*command)->name, (*command)->summary);
    paragraph(HELP_MODEL);
    paragraph(
        "'sluice COMMAND --help' has a command's flags and examples. 'sluice --version' shows the version.");
    show_examples(first_steps);
}

/* The man page, in roff */

struct man_definition {
    const char *term, *meaning;
};

static const struct man_definition statuses[] = {
    {"0", "Done."},
    {"1", "Failed. One line on standard error gives the cause and the remedy."},
    {"2", "Wrong usage."},
    {0},
};

static const struct man_definition variables[] = {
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
static void roff_escape(const char *text)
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

/* The \& keeps roff from taking a line that starts with a dot for a request. */
static void roff_line(const char *text)
{
    if (!*text)
        return;
    fputs("\\&", stdout);
    roff_escape(text);
    putchar('\n');
}

static void roff_term(const char *term, const char *placeholder)
{
    fputs(".TP\n\\fB", stdout);
    roff_escape(term);
    fputs(placeholder ? "\\fR \\fI" : "", stdout);
    roff_escape(placeholder ? placeholder : "");
    puts("\\fR");
}

static void man_definitions(const char *title, const struct man_definition *definition)
{
    printf(".SH %s\n", title);
    for (; definition->term; definition++) {
        roff_term(definition->term, NULL);
        roff_line(definition->meaning);
    }
}

static void man_flags(const struct flag_group *group)
{
    for (const struct flag *flag = group->flags; flag->name; flag++) {
        roff_term(flag->name, flag->placeholder);
        roff_line(flag->help);
        roff_line(help_note(flag).text);
    }
}

static bool takes_group(const struct command *command, const struct flag_group *wanted)
{
    for (const struct flag_group *const *group = command->groups; *group; group++)
        if (*group == wanted)
            return true;
    return false;
}

/* A long group is printed once, under the first command that takes it. */
static void man_group(const struct command *command, const struct flag_group *group)
{
    const struct command *const *first = commands;
    while (!takes_group(*first, group))
        first++;
    printf(".SS %s\n", group->title);
    if (*first == command || !group->flags[1].name || !group->flags[2].name)
        man_flags(group);
    else
        printf("As for \\fBsluice %s\\fR.\n", (*first)->name);
}

static void man_command(const struct command *command)
{
    fputs(".SH SLUICE ", stdout);
    for (const char *c = command->name; *c; c++)
        putchar(toupper((unsigned char)*c));
    printf("\n.B sluice %s\n", command->name);
    roff_line(help_usage(command).text);
    puts(".PP");
    roff_line(command->description);
    for (const struct flag_group *const *group = command->groups; *group; group++)
        man_group(command, *group);
    for (size_t i = 0; i < MAX_EXAMPLES && command->examples[i].line; i++) {
        puts(i ? ".PP" : ".SS Examples");
        roff_line(command->examples[i].purpose);
        puts(".RS 2\n.nf");
        roff_line(command->examples[i].line);
        puts(".fi\n.RE");
    }
}

static void man_print(void)
{
    printf(".TH SLUICE 1 \"\" \"sluice %s\" \"User Commands\"\n.nh\n.ad l\n", sl_version());
    puts(".SH NAME\nsluice \\- run language models that are larger than memory");
    puts(".SH SYNOPSIS\n.B sluice\n.I COMMAND MODEL\n.RI [ FLAGS ]\n.SH DESCRIPTION");
    roff_line(HELP_PURPOSE);
    roff_line("It streams their weights from the disk, within a memory budget.");
    roff_line(HELP_MODEL);
    roff_line("Sizes are binary and need a unit, as in 512M or 1.5G.");
    roff_line("Results go to standard output, and progress and notices to standard error.");
    puts(".SH COMMANDS");
    for (const struct command *const *command = commands; *command; command++) {
        roff_term((*command)->name, NULL);
        roff_line((*command)->summary);
    }
    for (const struct command *const *command = commands; *command; command++)
        man_command(*command);
    man_definitions("ENVIRONMENT", variables);
    man_definitions("EXIT STATUS", statuses);
}

/* sluice help */

static bool check(const struct arguments *arguments, sl_error *error)
{
    if (arguments->model && arguments->man)
        return FAIL_USAGE(error, "the man page covers every command; leave out '%s'", arguments->model);
    return !arguments->model || command_find(arguments->model, error);
}

static bool help(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)console;
    if (arguments->man)
        man_print();
    else if (arguments->model)
        help_describe(command_find(arguments->model, error));
    else
        describe_program();
    return true;
}

static const struct flag flags[] = {
    {"--man", NULL, FLAG_SWITCH, ARGUMENT(man), .help = "Print the man page's source."},
    {0},
};

const struct command help_command = {
    .name = "help",
    .operand = "[COMMAND]",
    .summary = "Describe a command, or print the man page",
    .description = "Lists the commands, or one command's flags and examples.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Form", flags), &help_flags),
    .examples = {{"sluice help generate", "See one command's flags."},
                 {"sluice help --man | man -l -", "Read about all of them."}},
    .check = check,
    .run = help,
};
