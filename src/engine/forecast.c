#include "engine/forecast.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

/* Bytes a second on a modest laptop. Only the first round goes by them, and then mostly by their ratio. */
static const double MEMORY_RATE = 20e9, DISK_RATE = 2e9, LOAD_RATE = 1e9;

/* A row's arithmetic against the time that the weights take to come from memory. Floats are the wider for the
 * same arithmetic, and rows share fewer of their experts. */
static const double QUANTIZED_ROW_SHARE = 0.3, FLOAT_ROW_SHARE = 0.15, EXPERT_ROW_SHARE = 0.6;

struct footprint footprint_of(const struct blueprint *blueprint)
{
    const struct description *d = &blueprint->description;
    double experts = (double)inventory_bundle_bytes(&blueprint->inventory);
    return (struct footprint){(double)inventory_slab_bytes(&blueprint->inventory), experts,
                              experts * d->active_experts / MAX(d->experts, 1),
                              dtypes[blueprint->output.type].block_length == 1};
}

static struct shape in_memory(struct footprint model)
{
    double used = model.dense + model.active_experts,
           share = model.floats ? FLOAT_ROW_SHARE : QUANTIZED_ROW_SHARE;
    return (struct shape){.busy = used / MEMORY_RATE,
                          .row_share =
                              (model.dense * share + model.active_experts * EXPERT_ROW_SHARE) / used};
}

struct forecast forecast_costs(const sl_plan *plan, struct footprint target, struct footprint drafter)
{
    struct forecast forecast = {.target = in_memory(target)};
    double uncached = target.experts > 0 ? fmax(1 - (double)plan->expert_cache / target.experts, 0) : 0;
    forecast.target.sweep = (double)plan->streamed_bytes / DISK_RATE;
    /* Routing is skewed: a cache of a quarter of the experts misses about a quarter of the time. */
    forecast.target.misses = target.active_experts * pow(uncached, 5) / DISK_RATE;
    if (drafter.dense == 0)
        return forecast;

    forecast.drafter = in_memory(drafter);
    forecast.load_seconds = (drafter.dense + drafter.experts) / LOAD_RATE;
    double held = (double)plan->drafter;
    if (plan->streamed_bytes)
        forecast.crowding = fmin(held / (double)plan->streamed_bytes, 1);
    else if (uncached > 0)
        forecast.crowding = held / (held + (double)plan->expert_cache);
    return forecast;
}

uint64_t forecast_key(const struct budget *budget, const sl_plan *plan, const char *kernels,
                      struct reader_options reading)
{
    char host[256] = "", text[512];
    gethostname(host, sizeof host - 1);
    /* The default budget follows free memory, so it is never quite the same twice. */
    double room = round(8 * log2((double)MIN(plan->budget, plan->resident_budget)));
    snprintf(text, sizeof text, "%s %s %s %s %g %u %g %u %g %u", SLUICE_VERSION, host, kernels,
             reading.method, (double)reading.rate, budget->threads, room, budget->blueprint->kv_bits,
             (double)budget->blueprint->kv_budget, budget->drafting.accept_top_k);
    uint64_t key = catalog_fingerprint(budget->blueprint->catalog, XXH3_64bits(text, strlen(text)));
    return budget->sibling ? catalog_fingerprint(budget->sibling->blueprint->catalog, key) : key;
}
