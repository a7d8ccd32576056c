#include "models.h"

#include "console.h"

bool models_open(struct models *models, const struct arguments *arguments, struct console *console,
                 sl_error *error)
{
    *models = (struct models){sl_model_open(arguments->model, &console->observer, error),
                              .options = arguments->engine};
    if (!models->model || !arguments->drafter)
        return models->model != NULL;
    models->options.drafter = models->drafter = sl_model_open(arguments->drafter, &console->observer, error);
    return models->drafter != NULL;
}

void models_close(struct models *models)
{
    sl_model_close(models->drafter);
    sl_model_close(models->model);
}
