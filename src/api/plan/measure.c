/* The public calls that probe the machine, and the verdict on a run against its ceilings. */
#include "api/plan/planning.h"
#include "api/plan/probe_file.h"
#include "api/resolve.h"
#include "base/os/os.h"
#include "plan/prediction.h"
#include "store/io/reader.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Ceilings */

static bool runs_on_gpu(const sl_model *model, sl_engine_options options)
{
    if (options.device && strcmp(options.device, "auto") != 0)
        return strcmp(options.device, "cuda") == 0;
    options.observer = NULL;
    sl_plan *plan = model ? sl_model_plan(model, &options, 0, &(sl_error){0}) : NULL;
    bool on_gpu = plan && plan->link > 0;
    free(plan);
    return on_gpu;
}

static bool measure_ceilings(const sl_model *model, const sl_engine_options *options, double seconds,
                             sl_ceilings *ceilings, sl_error *error)
{
    bool on_gpu = runs_on_gpu(model, *options);
    uint64_t held = PLANNER_PROGRAM_BYTES + READER_BYTES + (model ? api_text_bytes(model) : 0) +
                    (options->drafter && options->drafter != model ? api_text_bytes(options->drafter) : 0) +
                    (on_gpu ? GPU_HOST_BYTES : cpu_bytes(options->threads));
    if (options->budget < held + PROBE_LEAST_MEMORY)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a budget of %s is too small to measure the machine; the smallest that works is %s",
                    size_text(options->budget).text, size_text(held + PROBE_LEAST_MEMORY).text);
    os_trim_heap();
    struct probe_file file;
    if (!probe_file_open(&file, model ? model->catalog : NULL, false, seconds, options->observer, error))
        return false;
    struct gpu_info *gpu = on_gpu ? gpu_open(error) : NULL;
    struct probe_order order = {.options = options,
                                .gpu = gpu,
                                .file = &file.file,
                                .memory = options->budget - held,
                                .model_bytes = model ? catalog_file_bytes(model->catalog) : 0,
                                .seconds = seconds};
    memset(order.types, true, DTYPE_COUNT * sizeof *order.types);
    bool ok = (gpu || !on_gpu) && probe_run(&order, NULL, ceilings, error);
    gpu_close(gpu);
    probe_file_close(&file);
    return ok;
}

sl_ceilings *sl_measure(const sl_model *model, const sl_engine_options *given_options, double seconds,
                        sl_error *error)
{
    sl_engine_options options;
    if (!planning_check_seconds(seconds, error) || !planning_options(&options, given_options, error) ||
        !cpu_kernels(options.kernels, error) || (model && !api_check_weights(model, error)))
        return NULL;
    if (model && !model->catalog->tensor_count) {
        error_set(error, SL_ERROR_ARGUMENT, "%s has no weights to read; name a whole model",
                  model->catalog->path);
        return NULL;
    }
    options.budget = budget_within_limit(options.budget, NULL);
    if (!options.budget)
        options.budget = round_down(os_available_memory() / 2, MIB);
    sl_ceilings ceilings = {0};
    if (!measure_ceilings(model, &options, seconds, &ceilings, error))
        return NULL;
    ceilings.budget = options.budget;
    ceilings.threads = options.threads;
    if (options.read_limit)
        ceilings.disk = fmin(ceilings.disk, (double)options.read_limit);
    return planning_result(&ceilings, sizeof ceilings, error);
}

static double seconds_for(uint64_t amount, double rate)
{
    return amount ? (double)amount / rate : 0;
}

double sl_share(const sl_ceilings *ceilings, const sl_result *result, sl_stage stage, sl_limit limit)
{
    bool prefill = stage == SL_STAGE_PREFILL;
    const sl_work *work = prefill ? &result->prefill_work : &result->decode_work;
    double seconds = prefill ? result->prefill_seconds : result->decode_seconds;
    if ((!prefill && stage != SL_STAGE_DECODE) || !work->memory_bytes || seconds <= 0)
        return NAN;
    switch (limit) {
    case SL_LIMIT_DISK:
        return seconds_for(prefill ? result->prefill_bytes_read : result->decode_bytes_read, ceilings->disk) /
               seconds;
    case SL_LIMIT_MEMORY: return seconds_for(work->memory_bytes, ceilings->memory) / seconds;
    case SL_LIMIT_ARITHMETIC: /* both kinds run on the same cores, so their times add up */
        return (seconds_for(work->integer_multiply_adds, ceilings->integer_multiply_adds) +
                seconds_for(work->float_multiply_adds, ceilings->float_multiply_adds)) /
               seconds;
    case SL_LIMIT_LINK:
        return ceilings->link > 0 ? seconds_for(work->link_bytes, ceilings->link) / seconds : NAN;
    default: return NAN;
    }
}

sl_limit sl_verdict(const sl_ceilings *ceilings, const sl_result *result, sl_stage stage, double *share)
{
    sl_limit binding = SL_LIMIT_NONE;
    *share = NAN;
    for (sl_limit limit = SL_LIMIT_DISK; limit <= SL_LIMIT_LINK; limit++) {
        double reached = sl_share(ceilings, result, stage, limit);
        if (reached > (binding ? *share : 0)) {
            binding = limit;
            *share = reached;
        }
    }
    return binding;
}

/* Speeds */

/* Times only the kernels that the model and its drafter use, on the device that would run them. */
static bool measure_for_model(const sl_model *model, struct probe_order order, struct machine *machine,
                              sl_error *error)
{
    struct planner planner = {0};
    sl_engine_options quiet = *order.options;
    quiet.observer = NULL;
    bool ok = planning_start(model, &quiet, &planner, error);
    if (ok) {
        prediction_order(&planner, &order);
        order.gpu = planner.gpu;
        machine->cpu = planner.machine.cpu; /* beside a GPU, the saved or nominal costs serve for its share */
        order.model_bytes = catalog_file_bytes(model->catalog);
        ok = probe_run(&order, machine, &(sl_ceilings){0}, error);
    }
    planner_free(&planner);
    return ok;
}

sl_speeds *sl_speeds_measure(const sl_model *model, const sl_engine_options *given_options, uint64_t memory,
                             double seconds, sl_error *error)
{
    sl_engine_options options;
    if (!planning_options(&options, given_options, error) || !planning_check_seconds(seconds, error))
        return NULL;
    memory = saturating_sub(memory, cpu_bytes(options.threads) + READER_BYTES);
    struct probe_order order = {&options, .memory = memory, .seconds = seconds};
    struct probe_file file;
    if (probe_file_open(&file, model ? model->catalog : NULL, true, seconds, options.observer, error))
        order.file = &file.file;
    else if (error->status == SL_ERROR_CANCELLED)
        return NULL;
    else
        observer_notice(options.observer, "the disk's speed is unknown: %s", error->message);
    sl_speeds speeds = {0};
    bool ok = model ? measure_for_model(model, order, &speeds.machine, error)
                    : probe_everything(order, &speeds.machine, error);
    probe_file_close(&file);
    if (ok && machine_was_busy(&speeds.machine))
        ok =
            FAIL(error, SL_ERROR_MEMORY,
                 "the machine is too busy to measure: other work took %.0f%% of the threads' time; ask again "
                 "when it is idle",
                 100 * speeds.machine.crowding);
    return ok ? planning_result(&speeds, sizeof speeds, error) : NULL;
}

sl_speeds *sl_speeds_recall(const sl_engine_options *given_options, sl_error *error)
{
    sl_engine_options options;
    sl_speeds speeds;
    if (!planning_options(&options, given_options, error))
        return NULL;
    if (machine_load(&speeds.machine, options.threads, options.kernels))
        return planning_result(&speeds, sizeof speeds, error);
    error_set(error, SL_ERROR_NOT_FOUND,
              "this machine's speeds were not measured lately; run 'sluice doctor'");
    return NULL;
}

sl_speeds *sl_speeds_typical(const sl_engine_options *given_options, sl_error *error)
{
    sl_engine_options options;
    if (!planning_options(&options, given_options, error))
        return NULL;
    sl_speeds speeds = {machine_nominal(MIN(options.threads, os_core_count()))};
    return planning_result(&speeds, sizeof speeds, error);
}

bool api_speeds_expired(const sl_speeds *speeds)
{
    return machine_has_expired(&speeds->machine);
}

sl_gpu *sl_gpu_probe(sl_error *error)
{
    struct gpu_info *gpu = gpu_open(error);
    sl_gpu *out = gpu ? allocate(1, sizeof *out + strlen(gpu->name) + 1, error) : NULL;
    if (out)
        *out = (sl_gpu){.name = memcpy(out + 1, gpu->name, strlen(gpu->name)),
                        .memory = gpu->memory,
                        .free_memory = gpu->available,
                        .major = gpu->major,
                        .minor = gpu->minor,
                        .link = gpu->link_rate};
    gpu_close(gpu);
    return out;
}
