/* Attention, and the slots that it reads. */
#include "backend/cuda/cuda_device.h"

#include <string.h>

/* With fewer units than this for each processor, pages are shared out too. */
enum { UNITS_A_PROCESSOR = 4, PART_LIMIT = 65535 };

static struct slot_layout layout_of(struct kv_shape kv)
{
    return (struct slot_layout){
        (uint32_t)kv_side_bytes(kv), (uint16_t)kv.head_dim, (uint16_t)kv_padded_dim(kv),
        (uint16_t)kv.heads,          (uint8_t)kv.bits,      kv.mla ? 1 : 2};
}

static struct rows share_of(buffer *const *pages, struct kv_shape kv, uint32_t slot)
{
    return rows_over(buffer_at(pages[slot / PAGE_TOKENS], kv.offset), kv.heads * kv_head_bytes(kv));
}

/* The branches of a tree usually have neighbouring rows and slots. */
static uint32_t join_neighbours(const struct attn_span **span, const struct attn_span *end)
{
    const struct attn_span *first = *span;
    uint32_t count = 0;
    while (*span < end && (*span)->pages == first->pages && (*span)->row == first->row + count &&
           (*span)->slot == first->slot + count)
        count += (*span)++->count;
    return count;
}

static void remember(struct device *device, const struct attention *a, struct rows keys, struct rows values)
{
    struct step step = {STEP_REMEMBER, .kv = layout_of(a->kv)};
    step.pieces = step.kv.heads * step.kv.sides;
    for (const struct attn_span *next = a->spans, *end = next + a->span_count; next < end;) {
        const struct attn_span *span = next;
        for (uint32_t count = join_neighbours(&next, end), done = 0, rows; done < count; done += rows) {
            step.choice = (span->slot + done) % PAGE_TOKENS;
            rows = MIN(count - done, PAGE_TOKENS - step.choice);
            step.items = rows * step.pieces;
            step.output = share_of(span->pages, a->kv, span->slot + done);
            step.input = rows_range(keys, span->row + done, rows);
            step.other = rows_range(values, span->row + done, rows);
            queue_step(cuda_of(device), step);
        }
    }
}

static void kv_move(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to,
                    uint32_t from)
{
    struct step step = {STEP_MOVE_SLOT, .choice = to % PAGE_TOKENS * PAGE_TOKENS + from % PAGE_TOKENS,
                        .output = share_of(pages, kv, to), .input = share_of(pages, kv, from),
                        .kv = layout_of(kv)};
    step.pieces = step.kv.heads * step.kv.sides;
    queue_step(cuda_of(device), step);
}

/* An attention, or a stretch of one that may have others before it. */
struct task {
    const struct attention *attention;
    const struct kv_chunk *chunk;
    bool resumes;
    struct attention_job job;
    uint32_t tiles;
};

static struct visible_range sight_of_span(const struct task *task, const struct attn_span *span)
{
    return (struct visible_range){
        attention_visible(task->attention, task->chunk, span, span->position).start,
        attention_visible(task->attention, task->chunk, span, span->position + span->count - 1).end};
}

/* The pages that a span and its neighbours of the same sequence reach. */
static uint32_t pages_reached(const struct task *task, const struct attn_span *first)
{
    const struct attn_span *end = task->attention->spans + task->attention->span_count;
    uint32_t slots = 0;
    for (const struct attn_span *span = first; span < end && span->pages == first->pages; span++)
        slots = MAX(slots, MAX(span->slot + span->count, sight_of_span(task, span).end));
    return (uint32_t)divide_up(slots, PAGE_TOKENS);
}

/* The table is the spans, and then each one's pages and detour, in multiples of eight bytes. */
static bool add_span(struct task *task, struct string *table, uint32_t index, sl_error *error)
{
    const struct attn_span *span = &task->attention->spans[index];
    struct span_view view = {span->row,
                             span->count,
                             span->position,
                             span->fork,
                             span->streamed | task->resumes,
                             span->floor,
                             span->horizon,
                             task->tiles,
                             (uint32_t)(table->count / sizeof(buffer *)),
                             NO_DETOUR};
    if (index && span->pages == span[-1].pages)
        view.pages = ((const struct span_view *)table->items)[index - 1].pages;
    else if (!task->chunk &&
             !string_append(table, span->pages, pages_reached(task, span) * sizeof(buffer *), error))
        return false;
    if (span->tree_slots) {
        uint32_t depth = span->position + span->count - span->fork;
        view.tree_slots = (uint32_t)(table->count / sizeof *span->tree_slots);
        if (!string_append(table, span->tree_slots, depth * sizeof *span->tree_slots, error) ||
            !string_append(table, &(uint32_t){0}, depth % 2 * sizeof(uint32_t), error))
            return false;
    }
    ((struct span_view *)table->items)[index] = view;

    struct attention_job *job = &task->job;
    struct visible_range visible = sight_of_span(task, span);
    task->tiles += (uint32_t)divide_up((uint64_t)span->count * job->group, TILE_QUERIES);
    job->tile_queries = MAX(job->tile_queries, MIN(span->count * job->group, TILE_QUERIES));
    job->parts = MAX(job->parts, (uint32_t)divide_up(visible.end, PAGE_TOKENS) - visible.start / PAGE_TOKENS);
    return true;
}

static bool list_spans(struct cuda_device *cuda, struct task *task)
{
    struct string *fresh = &cuda->next_table, *last = &cuda->table.bytes;
    uint32_t count = task->attention->span_count;
    fresh->count = 0;
    if (!ARRAY_RESERVE(fresh, count * sizeof(struct span_view), &cuda->failure))
        return false;
    fresh->count = count * sizeof(struct span_view);
    for (uint32_t i = 0; i < count; i++)
        if (!add_span(task, fresh, i, &cuda->failure))
            return false;
    task->job.is_listed = fresh->count == last->count &&
                          memcmp(fresh->items, last->items, last->count) == 0 &&
                          cuda->queue.listed - cuda->table.listed <= LIST_BYTES / 3;
    if (!task->job.is_listed) {
        struct string older = *last;
        cuda->table = (struct span_table){*fresh, .listed = cuda->queue.listed};
        cuda->table.copy = queue_list(cuda, fresh->items, fresh->count);
        *fresh = older;
    }
    task->job.spans = (const struct span_view *)cuda->table.copy;
    task->job.pages = (const uint8_t *const *)cuda->table.copy;
    task->job.detours = (const uint32_t *)cuda->table.copy;
    return true;
}

/* `room` is what the states may take of the workspace. */
static void run(struct cuda_device *cuda, struct task *task, uint64_t room)
{
    struct attention_job *job = &task->job;
    if (!task->attention->span_count || !list_spans(cuda, task))
        return;
    uint32_t units = task->tiles * job->kv.heads;
    uint64_t part_bytes = sizeof(float) * job->tile_queries * (job->kv.width + STATE_EXTRA);
    if (units >= UNITS_A_PROCESSOR * cuda->gpu->processors || job->parts > MIN(room / part_bytes, PART_LIMIT))
        job->parts = 1;
    enum kernel kernel = job->kv.width <= NARROW_HEAD ? KERNEL_attend_narrow
                         : job->kv.width <= WIDE_HEAD ? KERNEL_attend_wide
                                                      : KERNEL_attend_widest;
    for (uint32_t most = (uint32_t)(room / part_bytes / job->parts); job->first_unit < units;
         job->first_unit += most) {
        uint32_t count = MIN(units - job->first_unit, most);
        queue_launch(cuda, kernel, (struct grid){count, job->parts, 1}, job);
        job->is_listed = true;
        queue_launch(cuda, KERNEL_join_attention, (struct grid){count, job->tile_queries, 1}, job);
    }
    attention_count_work(task->attention, task->chunk, &cuda->device.done);
}

static struct task task_for(const struct cuda_device *cuda, const struct attention *a)
{
    return (struct task){a, .job = {.span_count = a->span_count,
                                    .offset = a->kv.offset,
                                    .kv = layout_of(a->kv),
                                    .group = a->heads / a->kv.heads,
                                    .window = a->window,
                                    .scale = a->scale,
                                    .queries = a->queries,
                                    .output = a->output,
                                    .carry = a->softmax_state,
                                    .sinks = (const float *)a->sinks,
                                    .states = (float *)cuda->workspace,
                                    .parts = 1}};
}

static void attend(struct device *device, const struct attention *attention)
{
    struct task task = task_for(cuda_of(device), attention);
    run(cuda_of(device), &task, WORKSPACE_BYTES);
}

/* The shares come over into the second half of the workspace. */
static void attend_chunk(struct device *device, const struct attention *attention, struct kv_chunk whole)
{
    struct cuda_device *cuda = cuda_of(device);
    const uint64_t half = WORKSPACE_BYTES / 2,
                   share_bytes = attention->kv.heads * kv_head_bytes(attention->kv);
    if (share_bytes > half) {
        error_set(&cuda->failure, SL_ERROR_UNSUPPORTED,
                  "this model's keys and values are too wide to stream through a GPU; leave --kv-budget out");
        return;
    }
    for (uint32_t done = 0, most = (uint32_t)(half / share_bytes); done < whole.count; done += most) {
        struct kv_chunk some = {whole.layer_pages + done, whole.position + done * PAGE_TOKENS,
                                MIN(whole.count - done, most)};
        for (uint32_t i = 0; i < some.count; i++)
            cuda_write(device, buffer_at(cuda->workspace, half + i * share_bytes), some.layer_pages[i],
                       share_bytes);
        struct task task = task_for(cuda, attention);
        task.chunk = &some;
        task.resumes = done > 0;
        task.job.stretch = (const uint8_t *)buffer_at(cuda->workspace, half);
        task.job.stretch_start = some.position;
        task.job.stretch_end = some.position + some.count * PAGE_TOKENS;
        run(cuda, &task, half);
    }
}

void cuda_provide_attention(struct device *device)
{
    device->kv_store = remember;
    device->kv_move = kv_move;
    device->attend = attend;
    device->attend_chunk = attend_chunk;
}
