/* sluice models */
#include "command.h"
#include "console.h"
#include "failure.h"

#include <stdio.h>

#define ROW "%-18s %-18s %s\n"

static bool check(const struct arguments *arguments, sl_error *error)
{
    return arguments->families ||
           FAIL_USAGE(error,
                      "models has nothing to list; 'sluice models --families' shows what is supported");
}

static void print_family(void *context, const sl_family *family)
{
    (void)context;
    printf(ROW, family->name, family->architecture ? family->architecture : "-",
           family->packs ? "yes" : "no");
}

static bool list(const struct arguments *arguments, struct console *console, sl_error *error)
{
    (void)arguments;
    (void)console;
    printf(ROW, "FAMILY", "GGUF", "PACK");
    sl_families(print_family, NULL);
    return console_flush(error);
}

static const struct flag flags[] = {
    {"--families", NULL, FLAG_SWITCH, ARGUMENT(families), .help = "List the families that Sluice runs."},
    {"--help", NULL, FLAG_SWITCH, ARGUMENT(help), .help = "Show this help.", .alias = "-h"},
    {0},
};

const struct command models_command = {
    .name = "models",
    .summary = "List the supported model families",
    .description = "With --families, prints a line for each family: its model_type in config.json, the "
                   "architecture under which it loads from GGUF, if any, and whether pack converts it.",
    .groups = (const struct flag_group *const[]){&(const struct flag_group){"General", flags}, NULL},
    .check = check,
    .run = list,
};
