#include "plan/cost_model.h"

#include "store/expert_loader.h"

#include <math.h>

/* bench/fit_routing.py fits these to real models' routing. */
static const double SKEW = 15.5, SKEW_FADE = 7, TOUCH_POWER = 0.72, MISS_DOUBT = 0.05, GAIN_DOUBT = 0.23;

/* A router that is applied early names 89% of Qwen3-30B-A3B's choices. The wrong guesses are read too. */
static const double WRONG_GUESSES = 0.11;

/* Seconds that the CPU takes over each of a router's scores, to choose and weigh the experts. */
static const double ROUTING_SECONDS = 8e-9;

/* For each layer: the fork-joins or launches, and each state's multiply-adds in a step of a recurrence. */
enum { LAYER_OPERATIONS = 7, STATE_STEPS = 3 };

/* The most queries that share one reading of a key. */
enum { QUERIES_A_READING = 48 };

struct workload workload_of(const struct model_layout *layout)
{
    const struct model_config *cfg = &layout->config;
    const struct weight_index *index = &layout->weight_index;
    return (struct workload){
        .work = layout->work,
        .kv = layout->kv,
        .layers = cfg->layer_count,
        .experts = cfg->moe.experts,
        .active_experts = cfg->moe.active_experts,
        .loops = (double)cfg->layer_count / stored_layer_count(cfg),
        .expert_bytes =
            (double)weight_index_totals(index).expert_bytes / (double)MAX(index->experts.count, 1),
    };
}

struct workload workload_of_bytes(enum dtype type, double bytes, uint32_t layers)
{
    struct workload workload = {.layers = layers, .loops = 1};
    workload.work.dense[type] = bytes * dtypes[type].block_length / dtypes[type].block_bytes;
    return workload;
}

/* Routing */

/* Random routing would miss 1 - cached of the time. Real routing is skewed and repeats itself, so a cache
 * gains more than that. The gain fades as each token takes more of the experts, since the choices then have
 * less room to be uneven. Models differ mostly in the gain, so the doubt grows with it. */
double cost_miss_rate(double cached, double active, double routing)
{
    double gain = 1 + SKEW * cached * pow(1 - active, SKEW_FADE);
    double doubt = MISS_DOUBT + GAIN_DOUBT * log(gain);
    return cached > 0 ? fmin((1 - cached) / gain * exp(routing * doubt), 1) : 1;
}

/* How many of `pool` experts consecutive rows choose, if one row chooses `each`. A power of 1 would be for
 * rows that choose independently. */
static double distinct_experts(double pool, double each, double rows, double power)
{
    return pool > 0 ? pool * (1 - pow(fmax(1 - each / pool, 0), pow(rows, power))) : 0;
}

struct cache_misses {
    double rate;    /* of one row's uses */
    double experts; /* that one layer misses, over all the rows */
};

/* Neighbouring rows agree mostly on the experts that a cache holds anyway. So the more it hits, the more
 * independent are the rows' misses. */
static struct cache_misses misses_of(const struct cost_model *model, uint64_t cache_bytes,
                                     struct pass_size size)
{
    const struct workload *w = &model->workload;
    if (!w->work.expert_layers)
        return (struct cache_misses){NAN, 0};
    double cached = size.cold ? 0 : fmin((double)cache_bytes / (double)model->plan->expert_bytes, 1);
    double rate = cost_miss_rate(cached, (double)w->active_experts / w->experts, model->routing);
    return (struct cache_misses){rate, distinct_experts((1 - cached) * w->experts, rate * w->active_experts,
                                                        size.rows, 1 - (1 - TOUCH_POWER) * rate)};
}

/* Arithmetic */

static double matmul_seconds(const struct processor_costs *costs, const double weights[DTYPE_LIMIT],
                             double rows)
{
    double seconds = 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        seconds += weights[type] * linear_cost_at(costs->matmul[type], rows);
    return seconds;
}

static double at_most(double count, uint32_t limit)
{
    return limit ? fmin(count, limit) : count;
}

static double keys_seen(const struct attention_work *work, double depth)
{
    return at_most(depth / work->ratio, work->limit);
}

/* All of a pass but its experts. A recurrence reads and writes its state, which costs as a weight twice. */
static double dense_seconds(const struct cost_model *model, struct pass_size size)
{
    const struct workload *w = &model->workload;
    const struct processor_costs *costs = cost_model_processor(model);
    struct linear_cost floats = costs->matmul[DTYPE_F32],
                       attention = costs->attention[kv_width_index(w->kv.bits)];
    double seconds = matmul_seconds(costs, w->work.dense, size.rows) +
                     matmul_seconds(costs, w->work.output, size.logit_rows) +
                     w->work.state * (2 * floats.fixed + STATE_STEPS * size.rows * floats.per_row);
    for (uint32_t i = 0; i < w->work.attention_count; i++) {
        const struct attention_work *work = &w->work.attention[i];
        double keys = work->key_columns, queries = size.rows * work->query_columns;
        double readings = ceil(queries / keys / QUERIES_A_READING) + (work->gathered ? size.rows : 0);
        seconds +=
            keys_seen(work, size.depth) * (keys * readings * attention.fixed + queries * attention.per_row);
    }
    /* The host waits for the logits, and for the picks of a GPU that lacks some experts. */
    double routing = size.rows * w->experts * ROUTING_SECONDS;
    if (model->plan->host_budget)
        routing = model->plan->expert_cache < model->plan->expert_bytes ? costs->round_trip : 0;
    return seconds + LAYER_OPERATIONS * w->layers * costs->operation + costs->round_trip +
           w->work.expert_layers * routing;
}

static double multiply_adds(const struct workload *w, struct pass_size size)
{
    double row = 0, logit_row = 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++) {
        row += w->work.dense[type] + w->active_experts * w->work.expert[type];
        logit_row += w->work.output[type];
    }
    for (uint32_t i = 0; i < w->work.attention_count; i++)
        row += 2 * keys_seen(&w->work.attention[i], size.depth) * w->work.attention[i].query_columns;
    return row * size.rows + logit_row * size.logit_rows;
}

/* Reads */

/* Bytes that come from the disk, and bytes that cross a GPU's link. */
struct traffic {
    double disk, link;
};

double cost_overlap(struct disk_speeds disk, double compute_seconds, double bytes)
{
    if (!bytes)
        return compute_seconds;
    if (!disk.alone)
        return NAN;
    double both = fmin(compute_seconds / disk.compute_kept, bytes / disk.together);
    return both + (compute_seconds - both * disk.compute_kept) + (bytes - both * disk.together) / disk.alone;
}

static double link_seconds(const struct cost_model *model, struct traffic traffic)
{
    return model->plan->host_budget ? traffic.link / model->machine->gpu.link : 0;
}

/* How many uploads take as long as a layer's misses do when the CPU shares them, with so many rows each. A
 * lone miss goes to the faster side, and further ones keep both busy. */
static double uploads_for(const struct cost_model *model, double misses, double rows)
{
    const struct workload *w = &model->workload;
    bool portable = model->plan->host_expert_cache > 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        portable &= !w->work.expert[type] || !dtype_is_float(type);
    double cpu = matmul_seconds(&model->machine->cpu, w->work.expert, rows);
    if (!portable || !cpu)
        return misses;
    double slowness = cpu / (w->work.expert_layers * w->expert_bytes / model->machine->gpu.link);
    double first = 1 - exp(-misses);
    return first * fmin(slowness, 1) + (misses - first) * slowness / (1 + slowness);
}

/* For arithmetic and traffic that run side by side. fmax would lose a NaN. */
static double overlapped(const struct cost_model *model, double compute_seconds, struct traffic traffic)
{
    double seconds = cost_overlap(model->machine->disk, compute_seconds, traffic.disk);
    return link_seconds(model, traffic) > seconds ? link_seconds(model, traffic) : seconds;
}

/* Dense weights that stream, once for each loop, and the part of the KV cache that has spilled. */
static struct traffic dense_traffic(const struct cost_model *model, struct pass_size size)
{
    const struct workload *w = &model->workload;
    const sl_plan *plan = model->plan;
    if (size.cold)
        return (struct traffic){(double)plan->dense_bytes, (double)plan->dense_bytes};
    double kv = 0;
    for (unsigned group = 0; group < w->kv.group_count; group++)
        kv += (double)w->kv.groups[group].page_bytes * at_most(size.depth, w->kv.groups[group].window) /
              PAGE_TOKENS;
    double spilled = w->kv.budget ? fmax(kv - (double)w->kv.budget, 0) : 0;
    return (struct traffic){.disk = (double)(plan->streamed_bytes - plan->host_kept) * w->loops + spilled,
                            .link = (double)plan->streamed_bytes * w->loops + spilled};
}

/* On the CPU, a layer's misses are prefetched from the start of that layer. They overlap with its arithmetic
 * alone, and a layer with many gets no help from one with none. So this is a mean over the binomial
 * distribution of a layer's misses. The last expert to arrive is computed after the wait. */
static double prefetched_seconds(const struct cost_model *model, const struct pass_estimate *pass,
                                 double touched, double missed, double miss_bytes, double last_seconds)
{
    struct disk_speeds disk = model->machine->disk;
    double layers = model->workload.work.expert_layers, compute = pass->compute_seconds / layers;
    double dense_bytes = fmax(pass->bytes_read / layers - missed * miss_bytes, 0);
    uint32_t count = (uint32_t)lround(touched);
    double rate = fmin(missed / count, 1), seconds = 0, ways = 1;
    for (uint32_t misses = 0; misses <= count; misses++) {
        double chance = ways * pow(rate, misses) * pow(1 - rate, count - misses);
        double last = misses ? last_seconds : 0, wait = misses ? disk.latency : 0;
        if (chance > 0)
            seconds += chance *
                       (cost_overlap(disk, compute - last, dense_bytes + misses * miss_bytes) + last + wait);
        ways *= (double)(count - misses) / (misses + 1);
    }
    return seconds * layers;
}

struct pass_estimate cost_of_pass(const struct cost_model *model, struct pass_size size)
{
    const struct workload *w = &model->workload;
    const sl_plan *plan = model->plan;
    double layers = w->work.expert_layers;
    double touched = layers ? distinct_experts(w->experts, w->active_experts, size.rows, TOUCH_POWER) : 0;
    double dense = dense_seconds(model, size), experts = 0;
    double expert_rows = layers ? size.rows * w->active_experts / touched : 0;
    if (layers)
        experts = touched * matmul_seconds(cost_model_processor(model), w->work.expert, expert_rows);

    /* The caches of a GPU and of its host add up. */
    struct cache_misses device = misses_of(model, plan->expert_cache, size);
    struct cache_misses disk = misses_of(model, plan->expert_cache + plan->host_expert_cache, size);
    bool narrow = layers && touched <= PREFETCH_LIMIT;
    bool guesses = narrow && !size.cold && !plan->streamed_bytes;
    double miss_bytes = w->expert_bytes * (guesses ? 1 + WRONG_GUESSES : 1);
    struct traffic streamed = dense_traffic(model, size);
    struct traffic missed = {layers * disk.experts * miss_bytes,
                             layers * uploads_for(model, device.experts, expert_rows) * w->expert_bytes};

    struct pass_estimate pass = {
        .compute_seconds = dense + experts,
        .dense_read_seconds = overlapped(model, 0, streamed),
        .expert_read_seconds =
            cost_overlap(model->machine->disk, 0, missed.disk) + link_seconds(model, missed),
        .multiply_adds = multiply_adds(w, size),
        .bytes_read = streamed.disk + missed.disk,
        .hit_rate = 1 - device.rate,
    };
    if (!narrow) {
        /* A wide pass has too many experts to guess, so their reads overlap only with their arithmetic. A GPU
         * fetches all of them ahead. */
        struct traffic all = {streamed.disk + missed.disk, streamed.link + missed.link};
        pass.seconds = plan->host_budget
                           ? overlapped(model, dense + experts, all)
                           : overlapped(model, dense, streamed) + overlapped(model, experts, missed);
    } else if (plan->host_budget) {
        /* A GPU is done with a layer too soon to hide its misses. */
        double waits = layers * (1 - exp(-disk.experts));
        pass.seconds = overlapped(model, dense + experts, streamed) + pass.expert_read_seconds +
                       waits * model->machine->disk.latency;
    } else {
        pass.seconds =
            prefetched_seconds(model, &pass, touched, disk.experts, miss_bytes, experts / touched / layers);
    }
    return pass;
}
