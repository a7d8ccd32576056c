#include "plan/probe/ceilings.h"
#include "api/model.h"
#include "backend/gpu.h"
#include "base/os/os.h"
#include "base/pool.h"
#include "plan/memory_plan.h"
#include "store/io/reader.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The program with its libraries, and the least in which the trials mean anything. */
enum { PROGRAM_BYTES = 18 * MIB, TRIAL_BYTES = 256 * KIB, MOST_SECONDS = 3600 };

static uint64_t text_bytes(const sl_model *model)
{
    if (!model)
        return 0;
    return catalog_bytes(model->catalog) +
           (model->tokenizer ? tokenizer_bytes(model->tokenizer) + chat_template_bytes(model->chat) : 0);
}

static uint64_t held_bytes(const sl_model *model, const sl_engine_options *options)
{
    return PROGRAM_BYTES + READER_BYTES + text_bytes(model) +
           (options->drafter == model ? 0 : text_bytes(options->drafter));
}

static bool settle_options(sl_engine_options *options, const sl_model *model, double seconds, sl_error *error)
{
    if (!(seconds > 0 && seconds <= MOST_SECONDS))
        return FAIL(error, SL_ERROR_ARGUMENT, "cannot measure for %g seconds; give more than 0, up to %d",
                    seconds, MOST_SECONDS);
    if (model && !model->catalog->tensor_count)
        return FAIL(error, SL_ERROR_ARGUMENT, "%s has no weights to read; name a whole model",
                    model->catalog->path);
    if (model && !api_check_weights(model, error))
        return false;
    if (options->threads > POOL_THREAD_LIMIT)
        return FAIL(error, SL_ERROR_ARGUMENT, "cannot measure with %u threads; use at most %d",
                    options->threads, POOL_THREAD_LIMIT);
    if (!options->threads)
        options->threads = MIN(os_core_count(), POOL_THREAD_LIMIT);
    options->budget = budget_within_limit(options->budget, NULL);
    if (!options->budget)
        options->budget = round_down(os_available_memory() / 2, MIB);
    uint64_t least = held_bytes(model, options) + cpu_bytes(options->threads) + TRIAL_BYTES;
    if (options->budget < least)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a budget of %s is too small to measure the machine; the smallest that works is %s",
                    size_text(options->budget).text, size_text(least).text);
    return cpu_kernels(options->kernels, error) != NULL;
}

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

static bool measure_with_gpu(struct probe *probe, double seconds)
{
    struct gpu_info *gpu =
        ledger_charge(&probe->ledger, GPU_HOST_BYTES, probe->error) ? gpu_open(probe->error) : NULL;
    if (!gpu)
        return false;
    uint64_t wanted = probe->options->gpu_budget;
    struct ledger ledger = {.budget = MIN(wanted ? wanted : gpu->available / 2, gpu->available),
                            .of_gpu = true};
    if (gpu->integrated) {
        ledger.budget = MIN(ledger.budget, ledger_room(&probe->ledger) / 2);
        probe->ledger.used += ledger.budget;
    }
    probe->ceilings->link = gpu->link_rate;
    probe->gpu = gpu_device(gpu, &ledger, probe->error);
    bool ok = probe->gpu && ceilings_measure(probe, seconds);
    if (probe->gpu)
        probe->gpu->close(probe->gpu);
    probe->gpu = NULL;
    gpu_close(gpu);
    return ok;
}

sl_ceilings *sl_measure(const sl_model *model, const sl_engine_options *options, double seconds,
                        sl_error *error)
{
    sl_engine_options settled = options ? *options : (sl_engine_options){0};
    if (!settle_options(&settled, model, seconds, error))
        return NULL;
    bool on_gpu = runs_on_gpu(model, settled);
    os_trim_heap();
    struct probe probe = {&settled, model ? model->catalog : NULL,
                          .ledger = {.budget = settled.budget, .used = held_bytes(model, &settled)},
                          .ceilings = allocate(1, sizeof(sl_ceilings), error), .error = error};
    if (probe.ceilings && (on_gpu ? measure_with_gpu : ceilings_measure)(&probe, seconds))
        return probe.ceilings;
    free(probe.ceilings);
    return NULL;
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
