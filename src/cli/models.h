/* The model and the drafter that a command line names. */
#pragma once

#include "cli/args/command.h"

struct models {
    sl_model *model, *drafter;
    sl_engine_options options; /* the command line's, with the drafter in them */
};

/* Call models_close even after a failure. */
bool models_open(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error);

/* Like models_open, for a model that will not run. If it is on the hub, its weights are not downloaded. */
bool models_peek(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error);
void models_close(struct models *models);

/* Call it when a model fails to open or download. If Ctrl-C was the cause, it says how to resume. Returns
 * false. */
bool models_fail(struct console *console, const sl_error *error);
