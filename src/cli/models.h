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

/* The same for a model that will not run, whose weights are then left on the hub. */
bool models_peek(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error);
void models_close(struct models *models);

/* For a model that did not open or download: if Ctrl-C was the cause, says how to resume. Returns false. */
bool models_fail(struct console *console, const sl_error *error);
