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

static struct footprint footprint_of(const struct model_layout *layout)
{
    const struct model_config *cfg = &layout->config;
    double experts = (double)weight_index_expert_bytes(&layout->weight_index);
    return (struct footprint){(double)weight_index_slab_bytes(&layout->weight_index), experts,
                              experts * cfg->moe.active_experts / MAX(cfg->moe.experts, 1),
                              dtypes[layout->output.type].block_length == 1};
}

static struct latency_prior in_memory(const sl_plan *plan, struct footprint model)
{
    double used = model.dense + model.active_experts,
           share = model.floats ? FLOAT_ROW_SHARE : QUANTIZED_ROW_SHARE;
    double row_share = (model.dense * share + model.active_experts * EXPERT_ROW_SHARE) / used;
    if (plan->link > 0)
        return (struct latency_prior){.busy = used / GPU_MEMORY_RATE + GPU_PASS_SECONDS,
                                      .row_share = row_share / GPU_ROW_GAIN};
    return (struct latency_prior){.busy = used / MEMORY_RATE, .row_share = row_share};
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

static struct latency_prior streamed(const sl_plan *plan, struct footprint model)
{
    struct latency_prior shape = in_memory(plan, model);
    shape.dense_reads = (double)(plan->streamed_bytes - plan->host_kept) / DISK_RATE;
    shape.misses = missed_bytes(model, plan->expert_cache + plan->host_expert_cache) / DISK_RATE;
    if (plan->link > 0) {
        shape.dense_reads = fmax(shape.dense_reads, (double)plan->streamed_bytes / plan->link);
        shape.misses += missed_bytes(model, plan->expert_cache) / plan->link;
    }
    return shape;
}

/* The prompt's reads are left out: they are one pass's. */
double forecast_usual_request(const struct planner *planner, const sl_plan *plan)
{
    struct latency_prior shape = streamed(plan, footprint_of(planner->layout));
    if (!planner->gpu)
        shape.busy *= MEMORY_RATE / fmin(THREAD_RATE * planner->threads, DESKTOP_MEMORY_RATE);
    return shape.busy * shape.row_share * USUAL_PROMPT + latency_prior_seconds(shape, 1) * USUAL_REPLY;
}

struct spec_prior forecast_costs(const sl_plan *plan, struct footprint target, struct footprint drafter)
{
    struct spec_prior prior = {.target = streamed(plan, target)};
    if (drafter.dense == 0)
        return prior;

    prior.drafter = in_memory(plan, drafter);
    prior.load_seconds = (drafter.dense + drafter.experts) / LOAD_RATE;
    double held = (double)plan->drafter;
    if (plan->streamed_bytes)
        prior.crowding = fmin(held / (double)plan->streamed_bytes, 1);
    else if (uncached_share(target, plan->expert_cache) > 0)
        prior.crowding = held / (held + (double)plan->expert_cache);
    return prior;
}

static struct spec_prior forecast_with_head(const sl_plan *plan, struct footprint target,
                                            struct head_summary head)
{
    struct spec_prior prior =
        forecast_costs(plan, target, (struct footprint){.dense = (double)head.step_bytes});
    prior.load_seconds = (double)plan->drafter / LOAD_RATE;
    prior.token_seconds = (double)head.token_bytes * QUANTIZED_ROW_SHARE /
                          (plan->link > 0 ? GPU_MEMORY_RATE * GPU_ROW_GAIN : MEMORY_RATE);
    prior.first_step = in_memory(plan, (struct footprint){.dense = (double)head.first_step_bytes});
    prior.first_step.dense_reads = prior.target.dense_reads * (double)head.borrowed_bytes / target.dense;
    prior.first_step_rows = head.block;
    if (head.block == 1)
        prior.drafter.dense_reads = prior.first_step.dense_reads;
    return prior;
}

struct spec_prior forecast_for(const struct planner *planner, const sl_plan *plan)
{
    struct footprint target = footprint_of(planner->layout);
    if (planner->head)
        return forecast_with_head(plan, target, head_summary(planner->head));
    return forecast_costs(plan, target,
                          planner->draft_model ? footprint_of(planner->draft_model->layout)
                                               : (struct footprint){0});
}

uint64_t forecast_key(const struct planner *planner, const sl_plan *plan, const char *kernels,
                      struct reader_options reading)
{
    char host[256] = "", text[512];
    gethostname(host, sizeof host - 1);
    /* The default budget follows free memory, so it is never quite the same twice. */
    double room = round(8 * log2((double)MIN(plan->budget, plan->resident_budget)));
    if (planner->gpu)
        room += 1000 * round(8 * log2((double)(plan->host_kept + plan->host_expert_cache + 1)));
    snprintf(text, sizeof text, "%s %s %s %s %g %u %g %u %g %u", SLUICE_VERSION, host, kernels,
             reading.method, (double)reading.rate, planner->threads, room, planner->layout->kv.bits,
             (double)planner->layout->kv.budget, planner->spec.accept_top_k);
    uint64_t key = catalog_fingerprint(planner->layout->catalog, XXH3_64bits(text, strlen(text)));
    if (planner->head)
        return catalog_fingerprint(head_summary(planner->head).layout->catalog,
                                   key + planner->layout->kv.aux_window);
    return planner->draft_model ? catalog_fingerprint(planner->draft_model->layout->catalog, key) : key;
}
