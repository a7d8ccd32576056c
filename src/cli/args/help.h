/* What the program says of itself, in a terminal (help.c) and as a man page (man.c). */
#pragma once

#include "cli/args/command.h"

#define HELP_PURPOSE "Sluice runs language models that are larger than memory."
#define HELP_MODEL                                                                                           \
    "MODEL is a GGUF file (any shard), a checkpoint folder, or org/repo[:QUANT] on the Hugging Face hub."

void help_describe(const struct command *command);
void man_print(void);

struct phrase {
    char text[160];
};

/* Such as "a, b or c". `choices` ends with NULL. */
struct phrase help_choices(const char *const *choices);

/* What follows a command's name in its usage. */
struct phrase help_usage(const struct command *command);

/* What a flag's help leaves out: its choices or its alias. */
struct phrase help_note(const struct flag *flag);
