/* Opening and closing the engine, and its response to memory pressure. */
#include "engine/engine.h"

#include "base/os/os.h"
#include "plan/prediction.h"

#include <math.h>
#include <stdlib.h>

static void stop(struct engine *engine)
{
    if (engine->drafter)
        engine->drafter->close(engine->drafter);
    engine->drafter = NULL;
    prefix_cache_close(engine->prefix_cache);
    model_close(engine->model);
    if (engine->device && engine->device != engine->cpu)
        engine->device->close(engine->device);
    if (engine->cpu)
        engine->cpu->close(engine->cpu);
    engine->model = NULL;
    engine->device = engine->cpu = NULL;
}

static bool start_drafters(struct engine *engine, const sl_plan *plan, sl_error *error)
{
    const struct planner *planner = &engine->planner;
    spec_stats_init(&engine->spec_stats);
    if (!planner_drafts(planner))
        return true;
    engine->spec_stats_key = prediction_spec_key(planner, plan, engine->kernels, engine->reading);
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
    if (!engine->drafter || engine->drafter_in_use || !engine->drafter->awake)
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

static bool start_model(struct engine *engine, sl_error *error)
{
    const struct planner *planner = &engine->planner;
    engine->cpu = cpu_open(planner->gpu ? NULL : engine->kernels, planner->threads, &engine->ledger, error);
    engine->device =
        engine->cpu && planner->gpu ? gpu_device(planner->gpu, &engine->gpu_ledger, error) : engine->cpu;
    if (engine->device)
        engine->model = model_open(planner->layout, engine->disk, engine->device, &engine->ledger, error);
    return engine->model &&
           (!planner->gpu ||
            model_share_experts(engine->model, engine->cpu, planner->threads, planner->cpu_share, error));
}

bool engine_start(struct engine *engine, const sl_plan *plan, sl_error *error)
{
    if (engine->model)
        return true;
    const struct planner *planner = &engine->planner;
    engine->gpu_ledger = (struct ledger){
        planner->gpu_budget, .used = MIN(planner_gpu_overhead(planner), planner->gpu_budget), .is_gpu = true};
    if (!start_model(engine, error) || !start_drafters(engine, plan, error)) {
        stop(engine);
        return false;
    }
    engine->model->kv.spill_options.reading = engine->reading;
    return true;
}

/* Idle pages take their room from the weights, so unless both fit they get a third of what is spare. */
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

static bool open_sampler_and_disk(struct engine *engine, const sl_engine_options *options, sl_error *error)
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
    *engine = (struct engine){
        .tokenizer = tokenizer, .observer = options->observer, .planner = *planner, .scheduler.max_batch = 1};
    /* A budget below this overhead is refused with the first plan, which names one that would do. */
    uint64_t overhead = planner_overhead(planner) + planner->text_bytes;
    engine->ledger = (struct ledger){planner->budget, .used = MIN(overhead, planner->budget)};
    engine_keep_free(engine, 0);
    if (open_sampler_and_disk(engine, options, error))
        return engine;
    engine_close(engine);
    return NULL;
}

void engine_close(struct engine *engine)
{
    stop(engine);
    if (engine->disk)
        engine->disk->close(engine->disk);
    free(engine->defaults.suppressed.items);
    free(engine->candidates);
    free(engine->penalized);
    free(engine);
}

/* Memory pressure */

/* Checks come often enough to see a neighbour that grows at this rate before it has used up free memory. */
static const double FASTEST_GROWTH = 4e9; /* bytes a second */
static const double SHORTEST_PAUSE = 0.01, LONGEST_PAUSE = 1;

void engine_keep_free(struct engine *engine, uint64_t keep_free)
{
    if (keep_free) {
        engine->pressure = (struct pressure){.keep_free = keep_free, .undisturbed = UINT64_MAX};
        return;
    }
    struct process_memory memory = os_process_memory();
    uint64_t budget = planner_host_budget(&engine->planner);
    /* The kernel's own memory for the process counts against a cgroup, and looks like a neighbour's. */
    uint64_t kernel_bytes = 16 * MIB + budget / 256;
    engine->pressure = (struct pressure){
        .keep_free = MIN(memory.limit / 10, 512 * MIB),
        .undisturbed = saturating_sub(MAX(memory.held + memory.room, budget), kernel_bytes)};
}

static uint64_t committed(const struct ledger *ledger)
{
    return ledger->used - ledger->withheld;
}

/* Cached weights go first, and then idle prefixes. Both only cost speed, and return when there is room. */
static void give_back(struct engine *engine, struct ledger *ledger, uint64_t bytes)
{
    uint64_t target = saturating_sub(committed(ledger), bytes);
    ledger_withhold(ledger, bytes);
    if (engine->prefix_cache && committed(ledger) > target) {
        prefix_cache_drop_idle(engine->prefix_cache);
        ledger_withhold(ledger, saturating_sub(committed(ledger), target));
    }
    os_trim_heap();
}

void engine_relieve_pressure(struct engine *engine)
{
    struct pressure *pressure = &engine->pressure;
    bool shared = planner_shares_memory(&engine->planner);
    struct ledger *ledger = shared ? &engine->gpu_ledger : &engine->ledger;
    double now = os_seconds();
    if (now < pressure->next_check)
        return;
    if (engine->prefix_cache)
        prefix_cache_yield_disk(engine->prefix_cache);
    struct process_memory memory = os_process_memory();
    /* The system does not count what an integrated GPU holds as the process's. */
    if (shared)
        memory.held += committed(ledger);
    bool disturbed = memory.held + memory.room < pressure->undisturbed;
    /* Weights that are not read yet are charged already, and will take their memory from the system. */
    uint64_t untouched = saturating_sub(committed(ledger), memory.held);
    uint64_t wanted = pressure->keep_free + untouched;
    if (!disturbed)
        ledger_restore(ledger, ledger->withheld);
    else if (memory.room < wanted)
        give_back(engine, ledger, wanted + pressure->keep_free / 2 - memory.room);
    else
        ledger_restore(ledger,
                       saturating_sub(memory.room, wanted + pressure->keep_free + ledger_room(ledger)));
    double pause = (double)memory.room / FASTEST_GROWTH;
    pressure->next_check = now + fmin(fmax(pause, SHORTEST_PAUSE), LONGEST_PAUSE);
}

double engine_seconds_to_pressure_check(const struct engine *engine)
{
    return fmax(engine->pressure.next_check - os_seconds(), SHORTEST_PAUSE);
}
