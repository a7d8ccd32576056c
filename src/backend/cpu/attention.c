/* Attention over pages. A task is a block of one sequence's queries that share a key head, so that it reads
 * each page once for all of them, even where they lie on different branches of a tree. */
#include "backend/cpu/kv_cache.h"
#include "backend/cpu/mla.h"

#include <float.h>
#include <string.h>

struct job {
    struct cpu *cpu;
    const struct attention *attention;
    const struct kv_chunk *chunk; /* NULL for the pages in memory, which end the softmax */
    uint32_t block;               /* queries to a task */
};

/* Neighbouring spans of one sequence. Their queries for one key head are numbered row by row. */
struct kin {
    const struct attn_span *first, *end;
    uint32_t queries;
};

struct query {
    const struct attn_span *span;
    uint32_t position;
    size_t row; /* among the queries, the output and the carry */
};

struct block {
    const struct job *job;
    struct workspace *work;
    uint32_t head, count;
    struct query queries[QUERY_LIMIT];
};

static uint32_t group_size(const struct attention *a)
{
    return a->heads / a->kv.heads;
}

/* Past the last span it has no queries. */
static struct kin kin_at(const struct attention *a, const struct attn_span *first)
{
    struct kin kin = {first, first, 0};
    for (; kin.end < a->spans + a->span_count && kin.end->pages == first->pages; kin.end++)
        kin.queries += kin.end->count * group_size(a);
    return kin;
}

static uint8_t slot_within(uint32_t position, uint32_t page_start)
{
    return (uint8_t)MIN(saturating_sub(position, page_start), PAGE_TOKENS);
}

static const uint8_t *page_at(const struct block *block, uint32_t start)
{
    const struct kv_chunk *chunk = block->job->chunk;
    struct kv_shape kv = block->job->attention->kv;
    if (!chunk)
        return kv_slot_of(block->queries->span->pages, kv, block->head, start).page;
    return cpu_memory(chunk->layer_pages[(start - chunk->position) / PAGE_TOKENS]) +
           block->head * kv_head_bytes(kv);
}

static bool detours_in(const struct attn_span *span, uint32_t page_start)
{
    return span->tree_slots && page_start + PAGE_TOKENS > span->fork;
}

/* A copy of a page with a branch's own rows gathered into their places. */
static const uint8_t *gather(const struct block *block, const struct attn_span *span, uint32_t start)
{
    struct kv_shape kv = block->job->attention->kv;
    uint8_t *spare = block->work->gathered_page;
    memcpy(spare, page_at(block, start), kv_head_bytes(kv));
    uint32_t end = MIN(start + PAGE_TOKENS, span->position + span->count);
    for (uint32_t p = MAX(start, span->fork); p < end; p++)
        if (span->tree_slots[p - span->fork] != p)
            slot_copy((struct kv_slot){spare, p - start},
                      kv_slot_of(span->pages, kv, block->head, span->tree_slots[p - span->fork]), kv);
    return spare;
}

static const uint8_t *values_of(const struct block *block, const uint8_t *keys)
{
    struct kv_shape kv = block->job->attention->kv;
    if (!kv.mla)
        return keys + kv_side_offset(kv, KV_VALUES);
    uint8_t *spare = block->work->gathered_page + kv_side_offset(kv, KV_VALUES);
    keys_as_values(spare, keys, kv);
    return spare;
}

/* Queries take a page together, except that each branch with a detour in it needs its own copy. */
static void visit_page(const struct block *block, uint32_t start, const uint8_t *next_page)
{
    for (uint32_t first = 0, end; first < block->count; first = end) {
        const struct attn_span *span = block->queries[first].span;
        bool own = detours_in(span, start);
        for (end = first + 1; end < block->count; end++)
            if (block->queries[end].span != span && (own || detours_in(block->queries[end].span, start)))
                break;
        const uint8_t *keys = own ? gather(block, span, start) : page_at(block, start);
        block->job->cpu->kernels->attend_page(&block->work->state, first, end, keys, values_of(block, keys),
                                              next_page);
    }
}

static void visit_pages(const struct block *block)
{
    struct attention_state *state = &block->work->state;
    struct visible_range sights[QUERY_LIMIT], all = {UINT32_MAX, 0};
    for (uint32_t q = 0; q < block->count; q++) {
        sights[q] = attention_visible(block->job->attention, block->job->chunk, block->queries[q].span,
                                      block->queries[q].position);
        all = visible_union(all, sights[q]);
    }
    for (uint32_t start = (uint32_t)round_down(all.start, PAGE_TOKENS); start < all.end;
         start += PAGE_TOKENS) {
        for (uint32_t q = 0; q < block->count; q++) {
            state->first[q] = slot_within(sights[q].start, start);
            state->end[q] = slot_within(sights[q].end, start);
        }
        visit_page(block, start, page_at(block, start + PAGE_TOKENS < all.end ? start + PAGE_TOKENS : start));
    }
}

/* A row of the carry has a query's sums, then its totals, then its peak. */
static void begin_query(const struct block *block, uint32_t q)
{
    const struct attention *a = block->job->attention;
    struct attention_state *state = &block->work->state;
    uint32_t size = a->kv.head_dim, width = kv_padded_dim(a->kv);
    float *query = state->queries + q * width, *sums = state->sums + q * width;
    block->job->cpu->kernels->scale(query, row_at(a->queries, block->queries[q].row), a->scale, NULL, size);
    memset(query + size, 0, (width - size) * sizeof *query);
    slot_rotate(query, a->kv);
    if (block->queries[q].span->streamed) {
        const float *carry = row_at(a->softmax_state, block->queries[q].row);
        memcpy(sums, carry, width * sizeof *sums);
        memcpy(state->totals[q], carry + width, sizeof *state->totals);
        state->peaks[q] = carry[width + SUM_LANES];
    } else {
        memset(sums, 0, width * sizeof *sums);
        memset(state->totals[q], 0, sizeof *state->totals);
        /* A sink is the first key, and so weighs 1 for now. */
        state->peaks[q] = a->sinks ? ((const float *)a->sinks)[block->queries[q].row % a->heads] : -FLT_MAX;
        state->totals[q][0] = a->sinks ? 1 : 0;
    }
}

static void end_query(const struct block *block, uint32_t q)
{
    const struct attention *a = block->job->attention;
    struct attention_state *state = &block->work->state;
    uint32_t width = kv_padded_dim(a->kv);
    float *sums = state->sums + q * width;
    if (block->job->chunk) {
        float *carry = row_at(a->softmax_state, block->queries[q].row);
        memcpy(carry, sums, width * sizeof *sums);
        memcpy(carry + width, state->totals[q], sizeof *state->totals);
        carry[width + SUM_LANES] = state->peaks[q];
    } else {
        slot_rotate(sums, a->kv);
        block->job->cpu->kernels->scale(row_at(a->output, block->queries[q].row), sums,
                                        1 / join_lanes(state->totals[q]), NULL, a->kv.head_dim);
    }
}

/* Fills the block with the queries from number `index` on, counted from the start of `span`. */
static void list_queries(struct block *block, const struct attn_span *span, uint32_t index)
{
    const struct attention *a = block->job->attention;
    uint32_t group = group_size(a);
    for (uint32_t q = 0; q < block->count; q++, index++) {
        for (; index >= span->count * group; span++)
            index -= span->count * group;
        size_t row = span->row + index / group;
        block->queries[q] = (struct query){span, span->position + index / group,
                                           row * a->heads + block->head * group + index % group};
    }
}

static uint32_t blocks_of(const struct job *job, struct kin kin)
{
    return (uint32_t)divide_up(kin.queries, job->block);
}

static void attend_task(void *context, uint32_t task, unsigned thread)
{
    const struct job *job = context;
    const struct attention *a = job->attention;
    struct kin kin = kin_at(a, a->spans);
    for (; task >= blocks_of(job, kin) * a->kv.heads; kin = kin_at(a, kin.end))
        task -= blocks_of(job, kin) * a->kv.heads;

    struct workspace *work = &job->cpu->workspaces[thread];
    uint32_t blocks = blocks_of(job, kin), first = task % blocks * job->block;
    struct block block = {job, work, task / blocks, .count = MIN(job->block, kin.queries - first)};
    work->state.kv = a->kv;
    work->state.queries = work->queries;
    work->state.sums = work->sums;
    list_queries(&block, kin.first, first);
    for (uint32_t q = 0; q < block.count; q++)
        begin_query(&block, q);
    visit_pages(&block);
    for (uint32_t q = 0; q < block.count; q++)
        end_query(&block, q);
}

static uint32_t count_tasks(const struct job *job)
{
    const struct attention *a = job->attention;
    uint32_t blocks = 0;
    for (struct kin kin = kin_at(a, a->spans); kin.queries; kin = kin_at(a, kin.end))
        blocks += blocks_of(job, kin);
    return blocks * a->kv.heads;
}

static void run(struct device *device, const struct attention *attention, const struct kv_chunk *chunk)
{
    struct job job = {cpu_of(device), attention, chunk, QUERY_LIMIT};
    while (job.block > 1 && count_tasks(&job) < job.cpu->threads)
        job.block = job.block > 4 ? (uint32_t)round_up(job.block / 2, 4) : job.block / 2;
    pool_run(job.cpu->pool, count_tasks(&job), attend_task, &job);
    attention_count_work(attention, chunk, &device->done);
}

void cpu_attend_chunk(struct device *device, const struct attention *attention, struct kv_chunk chunk)
{
    run(device, attention, &chunk);
}

void cpu_attend(struct device *device, const struct attention *attention)
{
    run(device, attention, NULL);
}
