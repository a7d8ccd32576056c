#include "engine/engine.h"

#include "base/observer.h"
#include "base/os/os.h"
#include "plan/forecast.h"

#include <stdlib.h>

static void stop(struct engine *engine)
{
    if (engine->drafter)
        engine->drafter->close(engine->drafter);
    engine->drafter = NULL;
    prefixes_close(engine->prefixes);
    model_close(engine->model);
    if (engine->device)
        engine->device->close(engine->device);
    engine->model = NULL;
    engine->device = NULL;
}

static bool start_drafters(struct engine *engine, const sl_plan *plan, sl_error *error)
{
    const struct budget *budget = &engine->budget;
    lessons_init(&engine->lessons);
    if (!budget_drafts(budget))
        return true;
    engine->lessons_key = forecast_key(budget, plan, engine->kernels, engine->reading);
    lessons_load(&engine->lessons, engine->lessons_key);
    struct premises premises = {engine->device, &engine->ledger, engine->reading,
                                &engine->drafter_bytes_read};
    if (budget->sibling)
        engine->drafter = sibling_open(budget->sibling, premises, error);
    if (budget->head)
        engine->drafter = head_open(budget->head, premises, error);
    return engine->drafter || !budget_has_drafter(budget);
}

bool engine_rest_drafter(struct engine *engine)
{
    if (!engine->drafter || engine->drafter_lent || !engine->drafter->awake)
        return false;
    engine->drafter->sleep(engine->drafter);
    return !engine->drafter->awake;
}

void engine_keep_lessons(struct engine *engine, double seconds)
{
    engine->unsaved_seconds += seconds;
    if (engine->unsaved_seconds < 1 || !budget_drafts(&engine->budget))
        return;
    lessons_save(&engine->lessons, engine->lessons_key);
    engine->unsaved_seconds = 0;
}

bool engine_start(struct engine *engine, const sl_plan *plan, sl_error *error)
{
    if (engine->model)
        return true;
    const struct budget *budget = &engine->budget;
    engine->gpu_ledger = (struct ledger){.budget = budget->gpu_bytes, .of_gpu = true};
    engine->device = budget->card ? card_device(budget->card, &engine->gpu_ledger, error)
                                  : cpu_open(engine->kernels, budget->threads, &engine->ledger, error);
    if (engine->device)
        engine->model = model_open(budget->blueprint, engine->disk, engine->device, &engine->ledger, error);
    if (!engine->model || !start_drafters(engine, plan, error)) {
        stop(engine);
        return false;
    }
    engine->model->spill_options.reading = engine->reading;
    return true;
}

/* Idle pages take their room from weights, so unless both fit they get a third of what is spare. */
bool engine_cache_prefixes(struct engine *engine, const sl_plan *plan, struct prefix_options options,
                           sl_error *error)
{
    options.idle_limit =
        MAX((plan->budget - plan->smallest_budget) / 3, saturating_sub(plan->budget, plan->resident_budget));
    options.kernels = engine->kernels;
    engine->prefixes = prefixes_open(engine->model, options, error);
    return engine->prefixes != NULL;
}

struct meters engine_meters(const struct engine *engine)
{
    return (struct meters){os_seconds(), store_seconds_waited(engine->model->store),
                           engine->disk->bytes_requested + engine->drafter_bytes_read,
                           store_counts(engine->model->store), engine->device->done};
}

static bool prepare(struct engine *engine, const sl_engine_options *options, sl_error *error)
{
    const struct blueprint *blueprint = engine->budget.blueprint;
    const struct catalog *catalog = blueprint->catalog;
    engine->kernels =
        engine->budget.card ? engine->budget.card->kernels : cpu_kernels(options->kernels, error);
    if (!engine->kernels || !sampling_defaults(catalog, &engine->defaults, error) ||
        !suppression_load(catalog, blueprint->vocabulary, &engine->defaults.suppressed, error))
        return false;
    engine->candidates = allocate(blueprint->vocabulary, sizeof *engine->candidates, error);
    engine->penalized = allocate(blueprint->vocabulary, sizeof *engine->penalized, error);
    if (!engine->candidates || !engine->penalized)
        return false;
    if (engine->budget.drafting.accept_top_k > 1)
        observer_notice(options->observer,
                        "lossy: drafts are accepted from the model's top %u, so the text is not what the "
                        "model alone would write",
                        engine->budget.drafting.accept_top_k);
    struct reader_options reading = {options->io, options->read_limit, .observer = options->observer};
    engine->disk = reader_open(catalog->files, catalog->file_count, reading, error);
    if (!engine->disk)
        return false;
    engine->reading = (struct reader_options){engine->disk->name, .rate = options->read_limit};
    return true;
}

struct engine *engine_open(const struct budget *budget, const struct tokenizer *tokenizer,
                           const sl_engine_options *options, sl_error *error)
{
    struct engine *engine = allocate(1, sizeof *engine, error);
    if (!engine)
        return NULL;
    *engine = (struct engine){tokenizer, options->observer, .budget = *budget, .scheduler.max_batch = 1};
    /* A budget that does not cover even this is refused with the first plan, which names one that would do.
     */
    uint64_t overhead = budget_overhead(budget) + budget->text_bytes;
    engine->ledger = (struct ledger){budget->bytes, .used = MIN(overhead, budget->bytes)};
    engine->pressure = pressure_create(budget_whole(budget), 0);
    if (prepare(engine, options, error))
        return engine;
    engine_close(engine);
    return NULL;
}

void engine_close(struct engine *engine)
{
    if (!engine)
        return;
    if (engine->model)
        stop(engine);
    if (engine->disk)
        engine->disk->close(engine->disk);
    free(engine->defaults.suppressed.items);
    free(engine->candidates);
    free(engine->penalized);
    free(engine);
}
