#include "engine/engine.h"

#include "base/os.h"
#include "store/reader.h"

#include <stdlib.h>

static bool start(struct engine *engine, const sl_engine_options *options, sl_error *error)
{
    const struct budget *budget = &engine->budget;
    const struct catalog *catalog = budget->blueprint->catalog;
    sl_plan plan;
    if (!budget_plan(budget, 0, &plan, error) || !sampling_defaults(catalog, &engine->defaults, error) ||
        !ledger_charge(&engine->ledger, budget_overhead(budget) + budget->text_bytes, error))
        return false;
    os_trim_heap();

    engine->candidates = allocate(budget->blueprint->vocabulary, sizeof *engine->candidates, error);
    if (!engine->candidates)
        return false;
    engine->device = cpu_open(options->kernels, budget->threads, &engine->ledger, error);
    if (!engine->device)
        return false;
    engine->disk =
        reader_open(catalog->files, catalog->file_count,
                    (struct reader_options){options->io, options->read_limit, options->observer}, error);
    if (!engine->disk)
        return false;
    engine->model = model_open(budget->blueprint, engine->disk, engine->device, &engine->ledger, error);
    return engine->model != NULL;
}

struct engine *engine_open(const struct budget *budget, const struct tokenizer *tokenizer,
                           const sl_engine_options *options, sl_error *error)
{
    struct engine *engine = allocate(1, sizeof *engine, error);
    if (!engine)
        return NULL;
    *engine = (struct engine){tokenizer, options->observer, *budget, .ledger.budget = budget->bytes};
    if (start(engine, options, error))
        return engine;
    engine_close(engine);
    return NULL;
}

void engine_close(struct engine *engine)
{
    if (!engine)
        return;
    model_close(engine->model);
    if (engine->disk)
        engine->disk->close(engine->disk);
    if (engine->device)
        engine->device->close(engine->device);
    free(engine->candidates);
    free(engine);
}
