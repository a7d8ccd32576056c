#include "cli/models.h"

#include "sluice_discovery.h"

bool models_fail(struct console *console, const sl_error *error)
{
    if (error->status == SL_ERROR_CANCELLED)
        console_notice(console, "the download was interrupted; run the same command to resume it");
    return false;
}

/* `model` is NULL if it did not open. */
static bool add_drafter(struct models *models, sl_model *model, const struct arguments *arguments,
                        struct console *console, sl_error *error)
{
    *models = (struct models){model, .options = arguments->engine};
    if (!models->model)
        return models_fail(console, error);
    if (arguments->drafter)
        models->drafter = sl_drafter_open(arguments->drafter, &console->observer, error);
    bool ok = arguments->drafter ? models->drafter != NULL
                                 : sl_drafter_find(model, &models->options, &models->drafter, error);
    models->options.drafter = models->drafter;
    return ok || models_fail(console, error);
}

bool models_open(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error)
{
    return add_drafter(models, sl_model_open(arguments->model, &console->observer, error), arguments, console,
                       error);
}

bool models_peek(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error)
{
    return add_drafter(models, sl_model_peek(arguments->model, &console->observer, error), arguments, console,
                       error);
}

void models_close(struct models *models)
{
    sl_model_close(models->drafter);
    sl_model_close(models->model);
}
