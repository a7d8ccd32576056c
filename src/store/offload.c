#include "store/offload.h"

#include "store/host_cache.h"

#include <math.h>

/* What an upload takes besides its bytes: finding a place, starting the copy, noticing its end, and three
 * more kernels. */
static const double UPLOAD_LATENCY = 60e-6;

/* First guesses: the seconds to start a batch, and a thread's bytes a second from memory and from its cache.
 */
static const double BATCH_SECONDS = 15e-6, THREAD_READ_RATE = 5e9, THREAD_ROW_RATE = 20e9;

/* A batch moves the costs by this share of its error. While the CPU gets nothing they fall a little with each
 * layer, so that a bad spell is not held against it for ever. */
static const double LEARNING_RATE = 0.1, OPTIMISM = 0.999;

/* Promotions that may be under way: one on the link, and one to follow it. More would delay an upload that a
 * layer waits for. */
enum { PROMOTIONS = 2 };

/* A promotion takes memory bandwidth from the CPU, and slows the hand-offs. So its victim must be at most
 * this likely, compared with it. */
static const float PROMOTION_MARGIN = 0.4F;

static void recall(void *offload)
{
    offload_release(offload);
}

void offload_init(struct offload *offload, struct expert_loader *loader, struct device *cpu, unsigned threads,
                  double forced_share)
{
    *offload = (struct offload){
        loader, cpu, forced_share,
        .costs = {1 / (THREAD_READ_RATE * threads), 1 / (THREAD_ROW_RATE * threads), BATCH_SECONDS}};
    host_cache_on_shrink(loader->source, recall, offload);
}

static uint64_t bytes_of(const struct offload *offload, uint32_t expert)
{
    return expert_span(&offload->loader->weights->experts.items[expert]);
}

/* The split */

static unsigned binding_cost(const struct offload *offload, uint32_t rows)
{
    return offload->costs[COST_ROW] * rows > offload->costs[COST_READ] ? COST_ROW : COST_READ;
}

static double cpu_seconds(const struct offload *offload, uint64_t bytes, uint32_t rows)
{
    return (double)bytes * fmax(offload->costs[COST_READ], offload->costs[COST_ROW] * rows);
}

static uint32_t rows_of(const struct offload *offload, struct offload_terms terms, uint32_t expert)
{
    uint32_t index = expert % offload->loader->weights->group_size;
    return terms.offsets[index + 1] - terms.offsets[index];
}

/* An upload costs the same for any number of rows, so the CPU's share is those with the fewest. They go last,
 * and the busiest are uploaded first. */
static void sort_misses(const struct offload *offload, struct offload_terms terms, uint32_t *misses,
                        uint32_t count)
{
    for (uint32_t i = 1; i < count; i++) {
        uint32_t expert = misses[i], rows = rows_of(offload, terms, expert), at = i;
        for (; at && rows_of(offload, terms, misses[at - 1]) < rows; at--)
            misses[at] = misses[at - 1];
        misses[at] = expert;
    }
}

static uint32_t soonest_share(const struct offload *offload, struct offload_terms terms,
                              const uint32_t *misses, uint32_t count)
{
    struct link_state link = host_cache_link(offload->loader->source);
    uint64_t bytes = bytes_of(offload, *misses);
    double cpu = offload->costs[COST_BATCH], hand_over = (double)terms.fixed_bytes / link.rate;
    double soonest = UPLOAD_LATENCY + (double)(link.backlog + count * bytes) / link.rate;
    uint32_t best = 0;
    for (uint32_t share = 1; share <= MIN(count, EXPERT_BATCH); share++) {
        uint32_t rows = rows_of(offload, terms, misses[count - share]);
        cpu += cpu_seconds(offload, bytes, rows);
        hand_over += (double)(rows * terms.row_bytes) / link.rate;
        double upload = UPLOAD_LATENCY + (double)(link.backlog + (count - share) * bytes) / link.rate;
        double seconds = hand_over + fmax(cpu, share < count ? upload : 0);
        if (seconds < soonest) {
            soonest = seconds;
            best = share;
        }
    }
    return best;
}

static uint32_t forced_share(struct offload *offload, uint32_t count)
{
    offload->owed += offload->forced_share * count;
    uint32_t share = (uint32_t)offload->owed;
    offload->owed -= share;
    return share;
}

void offload_split(struct offload *offload, struct offload_terms terms, bool *chosen)
{
    struct expert_loader *loader = offload->loader;
    uint32_t *misses = loader->wanted + loader->placed, count = loader->wanted_count - loader->placed;
    memset(chosen, false, loader->weights->group_size);
    if (!count)
        return;
    sort_misses(offload, terms, misses, count);
    uint32_t share = offload->forced_share < 0 ? soonest_share(offload, terms, misses, count)
                                               : forced_share(offload, count);
    for (unsigned cost = 0; !share && cost < CPU_COSTS; cost++)
        offload->costs[cost] *= OPTIMISM;

    for (uint32_t i = count; i-- && offload->taken_count < MIN(share, EXPERT_BATCH);) {
        struct offloaded_expert *taken = &offload->taken[offload->taken_count];
        *taken = (struct offloaded_expert){misses[i], .rows = rows_of(offload, terms, misses[i])};
        if (taken->rows > terms.row_limit || !host_cache_lend(loader->source, taken->expert, &taken->read))
            continue;
        terms.row_limit -= taken->rows;
        chosen[taken->expert % loader->weights->group_size] = true;
        offload->taken_count++;
        misses[i] = loader->wanted[--loader->wanted_count];
    }
    offload->waiting = offload->taken_count;
    loader->counts.offloaded += offload->taken_count;
}

/* Promotion */

/* Returns the index of the likeliest candidate, or with a `sign` of -1 the least likely. */
static uint32_t extreme_candidate(const struct offload *offload, float sign)
{
    uint32_t best = 0;
    float best_chance = -INFINITY;
    for (uint32_t i = 0; i < offload->candidate_count; i++) {
        float chance = sign * expert_cache_chance(&offload->loader->cache, offload->candidates[i]);
        best = chance > best_chance ? i : best;
        best_chance = fmaxf(best_chance, chance);
    }
    return best;
}

static void nominate(struct offload *offload, uint32_t expert)
{
    for (uint32_t i = 0; i < offload->candidate_count; i++)
        if (offload->candidates[i] == expert)
            return;
    bool full = offload->candidate_count == CANDIDATE_LIMIT;
    offload->candidates[full ? extreme_candidate(offload, -1) : offload->candidate_count++] = expert;
}

void offload_promote(struct offload *offload)
{
    struct expert_loader *loader = offload->loader;
    if (!offload->taken_count || !offload->candidate_count || loader->source->in_flight >= PROMOTIONS)
        return;
    uint32_t index = extreme_candidate(offload, 1), expert = offload->candidates[index];
    offload->candidates[index] = offload->candidates[--offload->candidate_count];
    if (host_cache_find(loader->source, expert))
        loader_load_in_background(loader, expert,
                                  PROMOTION_MARGIN * expert_cache_chance(&loader->cache, expert));
}

/* The CPU's batches */

bool offload_collect(struct offload *offload, struct loaded_expert *out, uint32_t *count, sl_error *error)
{
    struct source *host = offload->loader->source;
    *count = 0;
    for (struct offloaded_expert *taken = offload->taken; taken < offload->taken + offload->taken_count;
         taken++) {
        if (taken->collected || taken->read.pending)
            continue;
        if (!source_await(host, &taken->read, error))
            return false;
        taken->collected = true;
        offload->waiting--;
        out[(*count)++] =
            expert_at(offload->loader->weights, taken->expert, host_cache_find(host, taken->expert));
        offload->batch_seconds[binding_cost(offload, taken->rows)] +=
            cpu_seconds(offload, bytes_of(offload, taken->expert), taken->rows);
    }
    offload->batch_seconds[COST_BATCH] = *count ? offload->costs[COST_BATCH] : 0;
    offload->batch_start = os_seconds();
    return true;
}

/* Each cost takes its share of the error. One late batch counts as no more than twice as slow. */
void offload_finish(struct offload *offload, double time)
{
    double expected = offload->batch_seconds[COST_READ] + offload->batch_seconds[COST_ROW] +
                      offload->batch_seconds[COST_BATCH];
    if (!expected)
        return;
    double ratio = fmin(fmax((time - offload->batch_start) / expected, 0.5), 2);
    for (unsigned cost = 0; cost < CPU_COSTS; cost++) {
        offload->costs[cost] *= 1 + LEARNING_RATE * (ratio - 1) * offload->batch_seconds[cost] / expected;
        offload->batch_seconds[cost] = 0;
    }
}

void offload_release(struct offload *offload)
{
    device_finish(offload->cpu);
    for (struct offloaded_expert *taken = offload->taken; taken < offload->taken + offload->taken_count;
         taken++) {
        source_finish(offload->loader->source, &taken->read);
        host_cache_give_back(offload->loader->source, taken->expert, taken->read.failure);
        nominate(offload, taken->expert);
    }
    offload->taken_count = offload->waiting = 0;
    memset(offload->batch_seconds, 0, sizeof offload->batch_seconds);
}
