/* The model and the drafter that a command line names. */
#pragma once

#include "cli/args/command.h"

struct models {
    sl_model *model, *drafter;
    sl_engine_options options; /* the command line's, with the drafter in them */
};

/* sl_model_open, or sl_model_peek for a model that will not run. */
typedef sl_model *model_opener(const char *name, const sl_observer *observer, sl_error *error);

/* Call models_close even after a failure. */
bool models_open(struct models *models, model_opener *opener, const struct arguments *arguments,
                 struct console *console, sl_error *error);
void models_close(struct models *models);

/* Call it when a model fails to open or download. If Ctrl-C was the cause, it says how to resume. Returns
 * false. */
bool models_fail(struct console *console, const sl_error *error);
