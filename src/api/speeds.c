/* Measuring speeds, and predicting from them. */
#include "api/speeds.h"

#include "api/specimen.h"
#include "base/observer.h"
#include "base/os/os.h"
#include "base/pool.h"
#include "plan/prediction.h"

#include <stdlib.h>

enum { MOST_SECONDS = 3600, WORTH_SAVING_BYTES = 256 * MIB, WORTH_SAVING_SECONDS = 1 };

bool api_settle(struct settled *settled, const sl_engine_options *given, sl_error *error)
{
    *settled = (struct settled){.options = given ? *given : (sl_engine_options){0}};
    sl_engine_options *options = &settled->options;
    if (options->observer)
        settled->observer = *options->observer;
    options->observer = &settled->observer;
    if (!options->threads)
        options->threads = MIN(os_core_count(), POOL_THREAD_LIMIT);
    return options->threads <= POOL_THREAD_LIMIT ||
           FAIL(error, SL_ERROR_ARGUMENT, "%u threads are too many; use at most %d", options->threads,
                POOL_THREAD_LIMIT);
}

bool api_check_seconds(double seconds, sl_error *error)
{
    return (seconds > 0 && seconds <= MOST_SECONDS) ||
           FAIL(error, SL_ERROR_ARGUMENT, "cannot measure for %g seconds; give more than 0, up to %d",
                seconds, MOST_SECONDS);
}

static struct model_layout *layout_for(const sl_model *model, const sl_engine_options *options,
                                       sl_error *error)
{
    struct model_layout *layout = api_check_whole(model, error) ? layout_create(model->catalog, error) : NULL;
    if (!layout ||
        layout_choose_kv(layout, options->kv_bits ? options->kv_bits : 16, options->kv_budget, error))
        return layout;
    layout_free(layout);
    return NULL;
}

bool api_measure_all(struct speeds_order order, struct sl_speeds *out, sl_error *error)
{
    for (size_t i = 0; i < DTYPE_LIMIT; i++)
        order.types[i] = true;
    for (size_t i = 0; i < KV_WIDTHS; i++)
        order.kv_widths[i] = true;
    if (!speeds_measure(&order, out, error))
        return false;
    if (order.memory >= WORTH_SAVING_BYTES && order.seconds >= WORTH_SAVING_SECONDS &&
        !speeds_were_crowded(out))
        speeds_save(out, order.options);
    return true;
}

static bool measure_for(const sl_model *model, struct speeds_order order, struct sl_speeds *out,
                        sl_error *error)
{
    struct model_layout *layout = layout_for(model, order.options, error);
    if (!layout)
        return false;
    prediction_order(layout, &order);
    layout_free(layout);
    /* A model that is smaller than the pool gets help from the caches too. */
    order.memory = MIN(order.memory, catalog_file_bytes(model->catalog) + SPEEDS_LEAST_MEMORY);
    return speeds_measure(&order, out, error);
}

/* A disk that cannot be tried leaves the kernels to measure. */
static bool measure(const sl_model *model, struct speeds_order order, struct sl_speeds *out, sl_error *error)
{
    struct specimen specimen;
    if (specimen_open(&specimen, model, order.seconds, order.options->observer, error))
        order.file = &specimen.file;
    else if (error->status == SL_ERROR_CANCELLED)
        return false;
    else
        observer_notice(order.options->observer, "the disk's speed is unknown: %s", error->message);
    bool ok = model ? measure_for(model, order, out, error) : api_measure_all(order, out, error);
    if (ok && speeds_were_crowded(out))
        observer_notice(order.options->observer,
                        "other work took %.0f%% of the threads' time, so speeds are those of a busy machine",
                        100 * out->crowding);
    if (order.file)
        specimen_close(&specimen);
    return ok;
}

sl_speeds *sl_speeds_measure(const sl_model *model, const sl_engine_options *options, uint64_t memory,
                             double seconds, sl_error *error)
{
    struct settled settled;
    bool ok = api_settle(&settled, options, error) && api_check_seconds(seconds, error);
    sl_speeds *speeds = ok ? allocate(1, sizeof *speeds, error) : NULL;
    if (speeds &&
        measure(model, (struct speeds_order){&settled.options, .memory = memory, .seconds = seconds}, speeds,
                error))
        return speeds;
    free(speeds);
    return NULL;
}

sl_speeds *sl_speeds_recall(const sl_engine_options *options, sl_error *error)
{
    struct settled settled;
    sl_speeds *speeds = api_settle(&settled, options, error) ? allocate(1, sizeof *speeds, error) : NULL;
    if (!speeds || speeds_load(speeds, &settled.options))
        return speeds;
    error_set(error, SL_ERROR_NOT_FOUND,
              "this machine's speeds were not measured lately; run 'sluice doctor'");
    free(speeds);
    return NULL;
}

sl_prediction *sl_predict(const sl_model *model, const sl_engine_options *options, const sl_plan *plan,
                          const sl_speeds *speeds, sl_error *error)
{
    struct settled settled;
    struct model_layout *layout =
        api_settle(&settled, options, error) ? layout_for(model, &settled.options, error) : NULL;
    sl_prediction *prediction = layout ? allocate(1, sizeof *prediction, error) : NULL;
    if (prediction && !prediction_make(layout, plan, speeds, settled.options.read_limit, prediction, error)) {
        free(prediction);
        prediction = NULL;
    }
    layout_free(layout);
    return prediction;
}
