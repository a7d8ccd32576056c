/* Cuts the CPU's attention into tasks. query_block.h has the arithmetic, which is the same either way.
 *
 * With enough blocks of queries, as in prefill, a task takes one block over its whole context. Otherwise the
 * context is split too: one loop computes each block's segments into cpu->partials, and a second folds them.
 * A context whose segments do not all fit there takes several such rounds. */
#include "backend/cpu/query_block.h"

enum step { WHOLE_CONTEXTS, SEGMENTS, FOLDS };

struct attention_tasks {
    struct cpu_device *cpu;
    const struct attention *attention;
    enum step step;
    uint32_t block_queries;
    /* A round takes up to `round_segments` of each sequence, after the `done` that earlier rounds took. */
    uint32_t round_segments, done;
};

/* Neighbouring spans of one sequence. */
struct seq_group {
    const struct attn_span *first, *end;
    uint32_t queries; /* for one KV head */
    size_t before;    /* the queries of all heads in earlier groups */
};

/* The group after `last`. Past the last span, it has no queries. */
static struct seq_group next_group(const struct attention *a, struct seq_group last)
{
    struct seq_group seq = {last.end, last.end, .before = last.before + (size_t)last.queries * a->kv.heads};
    for (; seq.end < a->spans + a->span_count && seq.end->pages == seq.first->pages; seq.end++)
        seq.queries += seq.end->count * gqa_group(a);
    return seq;
}

static struct seq_group first_group(const struct attention *a)
{
    return next_group(a, (struct seq_group){.end = a->spans});
}

static struct segment_range group_segments(const struct attention *a, struct seq_group seq)
{
    struct visible_range all = {UINT32_MAX, 0};
    for (const struct attn_span *span = seq.first; span < seq.end; span++) {
        all = visible_union(all, attention_visible(a, span, span->position));
        all = visible_union(all, attention_visible(a, span, span->position + span->count - 1));
    }
    return segments_of(all);
}

static struct segment_range round_of(const struct attention_tasks *tasks, struct segment_range all)
{
    uint32_t first = MIN(all.first + tasks->done, all.end);
    return (struct segment_range){first, MIN(first + tasks->round_segments, all.end)};
}

static uint32_t blocks_of(const struct attention_tasks *tasks, struct seq_group seq)
{
    return (uint32_t)divide_up(seq.queries, tasks->block_queries);
}

static uint32_t tasks_per_block(const struct attention_tasks *tasks, struct seq_group seq)
{
    if (tasks->step == WHOLE_CONTEXTS)
        return 1;
    struct segment_range round = round_of(tasks, group_segments(tasks->attention, seq));
    return tasks->step == SEGMENTS ? round.end - round.first : round.end > round.first;
}

static uint32_t group_tasks(const struct attention_tasks *tasks, struct seq_group seq)
{
    return tasks->attention->kv.heads * blocks_of(tasks, seq) * tasks_per_block(tasks, seq);
}

static uint32_t count_tasks(const struct attention_tasks *tasks)
{
    uint32_t count = 0;
    for (struct seq_group seq = first_group(tasks->attention); seq.queries;
         seq = next_group(tasks->attention, seq))
        count += group_tasks(tasks, seq);
    return count;
}

/* The partials are [queries, round_segments + 1, softmax_sums_width]. A query's last slot carries its total
 * from round to round. */
static struct rows partials_at(const struct attention_tasks *tasks, size_t query, uint32_t slot)
{
    uint32_t width = softmax_sums_width(tasks->attention->kv), stride = (tasks->round_segments + 1) * width;
    return (struct rows){cpu_buffer(tasks->cpu->partials + query * stride + slot * width), .width = width,
                         .stride = stride};
}

static void attend_whole_context(const struct query_block *block)
{
    struct segment_range all = segments_of(block->visible);
    query_block_begin_total(block);
    query_block_begin_segments(block, true);
    for (uint32_t segment = all.first; segment < all.end; segment++) {
        query_block_attend(block, segment);
        query_block_fold(block, segment);
    }
    query_block_finish(block);
}

static void attend_segment(const struct attention_tasks *tasks, const struct query_block *block, size_t query,
                           struct segment_range all, uint32_t slot)
{
    uint32_t segment = round_of(tasks, all).first + slot;
    query_block_begin_segments(block, segment == all.first);
    query_block_attend(block, segment);
    query_block_save(block, &block->workspace->softmax.segment, partials_at(tasks, query, slot));
}

static void fold_round(const struct attention_tasks *tasks, const struct query_block *block, size_t query,
                       struct segment_range all)
{
    struct softmax_state *state = &block->workspace->softmax;
    struct segment_range round = round_of(tasks, all);
    struct rows carried = partials_at(tasks, query, tasks->round_segments);
    if (round.first == all.first)
        query_block_begin_total(block);
    else
        query_block_load(block, &state->total, carried);
    for (uint32_t segment = round.first; segment < round.end; segment++) {
        query_block_load(block, &state->segment, partials_at(tasks, query, segment - round.first));
        query_block_fold(block, segment);
    }
    if (round.end == all.end)
        query_block_finish(block);
    else
        query_block_save(block, &state->total, carried);
}

/* Tasks are numbered by sequence, then KV head, then block of queries, then segment. So a thread's next task
 * often starts with the page that its last one prefetched. */
static void attend_task(void *context, uint32_t task, unsigned thread)
{
    const struct attention_tasks *tasks = context;
    const struct attention *a = tasks->attention;
    struct seq_group seq = first_group(a);
    uint32_t count = group_tasks(tasks, seq);
    while (task >= count) {
        task -= count;
        seq = next_group(a, seq);
        count = group_tasks(tasks, seq);
    }

    uint32_t blocks = blocks_of(tasks, seq), parts = count / blocks / a->kv.heads;
    uint32_t first = task / parts % blocks * tasks->block_queries;
    struct query_block block = {a, tasks->cpu->kernels, &tasks->cpu->workspaces[thread],
                                .head = task / parts / blocks,
                                .count = MIN(tasks->block_queries, seq.queries - first)};
    query_block_open(&block, seq.first, first);
    size_t query = seq.before + (size_t)block.head * seq.queries + first;
    if (tasks->step == WHOLE_CONTEXTS)
        attend_whole_context(&block);
    else if (tasks->step == SEGMENTS)
        attend_segment(tasks, &block, query, group_segments(a, seq), task % parts);
    else
        fold_round(tasks, &block, query, group_segments(a, seq));
}

/* The size of a call, with blocks of QUERY_LIMIT. */
struct attention_size {
    uint64_t queries, blocks, block_segments;
    uint32_t most_segments;
};

static struct attention_size size_of(const struct attention *a)
{
    struct attention_size size = {0};
    for (struct seq_group seq = first_group(a); seq.queries; seq = next_group(a, seq)) {
        struct segment_range all = group_segments(a, seq);
        uint64_t blocks = divide_up(seq.queries, QUERY_LIMIT) * a->kv.heads;
        size.queries += (uint64_t)seq.queries * a->kv.heads;
        size.blocks += blocks;
        size.block_segments += blocks * (all.end - all.first);
        size.most_segments = MAX(size.most_segments, all.end - all.first);
    }
    return size;
}

/* Returns how many segments a round should take, or zero to keep contexts whole. The times are the busiest
 * thread's, in segments. Passing the sums through memory is taken to add a quarter. */
static uint32_t plan_rounds(const struct cpu_device *cpu, struct kv_shape kv, struct attention_size size)
{
    if (!size.blocks)
        return 0;
    uint64_t even = divide_up(size.blocks, cpu->threads) * size.block_segments / size.blocks;
    uint64_t whole = MAX(even, size.most_segments), split = divide_up(size.block_segments, cpu->threads);
    uint64_t slots = cpu_partial_floats(cpu->threads) / (size.queries * softmax_sums_width(kv));
    return slots > 2 && 5 * split < 4 * whole ? (uint32_t)MIN(slots - 1, size.most_segments) : 0;
}

/* Smaller blocks read the same pages again, so they shrink only while half of the threads would idle. They
 * stay multiples of four, which the kernel takes at once. */
static void run_blocks(struct attention_tasks tasks, enum step step)
{
    tasks.step = step;
    while (tasks.block_queries > 1 && 2 * count_tasks(&tasks) <= tasks.cpu->threads) {
        uint32_t half = tasks.block_queries / 2;
        tasks.block_queries = tasks.block_queries > 4 ? (uint32_t)round_up(half, 4) : half;
    }
    pool_run(tasks.cpu->pool, count_tasks(&tasks), attend_task, &tasks);
}

static void run_folds(struct attention_tasks tasks, uint64_t queries)
{
    tasks.step = FOLDS;
    tasks.block_queries = (uint32_t)MIN(divide_up(queries, tasks.cpu->threads), QUERY_LIMIT);
    pool_run(tasks.cpu->pool, count_tasks(&tasks), attend_task, &tasks);
}

static void cpu_attend(struct device *device, const struct attention *attention)
{
    struct attention_size size = size_of(attention);
    struct attention_tasks tasks = {cpu_of(device), attention, .block_queries = QUERY_LIMIT,
                                    .round_segments = plan_rounds(cpu_of(device), attention->kv, size)};
    if (!tasks.round_segments)
        run_blocks(tasks, WHOLE_CONTEXTS);
    for (; tasks.round_segments && tasks.done < size.most_segments; tasks.done += tasks.round_segments) {
        run_blocks(tasks, SEGMENTS);
        run_folds(tasks, size.queries);
    }
    work_count_attention(&device->done, attention);
}

void cpu_provide_attention(struct device *device)
{
    device->attend = cpu_attend;
}
