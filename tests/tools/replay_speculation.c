/* Runs the engine's own speculation controller against recorded pass times and a drafter that is right at a
 * given rate.
 *
 * Standard input is numbers: the fields of `struct recording` in order, then for each recorded pass its rows,
 * seconds and seconds of waiting. Zero rows is a plain pass with no drafter in memory. Arguments are a pinned
 * size, or 0 for auto, and the number of requests in a row. It prints the last request's mean seconds a
 * token. */
#include "plan/prediction.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { PASS_LIMIT = 4096, TEXT_LIMIT = 8192, TRIALS = 100 };

struct recording {
    double prompt, tokens, agreement;
    double step_seconds, load_seconds, token_seconds; /* the drafter's */
    double streamed, expert_cache, drafter_share;     /* the plan's */
    double dense, experts, active_experts, floats, drafter_dense;
};

static struct recording recording;
static struct pass_timing passes[PASS_LIMIT];
static size_t pass_count;
static double recorded_seconds[CURVE_ROW_LIMIT + 1], mean_seconds[CURVE_ROW_LIMIT + 1], now;
static uint64_t trial_seed, draws;

static double read_clock(void)
{
    return now;
}

static double uniform(uint64_t key)
{
    for (int round = 0; round < 3; round++)
        key = (key ^ key >> 31) * 0x9e3779b97f4a7c15U + trial_seed;
    return (double)(key >> 11) * 0x1p-53;
}

/* More rows never take less time. Where a recording says so, the machine drifted between its runs, and those
 * sizes share one mean. This is isotonic regression, by its min-max formula. */
static double rising_mean(const double *counts, uint32_t rows)
{
    double mean = 0;
    for (uint32_t from = 1; from <= rows; from++) {
        double seconds = 0, count = 0, least = INFINITY;
        for (uint32_t to = from; to <= CURVE_ROW_LIMIT; to++) {
            seconds += recorded_seconds[to] * counts[to];
            count += counts[to];
            least = to >= rows ? fmin(least, seconds / count) : least;
        }
        mean = fmax(mean, least);
    }
    return mean;
}

/* Sizes that were not recorded lie on the line through their neighbours. */
static void average_passes(void)
{
    double counts[CURVE_ROW_LIMIT + 1] = {0};
    for (size_t i = 0; i < pass_count; i++)
        recorded_seconds[passes[i].rows] +=
            (passes[i].seconds - recorded_seconds[passes[i].rows]) / ++counts[passes[i].rows];
    for (uint32_t rows = 0; rows <= CURVE_ROW_LIMIT; rows++)
        mean_seconds[rows] = rows && counts[rows] > 0 ? rising_mean(counts, rows) : recorded_seconds[rows];
    uint32_t below = 1;
    double slope = 0;
    if (counts[1] == 0)
        mean_seconds[1] = mean_seconds[0];
    for (uint32_t rows = 2; rows <= CURVE_ROW_LIMIT; rows++) {
        if (counts[rows] > 0)
            slope = (mean_seconds[rows] - mean_seconds[below]) / (rows - below);
        for (uint32_t at = below + 1; at <= rows; at++)
            mean_seconds[at] = mean_seconds[below] + slope * (at - below);
        below = counts[rows] > 0 ? rows : below;
    }
}

/* One of the recorded passes nearest in size, scaled, so that the noise is the machine's own. */
static struct pass_timing draw_pass(uint32_t rows, bool awake)
{
    uint32_t wanted = awake ? rows : 0, distance = UINT32_MAX, seen = 0;
    struct pass_timing drawn = {0};
    for (const struct pass_timing *pass = passes; pass < passes + pass_count; pass++) {
        uint32_t off = (uint32_t)abs((int)pass->rows - (int)wanted);
        seen = off < distance ? 0 : seen;
        distance = MIN(distance, off);
        if (off == distance && uniform(~++draws) * ++seen < 1)
            drawn = *pass;
    }
    double scale = mean_seconds[wanted] / recorded_seconds[drawn.rows];
    return (struct pass_timing){rows, drawn.seconds * scale, drawn.waited * scale};
}

/* The true text is all zeros. Whether the drafter knows a place in it does not depend on the policy. */
static bool propose(struct drafter *drafter, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error)
{
    (void)count, (void)error;
    now += recording.step_seconds +
           recording.token_seconds * (double)(draft->length - MIN(drafter->seen + 1, draft->length));
    drafter->seen = draft->length;
    bool right = uniform(draft->length + draft->nodes[*ids].depth) < recording.agreement;
    draft_offer(draft, *ids, !right, ORIGIN_MODEL,
                (struct draft_features){.level = FEATURE_LEVELS - 1, .log_odds = 3});
    return true;
}

static bool accept_path(struct drafter *drafter, const struct draft *draft, node_id last, sl_error *error)
{
    (void)error;
    for (node_id id = last; id != ROOT; id = draft->nodes[id].parent)
        drafter->seen += draft->nodes[id].expanded;
    return true;
}

static bool wake(struct drafter *drafter, const struct draft *draft, sl_error *error)
{
    (void)error;
    now += drafter->awake ? 0 : recording.load_seconds;
    drafter->awake = true;
    if (draft->length - drafter->seen > PROPOSAL_WIDTH / 2) {
        now += recording.token_seconds * (double)(draft->length - 1 - drafter->seen);
        drafter->seen = draft->length - 1;
    }
    return true;
}

static void begin(struct drafter *drafter, const struct draft_request *request)
{
    (void)request;
    drafter->seen = 0;
}

static void fall_asleep(struct drafter *drafter)
{
    drafter->seen = 0;
    drafter->awake = false;
}

/* A recording has only the model's bytes. Its layers and experts are taken to be as many as is usual. */
static struct spec_prior recorded_prior(void)
{
    enum { LAYERS = 48, DRAFTER_LAYERS = 28, EXPERTS = 128, THREADS = 2 };
    const struct recording *r = &recording;
    enum dtype type = r->floats > 0 ? DTYPE_BF16 : DTYPE_Q4_K;
    struct workload target = workload_of_bytes(type, r->dense, LAYERS);
    if (r->experts > 0) {
        target.experts = EXPERTS;
        target.active_experts = (uint32_t)lround(EXPERTS * r->active_experts / r->experts);
        target.expert_bytes = r->experts / EXPERTS / LAYERS;
        target.work.expert_layers = LAYERS;
        target.work.expert[type] = workload_of_bytes(type, r->experts / EXPERTS, 0).work.dense[type];
    }
    sl_plan plan = {.expert_bytes = (uint64_t)r->experts,
                    .streamed_bytes = (uint64_t)r->streamed,
                    .expert_cache = (uint64_t)r->expert_cache,
                    .drafter = (uint64_t)r->drafter_share};
    struct machine machine = machine_nominal(THREADS);
    struct workload drafter = workload_of_bytes(DTYPE_Q8_0, r->drafter_dense, DRAFTER_LAYERS);
    return prediction_prior_for(&(struct cost_model){.workload = target, .plan = &plan, .machine = &machine},
                                &drafter);
}

static void run_request(struct spec_controller *s)
{
    static sl_token zeros[TEXT_LIMIT];
    const struct recording *r = &recording;
    struct draft_request request = {.size_limit = s->settings.pinned_size ? s->settings.pinned_size
                                                                          : DRAFT_DEPTH_LIMIT};
    spec_begin(s, &request, recorded_prior(), false);
    sl_error error;
    for (size_t made = 1; made < (size_t)r->tokens;) {
        spec_propose(s, &(struct tokens){zeros, .count = (size_t)r->prompt + made}, made,
                     (size_t)r->tokens - made, &error);
        struct pass_timing timing = draw_pass(s->size + 1, s->model->awake);
        now += timing.seconds;
        node_id last = ROOT;
        while (s->draft.nodes[last].depth < s->size && draft_child(&s->draft, last, 0) != NO_NODE)
            last = draft_child(&s->draft, last, 0);
        spec_time(s, timing);
        spec_accept(s, last, 0, &error);
        made += s->draft.nodes[last].depth + 1U;
    }
    spec_end(s);
}

static bool read_number(double *number)
{
    char word[64], *end = word;
    if (scanf("%63s", word) == 1)
        *number = strtod(word, &end);
    return end != word;
}

int main(int count, char **arguments)
{
    for (size_t i = 0; i < sizeof recording / sizeof(double); i++)
        read_number((double *)&recording + i);
    for (double rows = 0; pass_count < PASS_LIMIT && read_number(&rows) &&
                          read_number(&passes[pass_count].seconds) &&
                          read_number(&passes[pass_count].waited);)
        passes[pass_count++].rows = (uint32_t)MIN(rows, CURVE_ROW_LIMIT);
    if (count != 3 || !pass_count || recording.prompt + recording.tokens > TEXT_LIMIT)
        return 2;
    average_passes();

    static struct spec_controller spec;
    static struct spec_stats spec_stats;
    double total = 0;
    for (uint64_t trial = 0; trial < TRIALS; trial++) {
        struct drafter drafter = {.context = TEXT_LIMIT,
                                  .begin = begin,
                                  .propose = propose,
                                  .accept = accept_path,
                                  .wake = wake,
                                  .sleep = fall_asleep};
        struct spec_options settings = {.chain = true,
                                        .pinned_size = (uint32_t)strtol(arguments[1], NULL, 10),
                                        .depth_limit = DRAFT_DEPTH_LIMIT};
        spec = (struct spec_controller){settings, .model = &drafter, .clock = read_clock,
                                        .spec_stats = &spec_stats};
        spec_stats_init(&spec_stats);
        /* Each request is a process of its own, which has only the statistics from the one before. */
        for (long request = strtol(arguments[2], NULL, 10); request > 0; request--) {
            trial_seed = trial << 8 | (uint64_t)request;
            fall_asleep(&drafter);
            now = 0;
            run_request(&spec);
        }
        total += now;
    }
    printf("%g\n", total / TRIALS / (recording.tokens - 1));
    return 0;
}
