/* The settings that /set changes. They have the names and the values of the flags. */
#pragma once

#include "cli/args/command.h"
#include "cli/chat/dialogue.h"

#include <stdio.h>

struct settings {
    struct arguments values; /* a copy of the command line's */
    char *stop;              /* from /set, in place of the command line's */
};

void settings_free(struct settings *settings);

/* `words` are a name and a value, which may be "default". The system message is the dialogue's. */
bool settings_set(struct settings *settings, struct dialogue *dialogue, const char *words, sl_error *error);

/* "on" or "off". */
bool settings_think(struct settings *settings, const char *word, sl_error *error);

/* Those in force, a line each. */
bool settings_print(const struct settings *settings, const struct dialogue *dialogue, const sl_model *model,
                    FILE *stream, sl_error *error);
