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
    prefix_cache_close(engine->prefix_cache);
    model_close(engine->model);
    if (engine->device)
        engine->device->close(engine->device);
    engine->model = NULL;
    engine->device = NULL;
}

static bool start_drafters(struct engine *engine, const sl_plan *plan, sl_error *error)
{
    const struct planner *planner = &engine->planner;
    spec_stats_init(&engine->spec_stats);
    if (!planner_drafts(planner))
        return true;
    engine->spec_stats_key = forecast_key(planner, plan, engine->kernels, engine->reading);
    spec_stats_load(&engine->spec_stats, engine->spec_stats_key);
    struct drafter_env env = {engine->device, &engine->ledger, engine->reading, &engine->drafter_bytes_read};
    if (planner->draft_model)
        engine->drafter = draft_model_open(planner->draft_model, env, error);
    if (planner->head)
        engine->drafter = head_open(planner->head, env, error);
    return engine->drafter || !planner_has_drafter(planner);
}

bool engine_rest_drafter(struct engine *engine)
{
    if (!engine->drafter || engine->drafter_lent || !engine->drafter->awake)
        return false;
    engine->drafter->sleep(engine->drafter);
    return !engine->drafter->awake;
}

void engine_save_spec_stats(struct engine *engine, double seconds)
{
    engine->unsaved_seconds += seconds;
    if (engine->unsaved_seconds < 1 || !planner_drafts(&engine->planner))
        return;
    spec_stats_save(&engine->spec_stats, engine->spec_stats_key);
    engine->unsaved_seconds = 0;
}

bool engine_start(struct engine *engine, const sl_plan *plan, sl_error *error)
{
    if (engine->model)
        return true;
    const struct planner *planner = &engine->planner;
    engine->gpu_ledger = (struct ledger){.budget = planner->gpu_budget, .of_gpu = true};
    engine->device = planner->gpu ? gpu_device(planner->gpu, &engine->gpu_ledger, error)
                                  : cpu_open(engine->kernels, planner->threads, &engine->ledger, error);
    if (engine->device)
        engine->model = model_open(planner->layout, engine->disk, engine->device, &engine->ledger, error);
    if (!engine->model || !start_drafters(engine, plan, error)) {
        stop(engine);
        return false;
    }
    engine->model->kv.spill_options.reading = engine->reading;
    return true;
}

/* Idle pages take their room from weights, so unless both fit they get a third of what is spare. */
bool engine_open_prefix_cache(struct engine *engine, const sl_plan *plan, struct prefix_options options,
                              sl_error *error)
{
    options.idle_limit =
        MAX((plan->budget - plan->smallest_budget) / 3, saturating_sub(plan->budget, plan->resident_budget));
    if (options.folder && options.disk_limit &&
        !model_fingerprint(engine->model, engine->kernels, &options.key, error))
        return false;
    engine->prefix_cache = prefix_cache_open(&engine->model->kv, options, error);
    return engine->prefix_cache != NULL;
}

struct meters engine_meters(const struct engine *engine)
{
    return (struct meters){os_seconds(), store_seconds_waited(engine->model->store),
                           engine->disk->bytes_requested + engine->drafter_bytes_read,
                           store_counts(engine->model->store), engine->device->done};
}

static bool prepare(struct engine *engine, const sl_engine_options *options, sl_error *error)
{
    const struct model_layout *layout = engine->planner.layout;
    const struct catalog *catalog = layout->catalog;
    engine->kernels =
        engine->planner.gpu ? engine->planner.gpu->kernels : cpu_kernels(options->kernels, error);
    if (!engine->kernels || !sampling_defaults(catalog, &engine->defaults, error) ||
        !suppression_load(catalog, layout->vocab_size, &engine->defaults.suppressed, error))
        return false;
    engine->candidates = allocate(layout->vocab_size, sizeof *engine->candidates, error);
    engine->penalized = allocate(layout->vocab_size, sizeof *engine->penalized, error);
    if (!engine->candidates || !engine->penalized)
        return false;
    if (engine->planner.spec.accept_top_k > 1)
        observer_notice(options->observer,
                        "lossy: drafts are accepted from the model's top %u, so the text is not what the "
                        "model alone would write",
                        engine->planner.spec.accept_top_k);
    struct reader_options reading = {options->io, options->read_limit, .observer = options->observer};
    engine->disk = reader_open(catalog->files, catalog->file_count, reading, error);
    if (!engine->disk)
        return false;
    engine->reading = (struct reader_options){engine->disk->name, .rate = options->read_limit};
    return true;
}

struct engine *engine_open(const struct planner *planner, const struct tokenizer *tokenizer,
                           const sl_engine_options *options, sl_error *error)
{
    struct engine *engine = allocate(1, sizeof *engine, error);
    if (!engine)
        return NULL;
    *engine = (struct engine){tokenizer, options->observer, .planner = *planner, .scheduler.max_batch = 1};
    /* A budget that does not cover even this is refused with the first plan, which names one that would do.
     */
    uint64_t overhead = planner_overhead(planner) + planner->text_bytes;
    engine->ledger = (struct ledger){planner->budget, .used = MIN(overhead, planner->budget)};
    engine->pressure = pressure_create(planner_host_budget(planner), 0);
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
