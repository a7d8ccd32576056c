#include "cli/args/help.h"

#include "cli/term/console.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { PAGE_WIDTH = 80, FLAG_COLUMN = 24 };

/* Fills lines from `indent` to the page's edge. Takes the cursor's column and returns the new one. */
static int flow(const char *text, int indent, int column)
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
    flow(text, 0, 0);
    putchar('\n');
}

static void heading(const char *title)
{
    struct styles styles = console_styles(STDOUT_FILENO);
    printf("\n%s%s:%s\n", styles.bold, title, styles.plain);
}

struct phrase help_choices(const char *const *choices)
{
    struct phrase out = {""};
    for (const char *const *choice = choices; *choice; choice++) {
        size_t used = strlen(out.text);
        const char *separator = choice[1] ? ", " : " or ";
        snprintf(out.text + used, sizeof out.text - used, "%s%s", used ? separator : "", *choice);
    }
    return out;
}

struct phrase help_usage(const struct command *command)
{
    struct phrase out = {"[FLAGS]"};
    if (command->operand)
        snprintf(out.text, sizeof out.text, command->passes_on ? "[FLAGS] %s" : "%s [FLAGS]",
                 command->operand);
    return out;
}

struct phrase help_note(const struct flag *flag)
{
    struct phrase out = {""};
    if (flag->choices)
        snprintf(out.text, sizeof out.text, "%s is %.128s.", flag->placeholder,
                 help_choices(flag->choices).text);
    else if (flag->alias)
        snprintf(out.text, sizeof out.text, "Also %s.", flag->alias);
    return out;
}

static void describe_flag(const struct flag *flag)
{
    int column = printf("  %s %s", flag->name, flag->placeholder ? flag->placeholder : "");
    if (column >= FLAG_COLUMN) {
        putchar('\n');
        column = 0;
    }
    flow(help_note(flag).text, FLAG_COLUMN, flow(flag->help, FLAG_COLUMN, column));
    putchar('\n');
}

static void show_examples(const struct example *examples)
{
    struct styles styles = console_styles(STDOUT_FILENO);
    heading("Examples");
    for (const struct example *example = examples; example->line; example++) {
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
    if (command->examples)
        show_examples(command->examples);
}

static void describe_program(void)
{
    static const struct example first_steps[] = {
        {"sluice chat HuggingFaceTB/SmolLM2-135M-Instruct", "Download a small model and talk to it."},
        {"sluice generate model.gguf --budget 4G --prompt \"What is a sluice?\"",
         "Run a large one in 4 GiB."},
        {0},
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

static const struct example examples[] = {
    {"sluice help generate", "See one command's flags."},
    {"sluice help --man | man -l -", "Read about all of them."},
    {0},
};

const struct command help_command = {
    .name = "help",
    .operand = "[COMMAND]",
    .summary = "Describe a command, or print the man page",
    .description = "Lists the commands, or one command's flags and examples.",
    .groups = FLAG_GROUPS(FLAG_GROUP("Form", flags), &help_flags),
    .examples = examples,
    .check = check,
    .run = help,
};
