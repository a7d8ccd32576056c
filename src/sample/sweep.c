#include "sample/sweep.h"

#include "base/os/thread.h"

#include <math.h>
#include <string.h>

/* One thread sweeps a row below LEAST_SHARED in less time than it takes to share it out. */
enum { STEP = 16, LEAST_SHARED = 16384 };

typedef float f32x4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef int32_t i32x4 __attribute__((vector_size(16)));

static float larger(float logit, float max)
{
    if (isnan(logit))
        return INFINITY;
    return logit > max ? logit : max;
}

/* Four vectors at a time, so that their latencies overlap. */
static float max_of(const float *logits, uint32_t count)
{
    f32x4 maxima[STEP / 4];
    i32x4 numbers = {-1, -1, -1, -1};
    for (unsigned v = 0; v < STEP / 4; v++)
        maxima[v] = (f32x4){0} - INFINITY;
    uint32_t i = 0;
    for (; count - i >= STEP; i += STEP) {
#pragma GCC unroll 4
        for (unsigned v = 0; v < STEP / 4; v++) {
            f32x4 x = ((const f32x4 *)(logits + i))[v];
            i32x4 rises = x > maxima[v];
            maxima[v] = (f32x4)(((i32x4)x & rises) | ((i32x4)maxima[v] & ~rises));
            numbers &= x <= INFINITY;
        }
    }
    float max = numbers[0] & numbers[1] & numbers[2] & numbers[3] ? -INFINITY : INFINITY;
    for (unsigned lane = 0; lane < STEP; lane++)
        max = larger(maxima[lane / 4][lane % 4], max);
    for (; i < count; i++)
        max = larger(logits[i], max);
    return max;
}

static void maxima_task(void *context, uint32_t part, unsigned thread)
{
    (void)thread;
    struct sweep *sweep = context;
    struct sweep_range blocks = sweep_part_blocks(sweep, part);
    for (uint32_t block = blocks.first; block < blocks.end; block++) {
        struct sweep_range range = sweep_block(sweep, block);
        sweep->maxima[block] = max_of(sweep->logits + range.first, range.end - range.first);
    }
}

static void cut_row(struct sweep *sweep, struct pool *pool, const float *logits, uint32_t count)
{
    sweep->pool = count >= LEAST_SHARED ? pool : NULL;
    sweep->logits = logits;
    sweep->count = count;
    sweep->block_length = (uint32_t)round_up(count / SWEEP_BLOCK_LIMIT + 1, STEP);
    sweep->blocks = (uint32_t)divide_up(count, sweep->block_length);
    sweep->parts = (uint32_t)divide_up(sweep->blocks, SWEEP_PART_BLOCKS);
}

void sweep_open(struct sweep *sweep, struct pool *pool, const float *logits, uint32_t count)
{
    cut_row(sweep, pool, logits, count);
    pool_run(sweep->pool, sweep->parts, maxima_task, sweep);
}

/* Replaces the least value of a min-heap. */
static void replace_least(float *heap, size_t count, float value)
{
    size_t at = 0;
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (heap[child] >= value)
            break;
        heap[at] = heap[child];
    }
    heap[at] = value;
}

/* It is the k-th largest of the maxima. */
float sweep_bound(const struct sweep *sweep, uint64_t k)
{
    if (!k || k > sweep->blocks)
        return k ? -INFINITY : INFINITY;
    float heap[SWEEP_BLOCK_LIMIT];
    for (size_t i = 0; i < k; i++)
        heap[i] = -INFINITY;
    for (uint32_t block = 0; block < sweep->blocks; block++)
        if (sweep->maxima[block] > heap[0])
            replace_least(heap, k, sweep->maxima[block]);
    return heap[0];
}

struct row_copy {
    struct sweep from;
    float *to;
};

static void copy_task(void *context, uint32_t part, unsigned thread)
{
    (void)thread;
    const struct row_copy *copy = context;
    struct sweep_range range = sweep_part(&copy->from, part);
    memcpy(copy->to + range.first, copy->from.logits + range.first,
           (range.end - range.first) * sizeof(float));
}

void sweep_copy(struct pool *pool, float *to, const float *from, uint32_t count)
{
    struct row_copy copy;
    copy.to = to;
    cut_row(&copy.from, pool, from, count);
    pool_run(copy.from.pool, copy.from.parts, copy_task, &copy);
}
