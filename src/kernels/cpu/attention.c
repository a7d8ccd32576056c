/* Keys and values in pages, and attention over them. A task is a block of queries that share a key head, so
 * that it reads each page once for all of them. */
#include "kernels/cpu/cpu.h"

#include <float.h>
#include <string.h>

/* Where one head keeps one slot. */
struct place {
    uint16_t *key; /* its elements are PAGE_TOKENS apart */
    uint16_t *value;
};

static uint16_t *head_page(buffer *const *pages, struct kv_shape kv, uint32_t head, uint32_t slot)
{
    return (uint16_t *)buffer_at(pages[slot / PAGE_TOKENS], kv.offset + head * kv_head_bytes(kv.head_size));
}

static struct place place_in(uint16_t *page, uint32_t head_size, uint32_t slot)
{
    slot %= PAGE_TOKENS;
    return (struct place){page + slot, page + head_size * PAGE_TOKENS + slot * kv_padded_size(head_size)};
}

static struct place place_of(buffer *const *pages, struct kv_shape kv, uint32_t head, uint32_t slot)
{
    return place_in(head_page(pages, kv, head, slot), kv.head_size, slot);
}

static void copy_place(struct place to, struct place from, uint32_t head_size)
{
    for (size_t i = 0; i < head_size; i++)
        to.key[i * PAGE_TOKENS] = from.key[i * PAGE_TOKENS];
    memcpy(to.value, from.value, head_size * sizeof *to.value);
}

void cpu_move_slot(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to,
                   uint32_t from)
{
    (void)device;
    for (uint32_t head = 0; head < kv.heads; head++)
        copy_place(place_of(pages, kv, head, to), place_of(pages, kv, head, from), kv.head_size);
}

struct job {
    struct cpu *cpu;
    const struct attention *attention;
    struct rows keys, values;
    uint32_t block; /* queries to a task */
};

static void remember_head(void *context, uint32_t head, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    const struct attention *a = job->attention;
    uint32_t size = a->kv.head_size;
    uint16_t key[HEAD_SIZE_LIMIT];
    for (const struct span *span = a->spans; span < a->spans + a->span_count; span++)
        for (uint32_t i = 0; i < span->count; i++) {
            struct place place = place_of(span->pages, a->kv, head, span->slot + i);
            job->cpu->kernels->to_halves(place.value, row_at(job->values, span->row + i) + head * size, size);
            job->cpu->kernels->to_halves(key, row_at(job->keys, span->row + i) + head * size, size);
            for (size_t c = 0; c < size; c++)
                place.key[c * PAGE_TOKENS] = key[c];
        }
}

void cpu_remember(struct device *device, const struct attention *attention, struct rows keys,
                  struct rows values)
{
    struct job job = {cpu_of(device), attention, keys, values, 0};
    pool_run(job.cpu->pool, attention->kv.heads, remember_head, &job);
}

/* The page of the positions from `start` on, with a branch's own rows gathered into their places. */
static const uint16_t *logical_page(uint16_t *spare, const struct span *span, struct kv_shape kv,
                                    uint32_t head, uint32_t start)
{
    const uint16_t *page = head_page(span->pages, kv, head, start);
    if (!span->detour || start + PAGE_TOKENS <= span->fork)
        return page;
    memcpy(spare, page, kv_head_bytes(kv.head_size));
    uint32_t end = MIN(start + PAGE_TOKENS, span->position + span->count);
    for (uint32_t p = MAX(start, span->fork); p < end; p++)
        copy_place(place_in(spare, kv.head_size, p),
                   place_of(span->pages, kv, head, span->detour[p - span->fork]), kv.head_size);
    return spare;
}

static uint32_t first_seen(const struct attention *a, uint32_t position)
{
    return a->window && position >= a->window ? position + 1 - a->window : 0;
}

static uint8_t slot_within(uint32_t position, uint32_t page_start)
{
    return (uint8_t)MIN(saturating_sub(position, page_start), PAGE_TOKENS);
}

/* A span's queries for one key head are numbered row by row. This takes `count` of them from `first` on. */
static void attend_block(const struct job *job, struct workspace *work, const struct span *span,
                         uint32_t head, uint32_t first, uint32_t count)
{
    const struct attention *a = job->attention;
    const struct kernel_set *kernels = job->cpu->kernels;
    uint32_t group = a->heads / a->kv.heads, size = a->kv.head_size, padded = kv_padded_size(size);
    uint32_t positions[QUERY_LIMIT] = {0};
    size_t rows[QUERY_LIMIT] = {0};

    struct attention_state *state = &work->state;
    state->count = count;
    state->head_size = size;
    state->queries = work->queries;
    state->sums = work->sums;
    memset(state->sums, 0, sizeof(float) * count * padded);
    memset(state->totals, 0, count * sizeof *state->totals);
    for (uint32_t q = 0; q < count; q++) {
        uint32_t row = (first + q) / group;
        positions[q] = span->position + row;
        rows[q] = (size_t)(span->row + row) * a->heads + head * group + (first + q) % group;
        kernels->scale(state->queries + q * padded, row_at(a->queries, rows[q]), a->scale, NULL, size);
        state->peaks[q] = -FLT_MAX;
    }

    uint32_t last = positions[count - 1];
    for (uint32_t start = (uint32_t)round_down(first_seen(a, positions[0]), PAGE_TOKENS); start <= last;
         start += PAGE_TOKENS) {
        for (uint32_t q = 0; q < count; q++) {
            state->first[q] = slot_within(first_seen(a, positions[q]), start);
            state->end[q] = slot_within(positions[q] + 1, start);
        }
        uint32_t next = start + PAGE_TOKENS;
        kernels->attend_page(state, logical_page(work->gathered_page, span, a->kv, head, start),
                             next <= last ? head_page(span->pages, a->kv, head, next) : NULL);
    }
    for (uint32_t q = 0; q < count; q++)
        kernels->scale(row_at(a->output, rows[q]), state->sums + q * padded, 1 / join_lanes(state->totals[q]),
                       NULL, size);
}

static uint32_t queries_of(const struct attention *a, const struct span *span)
{
    return span->count * (a->heads / a->kv.heads);
}

static uint32_t count_tasks(const struct attention *a, uint32_t block)
{
    uint32_t blocks = 0;
    for (uint32_t i = 0; i < a->span_count; i++)
        blocks += (uint32_t)divide_up(queries_of(a, &a->spans[i]), block);
    return blocks * a->kv.heads;
}

static void attend_task(void *context, uint32_t task, unsigned thread)
{
    const struct job *job = context;
    const struct attention *a = job->attention;
    for (const struct span *span = a->spans;; span++) {
        uint32_t queries = queries_of(a, span), blocks = (uint32_t)divide_up(queries, job->block);
        if (task < blocks * a->kv.heads) {
            uint32_t first = task % blocks * job->block;
            attend_block(job, &job->cpu->workspaces[thread], span, task / blocks, first,
                         MIN(job->block, queries - first));
            return;
        }
        task -= blocks * a->kv.heads;
    }
}

void cpu_attend(struct device *device, const struct attention *attention)
{
    struct job job = {cpu_of(device), attention, .block = QUERY_LIMIT};
    while (job.block > 1 && count_tasks(attention, job.block) < job.cpu->threads)
        job.block = job.block > 4 ? (uint32_t)round_up(job.block / 2, 4) : job.block / 2;
    pool_run(job.cpu->pool, count_tasks(attention, job.block), attend_task, &job);
}
