#include "command.h"

#include <stdio.h>
#include <string.h>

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

struct choices_text help_choices(const struct flag *flag)
{
    struct choices_text out = {""};
    for (const char *const *choice = flag->choices; *choice; choice++) {
        size_t used = strlen(out.text);
        const char *separator = choice[1] ? ", " : " or ";
        snprintf(out.text + used, sizeof out.text - used, "%s%s", used ? separator : "", *choice);
    }
    return out;
}

static void describe_flag(const struct flag *flag)
{
    char note[2 * sizeof(struct choices_text)] = "";
    if (flag->choices)
        snprintf(note, sizeof note, "%s is %s.", flag->placeholder, help_choices(flag).text);
    else if (flag->alias)
        snprintf(note, sizeof note, "Also %s.", flag->alias);

    int column = printf("  %s %s", flag->name, flag->placeholder ? flag->placeholder : "");
    flow(note, FLAG_COLUMN, flow(flag->help, FLAG_COLUMN, column));
    putchar('\n');
}

void help_command(const struct command *command)
{
    if (!command->operand)
        printf("Usage: sluice %s [FLAGS]\n", command->name);
    else if (command->passes_on)
        printf("Usage: sluice %s [FLAGS] %s\n", command->name, command->operand);
    else
        printf("Usage: sluice %s %s [FLAGS]\n", command->name, command->operand);
    paragraph(command->description);
    for (const struct flag_group *const *group = command->groups; *group; group++) {
        printf("\n%s:\n", (*group)->title);
        for (const struct flag *flag = (*group)->flags; flag->name; flag++)
            describe_flag(flag);
    }
}

void help_program(const struct command *const *commands)
{
    puts("Usage: sluice COMMAND MODEL [FLAGS]");
    paragraph("Sluice runs language models that are larger than memory.");
    puts("\nCommands:");
    for (; *commands; commands++)
        printf("  %-10s %s\n", (*commands)->name, (*commands)->summary);
    paragraph(
        "MODEL is a GGUF file (any shard), a checkpoint folder, or org/repo[:QUANT] on the Hugging Face "
        "hub. For example:");
    puts("\n  sluice generate HuggingFaceTB/SmolLM2-135M-Instruct --budget 200M --prompt Hi");
    paragraph("'sluice COMMAND --help' lists a command's flags. 'sluice --version' shows the version.");
}
