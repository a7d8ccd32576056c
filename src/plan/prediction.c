#include "plan/prediction.h"

#include "model/layout.h"

#include <math.h>

/* Fitted to real models' routing by bench/fit_routing.py. */
static const double MISS_SCALE = 1.9, MISS_POWER = 0.95, MISS_TAIL = 1.2, TOUCH_POWER = 0.72;

/* A router that is applied early names 89% of Qwen3-30B-A3B's choices. The wrong guesses are read too. */
static const double WRONG_GUESSES = 0.11;

/* For each layer: the threads' meetings, and each state's multiply-adds in a step of a recurrence. */
enum { MEETINGS = 6, STATE_STEPS = 3 };

/* The most rows that share one reading of a weight, and queries of a key. */
enum { ROWS_A_READING = 128, QUERIES_A_READING = 48 };

struct situation {
    const struct model_layout *layout;
    const struct model_config *config;
    const sl_plan *plan;
    const struct sl_speeds *speeds;
    struct disk_speeds disk;
    struct model_work demand;
    double cached;       /* the share of the experts */
    double expert_bytes; /* of one */
    double miss_bytes;   /* with its share of wrong guesses */
};

/* Routing */

double prediction_miss_rate(double cached, double active)
{
    return pow(fmax(1 - cached, 0), MISS_TAIL) / (1 + MISS_SCALE * pow(cached / sqrt(active), MISS_POWER));
}

/* The experts of a layer that consecutive rows choose. They agree far more than dice would. */
static double experts_touched(const struct model_config *cfg, double rows)
{
    return cfg->moe.experts
               ? cfg->moe.experts *
                     (1 - pow(1 - (double)cfg->moe.active_experts / cfg->moe.experts, pow(rows, TOUCH_POWER)))
               : 0;
}

/* Arithmetic */

static double shared_cost(struct cost cost, double rows, double most)
{
    return cost.fixed * ceil(rows / most) + cost.a_row * rows;
}

static double product_seconds(const struct situation *s, const double weights[DTYPE_LIMIT], double rows)
{
    double seconds = 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        seconds += weights[type] * shared_cost(s->speeds->products[type], rows, ROWS_A_READING);
    return seconds;
}

static double positions_seen(const struct situation *s, unsigned group, double depth)
{
    uint32_t window = s->layout->kv.groups[group].window;
    return window ? fmin(depth, window) : depth;
}

/* For rows that have `depth` positions behind them, on average. */
static double attention_seconds(const struct situation *s, double rows, double depth)
{
    struct cost cost = s->speeds->attention[kv_width_index(s->layout->kv.bits)];
    double seconds = 0;
    for (unsigned group = 0; group < s->layout->kv.group_count; group++) {
        double keys = s->demand.key_columns[group], queries = s->demand.query_columns[group];
        seconds += positions_seen(s, group, depth) * keys *
                   shared_cost(cost, rows * queries / keys, QUERIES_A_READING);
    }
    return seconds;
}

/* All of a pass but its experts. Its last row has logits. A recurrence's state is read and written, like a
 * weight twice. */
static double dense_seconds(const struct situation *s, double rows, double depth)
{
    struct cost floats = s->speeds->products[DTYPE_F32];
    return product_seconds(s, s->demand.dense, rows) + product_seconds(s, s->demand.output, 1) +
           attention_seconds(s, rows, depth) +
           s->demand.state * (2 * floats.fixed + STATE_STEPS * rows * floats.a_row) +
           MEETINGS * s->config->layer_count * s->speeds->meeting;
}

static double expert_seconds(const struct situation *s, double rows)
{
    double touched = experts_touched(s->config, rows), uses = rows * s->config->moe.active_experts;
    return touched ? touched * product_seconds(s, s->demand.expert, uses / touched) : 0;
}

static double multiply_adds(const struct situation *s, double depth)
{
    const struct model_config *cfg = s->config;
    const struct model_work *demand = &s->demand;
    double sum = 0;
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        sum += demand->dense[type] + demand->output[type] + cfg->moe.active_experts * demand->expert[type];
    for (unsigned group = 0; group < s->layout->kv.group_count; group++)
        sum += 2 * positions_seen(s, group, depth) * demand->query_columns[group];
    return sum;
}

/* Reads */

/* What the disk costs the threads goes with its rate. */
static struct disk_speeds limited(struct disk_speeds disk, double limit)
{
    if (!limit || !disk.alone)
        return disk;
    double together = fmin(disk.together, limit);
    return (struct disk_speeds){fmin(disk.alone, limit), together,
                                1 - (1 - disk.compute_kept) * together / disk.together,
                                limit < disk.alone ? 0 : disk.latency};
}

double prediction_overlap(struct disk_speeds disk, double compute_seconds, double bytes)
{
    if (!bytes)
        return compute_seconds;
    if (!disk.alone)
        return NAN;
    double both = fmin(compute_seconds / disk.compute_kept, bytes / disk.together);
    return both + (compute_seconds - both * disk.compute_kept) + (bytes - both * disk.together) / disk.alone;
}

/* What every pass reads again: dense weights, once for each loop, and keys and values that have spilled. */
static double swept_bytes(const struct situation *s, double depth)
{
    const struct model_layout *b = s->layout;
    const struct model_config *cfg = s->config;
    double loops = cfg->loop_length ? (double)cfg->layer_count / cfg->loop_length : 1;
    double kv = 0;
    for (unsigned group = 0; group < b->kv.group_count; group++)
        kv += (double)b->kv.groups[group].page_bytes * positions_seen(s, group, depth) / PAGE_TOKENS;
    return (double)s->plan->streamed_bytes * loops + (b->kv.budget ? fmax(kv - (double)b->kv.budget, 0) : 0);
}

/* Each layer's misses are known only a little ahead, so they overlap with that layer's arithmetic alone, and
 * a layer with many gets no help from one with none. The last to land is computed after the wait. */
static double routed_seconds(const struct situation *s, double compute, double swept, double miss_rate)
{
    double layers = s->demand.expert_layers, last = product_seconds(s, s->demand.expert, 1) / layers;
    uint32_t active = s->config->moe.active_experts;
    double seconds = 0, ways = 1;
    for (uint32_t misses = 0; misses <= active; misses++) {
        double chance = ways * pow(miss_rate, misses) * pow(1 - miss_rate, active - misses);
        double after = misses ? last : 0, bytes = swept / layers + misses * s->miss_bytes;
        if (chance > 0)
            seconds += chance * (prediction_overlap(s->disk, compute / layers - after, bytes) + after +
                                 (misses ? s->disk.latency : 0));
        ways *= (double)(active - misses) / (misses + 1);
    }
    return seconds * layers;
}

/* Stages */

static void predict_decoding(const struct situation *s, sl_prediction *out)
{
    const struct model_config *cfg = s->config;
    double depth = s->plan->tokens, swept = swept_bytes(s, depth);
    double compute = dense_seconds(s, 1, depth) + expert_seconds(s, 1);
    double uses = (double)s->demand.expert_layers * cfg->moe.active_experts;
    double miss_rate =
        uses ? prediction_miss_rate(s->cached, (double)cfg->moe.active_experts / cfg->moe.experts) : 0;
    double bytes = swept + uses * miss_rate * s->miss_bytes;
    out->decode_tok_s = 1 / (uses ? routed_seconds(s, compute, swept, miss_rate)
                                  : prediction_overlap(s->disk, compute, swept));
    out->compute_seconds = compute;
    out->read_seconds = prediction_overlap(s->disk, 0, bytes);
    out->multiply_adds = (uint64_t)multiply_adds(s, depth);
    out->bytes_read = (uint64_t)bytes;
    out->expert_hit_rate = uses ? 1 - miss_rate : NAN;
}

/* A wide pass cannot read its experts ahead, so those reads overlap only with the experts' own arithmetic. */
static double chunk_seconds(const struct situation *s, double rows, double dense_bytes, double expert_bytes)
{
    return prediction_overlap(s->disk, dense_seconds(s, rows, s->plan->tokens / 2.0), dense_bytes) +
           prediction_overlap(s->disk, expert_seconds(s, rows), expert_bytes);
}

/* The first chunk reads all that it uses, into memory that it is the first to touch. */
static double prefill_seconds(const struct situation *s)
{
    const sl_plan *plan = s->plan;
    double chunks = ceil((double)plan->tokens / plan->prefill_chunk), rows = plan->tokens / chunks;
    double experts = experts_touched(s->config, rows) * s->demand.expert_layers * s->expert_bytes;
    double fresh = (double)(plan->kept + plan->state) + fmin(experts, (double)plan->expert_cache);
    return fresh * s->speeds->fresh_byte + chunk_seconds(s, rows, (double)plan->dense_bytes, experts) +
           (chunks - 1) *
               chunk_seconds(s, rows, swept_bytes(s, plan->tokens / 2.0), experts * (1 - s->cached));
}

void prediction_order(const struct model_layout *layout, struct speeds_order *order)
{
    struct model_work demand = layout_work(layout);
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        order->types[type] = demand.dense[type] || demand.output[type] || demand.expert[type];
    order->types[DTYPE_F32] |= demand.state > 0;
    order->kv_widths[kv_width_index(layout->kv.bits)] = true;
}

static bool speeds_suffice(const struct model_layout *layout, const struct sl_speeds *speeds)
{
    struct speeds_order needed = {0};
    prediction_order(layout, &needed);
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++)
        if (needed.types[type] && !cost_of(speeds->products[type], 1))
            return false;
    return cost_of(speeds->attention[kv_width_index(layout->kv.bits)], 1) > 0;
}

bool prediction_make(const struct model_layout *layout, const sl_plan *plan, const struct sl_speeds *speeds,
                     uint64_t read_limit, sl_prediction *out, sl_error *error)
{
    if (plan->host_budget)
        return FAIL(error, SL_ERROR_UNSUPPORTED,
                    "speed is not predicted for a GPU; plan for the device \"cpu\"");
    if (!speeds_suffice(layout, speeds))
        return FAIL(error, SL_ERROR_ARGUMENT,
                    "the speeds were measured for another model or --kv-bits; measure them for this one");
    struct situation s = {layout,
                          &layout->config,
                          plan,
                          speeds,
                          limited(speeds->disk, (double)read_limit),
                          .demand = layout_work(layout)};
    if (plan->expert_bytes) {
        s.cached = fmin((double)plan->expert_cache / (double)plan->expert_bytes, 1);
        s.expert_bytes = (double)plan->expert_bytes / (double)layout->weight_index.experts.count;
        s.miss_bytes = s.expert_bytes * (plan->streamed_bytes ? 1 : 1 + WRONG_GUESSES);
    }
    predict_decoding(&s, out);
    out->prefill_tok_s = plan->tokens / prefill_seconds(&s);
    out->disk = s.disk.alone ? s.disk.alone : NAN;
    return true;
}
