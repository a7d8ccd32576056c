#include "cli/models.h"

bool models_fail(struct console *console, const sl_error *error)
{
    if (error->status == SL_ERROR_CANCELLED)
        console_notice(console, "the download was interrupted; run the same command to resume it");
    return false;
}

bool models_open(struct models *models, model_opener *opener, const struct arguments *arguments,
                 struct console *console, sl_error *error)
{
    *models =
        (struct models){opener(arguments->model, &console->observer, error), .options = arguments->engine};
    if (!models->model)
        return models_fail(console, error);
    if (arguments->drafter)
        models->drafter = sl_drafter_open(arguments->drafter, &console->observer, error);
    bool ok = arguments->drafter ? models->drafter != NULL
                                 : sl_drafter_find(models->model, &models->options, &models->drafter, error);
    models->options.drafter = models->drafter;
    return ok || models_fail(console, error);
}

void models_close(struct models *models)
{
    sl_model_close(models->drafter);
    sl_model_close(models->model);
}
