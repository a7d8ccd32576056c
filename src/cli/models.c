#include "cli/models.h"

#include "cli/term/console.h"
#include "sluice_discovery.h"

bool models_fail(struct console *console, const sl_error *error)
{
    if (error->status == SL_ERROR_CANCELLED)
        console_notice(console, "the download was interrupted; run the same command to resume it");
    return false;
}

/* The model is NULL if it did not open. */
static bool start_from(struct models *models, sl_model *model, const struct arguments *arguments,
                       struct console *console, sl_error *error)
{
    *models = (struct models){model, .options = arguments->engine};
    if (!models->model)
        return models_fail(console, error);
    bool ok = arguments->drafter
                  ? (models->drafter = sl_drafter_open(arguments->drafter, &console->observer, error)) != NULL
                  : sl_drafter_find(models->model, &models->options, &models->drafter, error);
    models->options.drafter = models->drafter;
    return ok || models_fail(console, error);
}

bool models_open(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error)
{
    return start_from(models, sl_model_open(arguments->model, &console->observer, error), arguments, console,
                      error);
}

bool models_peek(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error)
{
    return start_from(models, sl_model_peek(arguments->model, &console->observer, error), arguments, console,
                      error);
}

void models_close(struct models *models)
{
    sl_model_close(models->drafter);
    sl_model_close(models->model);
}
