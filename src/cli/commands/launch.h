/* Starting a coding agent against a running server, with nothing changed but its own environment and
 * arguments. */
#pragma once

#include "cli/args/command.h"

struct setting {
    const char *name, *value; /* a NULL name ends a list */
};

/* What the server says of itself. */
struct target {
    char url[512], model[256];
    long window;     /* in tokens */
    const char *key; /* a placeholder if there is none, since the clients insist */
};

/* Refuses a window below `least`, in which the client would summarize its conversation again and again. */
bool target_find(const struct arguments *arguments, long least, struct target *target, sl_error *error);

/* As lines for a shell. */
void launch_print_environment(const struct setting *environment);

/* Becomes the program, with `words` and then the command line's own. It returns only if that fails. */
bool launch(const char *program, const char *const *words, const struct setting *environment,
            const struct arguments *arguments, sl_error *error);

extern const struct flag_group launch_flags;
bool launch_check(const struct arguments *arguments, sl_error *error);
