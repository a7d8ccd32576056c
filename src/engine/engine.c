#include "engine/engine.h"

#include "store/reader.h"

#include <stdlib.h>

static void stop(struct engine *engine)
{
    model_close(engine->model);
    if (engine->device)
        engine->device->close(engine->device);
    engine->model = NULL;
    engine->device = NULL;
}

bool engine_start(struct engine *engine, sl_error *error)
{
    if (engine->model)
        return true;
    const struct budget *budget = &engine->budget;
    engine->ledger = (struct ledger){.budget = budget->bytes};
    if (!ledger_charge(&engine->ledger, budget_overhead(budget) + budget->text_bytes, error))
        return false;
    engine->device = cpu_open(engine->kernels, budget->threads, &engine->ledger, error);
    if (engine->device)
        engine->model = model_open(budget->blueprint, engine->disk, engine->device, &engine->ledger, error);
    if (engine->model)
        engine->model->spill_options.reading = engine->reading;
    else
        stop(engine);
    return engine->model != NULL;
}

static bool prepare(struct engine *engine, const sl_engine_options *options, sl_error *error)
{
    const struct blueprint *blueprint = engine->budget.blueprint;
    const struct catalog *catalog = blueprint->catalog;
    engine->kernels = cpu_kernels(options->kernels, error);
    if (!engine->kernels || !sampling_defaults(catalog, &engine->defaults, error))
        return false;
    engine->candidates = allocate(blueprint->vocabulary, sizeof *engine->candidates, error);
    if (!engine->candidates)
        return false;
    struct reader_options reading = {options->io, options->read_limit, options->observer};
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
    *engine = (struct engine){tokenizer, options->observer, .budget = *budget};
    if (prepare(engine, options, error))
        return engine;
    engine_close(engine);
    return NULL;
}

void engine_close(struct engine *engine)
{
    if (!engine)
        return;
    stop(engine);
    if (engine->disk)
        engine->disk->close(engine->disk);
    free(engine->candidates);
    free(engine);
}
