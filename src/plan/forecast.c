#include "plan/forecast.h"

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

/* A modest GPU: its memory, the launches of a pass, and how much cheaper its rows are than a CPU's. */
static const double GPU_MEMORY_RATE = 400e9, GPU_PASS_SECONDS = 1e-3, GPU_ROW_GAIN = 16;

/* A CPU's memory, as a thread and all of them can read it; and the request that devices are compared on. */
static const double THREAD_RATE = 8e9, DESKTOP_MEMORY_RATE = 60e9, USUAL_PROMPT = 512, USUAL_REPLY = 256;

static struct footprint footprint_of(const struct blueprint *blueprint)
{
    const struct description *d = &blueprint->description;
    double experts = (double)inventory_bundle_bytes(&blueprint->inventory);
    return (struct footprint){(double)inventory_slab_bytes(&blueprint->inventory), experts,
                              experts * d->active_experts / MAX(d->experts, 1),
                              dtypes[blueprint->output.type].block_length == 1};
}

static struct shape in_memory(const sl_plan *plan, struct footprint model)
{
    double used = model.dense + model.active_experts,
           share = model.floats ? FLOAT_ROW_SHARE : QUANTIZED_ROW_SHARE;
    double row_share = (model.dense * share + model.active_experts * EXPERT_ROW_SHARE) / used;
    if (plan->link > 0)
        return (struct shape){.busy = used / GPU_MEMORY_RATE + GPU_PASS_SECONDS,
                              .row_share = row_share / GPU_ROW_GAIN};
    return (struct shape){.busy = used / MEMORY_RATE, .row_share = row_share};
}

static double uncached_share(struct footprint model, uint64_t cache)
{
    return model.experts > 0 ? fmax(1 - (double)cache / model.experts, 0) : 0;
}

/* Routing is skewed: a cache of a quarter of the experts misses about a quarter of the time. */
static double missed_bytes(struct footprint model, uint64_t cache)
{
    return model.active_experts * pow(uncached_share(model, cache), 5);
}

static struct shape streamed(const sl_plan *plan, struct footprint model)
{
    struct shape shape = in_memory(plan, model);
    shape.sweep = (double)(plan->streamed_bytes - plan->host_kept) / DISK_RATE;
    shape.misses = missed_bytes(model, plan->expert_cache + plan->host_expert_cache) / DISK_RATE;
    if (plan->link > 0) {
        shape.sweep = fmax(shape.sweep, (double)plan->streamed_bytes / plan->link);
        shape.misses += missed_bytes(model, plan->expert_cache) / plan->link;
    }
    return shape;
}

/* The prompt's reads are left out: they are one pass's. */
double forecast_usual_request(const struct budget *budget, const sl_plan *plan)
{
    struct shape shape = streamed(plan, footprint_of(budget->blueprint));
    if (!budget->card)
        shape.busy *= MEMORY_RATE / fmin(THREAD_RATE * budget->threads, DESKTOP_MEMORY_RATE);
    return shape.busy * shape.row_share * USUAL_PROMPT + shape_seconds(shape, 1) * USUAL_REPLY;
}

struct forecast forecast_costs(const sl_plan *plan, struct footprint target, struct footprint drafter)
{
    struct forecast forecast = {.target = streamed(plan, target)};
    if (drafter.dense == 0)
        return forecast;

    forecast.drafter = in_memory(plan, drafter);
    forecast.load_seconds = (drafter.dense + drafter.experts) / LOAD_RATE;
    double held = (double)plan->drafter;
    if (plan->streamed_bytes)
        forecast.crowding = fmin(held / (double)plan->streamed_bytes, 1);
    else if (uncached_share(target, plan->expert_cache) > 0)
        forecast.crowding = held / (held + (double)plan->expert_cache);
    return forecast;
}

static struct forecast forecast_with_head(const sl_plan *plan, struct footprint target,
                                          struct head_summary head)
{
    struct forecast forecast =
        forecast_costs(plan, target, (struct footprint){.dense = (double)head.step_bytes});
    forecast.load_seconds = (double)plan->drafter / LOAD_RATE;
    forecast.token_seconds = (double)head.token_bytes * QUANTIZED_ROW_SHARE /
                             (plan->link > 0 ? GPU_MEMORY_RATE * GPU_ROW_GAIN : MEMORY_RATE);
    forecast.opening = in_memory(plan, (struct footprint){.dense = (double)head.opening_bytes});
    forecast.opening.sweep = forecast.target.sweep * (double)head.borrowed_bytes / target.dense;
    forecast.opening_rows = head.block;
    if (head.block == 1)
        forecast.drafter.sweep = forecast.opening.sweep;
    return forecast;
}

struct forecast forecast_for(const struct budget *budget, const sl_plan *plan)
{
    struct footprint target = footprint_of(budget->blueprint);
    if (budget->head)
        return forecast_with_head(plan, target, head_summary(budget->head));
    return forecast_costs(plan, target,
                          budget->sibling ? footprint_of(budget->sibling->blueprint) : (struct footprint){0});
}

uint64_t forecast_key(const struct budget *budget, const sl_plan *plan, const char *kernels,
                      struct reader_options reading)
{
    char host[256] = "", text[512];
    gethostname(host, sizeof host - 1);
    /* The default budget follows free memory, so it is never quite the same twice. */
    double room = round(8 * log2((double)MIN(plan->budget, plan->resident_budget)));
    if (budget->card)
        room += 1000 * round(8 * log2((double)(plan->host_kept + plan->host_expert_cache + 1)));
    snprintf(text, sizeof text, "%s %s %s %s %g %u %g %u %g %u", SLUICE_VERSION, host, kernels,
             reading.method, (double)reading.rate, budget->threads, room, budget->blueprint->kv_bits,
             (double)budget->blueprint->kv_budget, budget->drafting.accept_top_k);
    uint64_t key = catalog_fingerprint(budget->blueprint->catalog, XXH3_64bits(text, strlen(text)));
    if (budget->head)
        return catalog_fingerprint(head_summary(budget->head).blueprint->catalog,
                                   key + budget->blueprint->tapping.window);
    return budget->sibling ? catalog_fingerprint(budget->sibling->blueprint->catalog, key) : key;
}
