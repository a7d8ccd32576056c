#include "engine/placement.h"

#include "base/observer.h"
#include "engine/forecast.h"

#include <math.h>
#include <string.h>

enum {
    /* The CPU has a reply from a smaller model before a GPU has started. */
    WORTH_A_GPU = 256 * MIB,
    /* A display and other programs may want some more. */
    LEFT_BY_DEFAULT = 256 * MIB,
};

static bool take_card(struct budget *budget, const sl_engine_options *options, sl_error *error)
{
    struct card *card = budget->card = card_open(error);
    if (!card)
        return false;
    uint64_t polite = round_down(card->available - MIN(LEFT_BY_DEFAULT, card->available / 8), MIB);
    budget->gpu_bytes = options->gpu_budget ? MIN(options->gpu_budget, card->available) : polite;
    if (options->gpu_budget > card->available)
        observer_notice(options->observer, "the %s has only %s free, so that is the GPU budget", card->name,
                        size_text(card->available).text);
    return true;
}

/* Infinite where it does not fit. */
static double usual_seconds(const struct budget *budget)
{
    sl_plan plan;
    return budget_plan(budget, 0, &plan, &(sl_error){0}) ? forecast_usual_request(budget, &plan) : INFINITY;
}

/* Merely asking the driver takes memory that is never given back. */
static void take_card_if_faster(struct budget *budget, const sl_engine_options *options)
{
    struct budget trial = *budget;
    sl_error cause;
    if (options->kernels || catalog_file_bytes(budget->blueprint->catalog) < WORTH_A_GPU ||
        !budget_init(&trial, options, &cause) ||
        trial.bytes < budget_smallest_without_head(&trial, 0) + CARD_HOST_BYTES)
        return;
    struct budget on_cpu = trial;
    on_cpu.host_bytes += CARD_HOST_BYTES;
    if (!take_card(&trial, options, &cause)) {
        if (cause.status == SL_ERROR_NOT_FOUND)
            return;
        observer_notice(options->observer, "running on the CPU: %s", cause.message);
    } else if (usual_seconds(&trial) < usual_seconds(&on_cpu)) {
        budget->card = trial.card;
        budget->gpu_bytes = trial.gpu_bytes;
        return;
    }
    card_close(trial.card);
    budget->host_bytes = on_cpu.host_bytes;
}

bool placement_choose(struct budget *budget, const sl_engine_options *options, sl_error *error)
{
    const char *device = options->device ? options->device : "auto";
    bool automatic = strcmp(device, "auto") == 0;
    if (strcmp(device, "cpu") == 0)
        return true;
    if (!automatic && strcmp(device, "cuda") != 0)
        return FAIL(error, SL_ERROR_ARGUMENT, "there is no device '%s'; choose from auto, cpu, cuda", device);
    if (!automatic && options->kernels)
        return FAIL(error, SL_ERROR_ARGUMENT, "--kernels is for the CPU; leave it out, or use --device cpu");
    if (!automatic)
        return take_card(budget, options, error);
    take_card_if_faster(budget, options);
    return true;
}
