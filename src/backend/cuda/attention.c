/* The GPU's KV cache and attention. kernels/attention.cuh has the algorithm. */
#include "backend/cuda/cuda_device.h"

#include <string.h>

/* With fewer blocks than this for each SM, the pages are split among blocks too. */
enum { BLOCKS_PER_SM = 4 };

static struct gpu_kv_layout layout_of(struct kv_shape kv)
{
    return (struct gpu_kv_layout){.side_bytes = (uint32_t)kv_side_bytes(kv),
                                  .head_dim = (uint16_t)kv.head_dim,
                                  .width = (uint16_t)kv_padded_dim(kv),
                                  .heads = (uint16_t)kv.heads,
                                  .bits = (uint8_t)kv.bits,
                                  .sides = kv.mla ? 1 : 2};
}

static struct rows layer_page(buffer *const *pages, struct kv_shape kv, uint32_t slot)
{
    return rows_over(buffer_at(pages[slot / PAGE_TOKENS], kv.offset), kv_part_bytes(kv));
}

/* Spans with consecutive rows and slots are stored together. A draft tree's branches usually have those. */
static void cuda_kv_store(struct device *device, const struct attention *a, struct rows keys,
                          struct rows values)
{
    struct row_op op = {ROW_KV_STORE, .kv = layout_of(a->kv)};
    op.pieces = op.kv.heads * op.kv.sides;
    for (const struct attn_span *next = a->spans, *end = next + a->span_count; next < end;) {
        const struct attn_span *span = next;
        uint32_t count = 0;
        while (next < end && next->pages == span->pages && next->row == span->row + count &&
               next->slot == span->slot + count) {
            count += next->count;
            next++;
        }
        for (uint32_t done = 0, rows; done < count; done += rows) {
            op.int_arg = (span->slot + done) % PAGE_TOKENS;
            rows = MIN(count - done, PAGE_TOKENS - op.int_arg);
            op.items = rows * op.pieces;
            op.output = layer_page(span->pages, a->kv, span->slot + done);
            op.input = rows_range(keys, span->row + done, rows);
            op.other = rows_range(values, span->row + done, rows);
            queue_row_op(cuda_of(device), op);
        }
    }
}

static void cuda_kv_move(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to,
                         uint32_t from)
{
    struct row_op op = {ROW_KV_MOVE, .int_arg = to % PAGE_TOKENS * PAGE_TOKENS + from % PAGE_TOKENS,
                        .output = layer_page(pages, kv, to), .input = layer_page(pages, kv, from),
                        .kv = layout_of(kv)};
    op.pieces = op.kv.heads * op.kv.sides;
    queue_row_op(cuda_of(device), op);
}

struct attention_launch {
    const struct attention *attention;
    bool resumes; /* an earlier part of this chunk is already in softmax_state */
    struct attention_args args;
    uint32_t tiles; /* of queries, for each KV head */
};

static struct visible_range visible_to_span(const struct attention *a, const struct attn_span *span)
{
    return (struct visible_range){attention_visible(a, span, span->position).start,
                                  attention_visible(a, span, span->position + span->count - 1).end};
}

/* How many pages a span and its neighbours of the same sequence reach. */
static uint32_t pages_reached(const struct attention *a, const struct attn_span *first)
{
    const struct attn_span *end = a->spans + a->span_count;
    uint32_t slots = 0;
    for (const struct attn_span *span = first; span < end && span->pages == first->pages; span++)
        slots = MAX(slots, MAX(span->slot + span->count, visible_to_span(a, span).end));
    return (uint32_t)divide_up(slots, PAGE_TOKENS);
}

/* The table has the span_views, and then each span's page addresses and tree slots, padded to eight bytes. */
static bool add_span(struct attention_launch *launch, struct string *table, uint32_t index, sl_error *error)
{
    const struct attention *a = launch->attention;
    const struct attn_span *span = &a->spans[index];
    struct span_view view = {.row = span->row,
                             .count = span->count,
                             .position = span->position,
                             .slot = span->slot,
                             .fork = span->fork,
                             .streamed = span->streamed | launch->resumes,
                             .floor = span->floor,
                             .horizon = span->horizon,
                             .first_tile = launch->tiles,
                             .pages = (uint32_t)(table->count / sizeof(buffer *)),
                             .tree_slots = NO_TREE_SLOTS};
    if (index && span->pages == span[-1].pages)
        view.pages = ((const struct span_view *)table->items)[index - 1].pages;
    else if (!a->chunk && !a->gather &&
             !string_append(table, span->pages, pages_reached(a, span) * sizeof(buffer *), error))
        return false;
    if (span->tree_slots) {
        uint32_t depth = span->position + span->count - span->fork;
        view.tree_slots = (uint32_t)(table->count / sizeof *span->tree_slots);
        if (!string_append(table, span->tree_slots, depth * sizeof *span->tree_slots, error) ||
            !string_append(table, &(uint32_t){0}, depth % 2 * sizeof(uint32_t), error))
            return false;
    }
    ((struct span_view *)table->items)[index] = view;

    struct attention_args *args = &launch->args;
    struct visible_range visible = visible_to_span(a, span);
    launch->tiles += (uint32_t)divide_up((uint64_t)span->count * args->group, args->tile_size);
    args->tile_queries = MAX(args->tile_queries, MIN(span->count * args->group, TILE_QUERIES));
    args->splits =
        MAX(args->splits, (uint32_t)divide_up(visible.end, PAGE_TOKENS) - visible.start / PAGE_TOKENS);
    return true;
}

/* Builds the table, and uploads it unless the last one is the same. Its place is fixed, so that a graph's
 * arguments can stay as they are. */
static bool upload_spans(struct cuda_device *cuda, struct attention_launch *launch)
{
    struct string *fresh = &cuda->next_table, *last = &cuda->table.bytes;
    uint32_t count = launch->attention->span_count;
    fresh->count = 0;
    if (!ARRAY_RESERVE(fresh, count * sizeof(struct span_view), &cuda->failure))
        return false;
    fresh->count = count * sizeof(struct span_view);
    for (uint32_t i = 0; i < count; i++)
        if (!add_span(launch, fresh, i, &cuda->failure))
            return false;
    if (fresh->count > SPAN_TABLE_BYTES)
        return FAIL(&cuda->failure, SL_ERROR_UNSUPPORTED,
                    "a pass is too large for the GPU; lower --max-batch");
    launch->args.table_ready =
        fresh->count == last->count && memcmp(fresh->items, last->items, last->count) == 0;
    if (!launch->args.table_ready) {
        struct string older = *last;
        cuda_write(&cuda->device, cuda->table.copy, fresh->items, fresh->count);
        *last = *fresh;
        *fresh = older;
    }
    launch->args.spans = (const struct span_view *)cuda->table.copy;
    launch->args.pages = (const uint8_t *const *)cuda->table.copy;
    launch->args.tree_slots = (const uint32_t *)cuda->table.copy;
    return true;
}

/* The partial results may take `room` bytes of the workspace. If they need more, the blocks run in rounds. */
static void run_attention(struct cuda_device *cuda, struct attention_launch *launch, uint64_t room)
{
    struct attention_args *args = &launch->args;
    if (!launch->attention->span_count || !upload_spans(cuda, launch))
        return;
    uint32_t blocks = launch->tiles * args->kv.heads;
    uint64_t split_bytes = sizeof(float) * args->tile_queries * (args->kv.width + STATS_FLOATS);
    if (blocks >= BLOCKS_PER_SM * cuda->gpu->sm_count || args->splits > MIN(room / split_bytes, GRID_LIMIT))
        args->splits = 1;
    enum kernel kernel = KERNEL_attention_576;
    if (args->kv.width <= WIDE_HEAD)
        kernel = args->kv.width <= NARROW_HEAD ? KERNEL_attention_128 : KERNEL_attention_256;
    for (uint32_t limit = (uint32_t)(room / split_bytes / args->splits); args->first_block < blocks;
         args->first_block += limit) {
        uint32_t count = MIN(blocks - args->first_block, limit);
        queue_launch(cuda, kernel, (struct launch_grid){count, args->splits, 1}, args);
        args->table_ready = true;
        queue_launch(cuda, KERNEL_attention_combine, (struct launch_grid){count, args->tile_queries, 1},
                     args);
    }
    work_count_attention(&cuda->device.done, launch->attention);
}

static struct kv_view upload_view(struct cuda_device *cuda, struct kv_view view)
{
    view.pages = (buffer *const *)queue_upload(cuda, view.pages, view.page_count * sizeof(buffer *));
    if (view.tree_slots)
        view.tree_slots =
            (const uint32_t *)queue_upload(cuda, view.tree_slots, view.depth * sizeof *view.tree_slots);
    return view;
}

static struct kv_gather upload_gather(struct cuda_device *cuda, struct kv_gather gather)
{
    gather.from = upload_view(cuda, gather.from);
    gather.rows =
        (const struct gather_row *)queue_upload(cuda, gather.rows, gather.count * sizeof *gather.rows);
    return gather;
}

/* Whether attention_wide can run it, and has enough full tiles for the GPU. */
static bool is_wide(const struct cuda_device *cuda, const struct attention *a)
{
    uint64_t queries = 0;
    for (const struct attn_span *span = a->spans; span < a->spans + a->span_count; span++) {
        if (span->streamed)
            return false;
        queries += (uint64_t)span->count * a->heads;
    }
    uint64_t blocks = MAX((uint64_t)a->span_count * a->kv.heads / 2, cuda->gpu->sm_count / 4 + 1);
    return !a->chunk && !a->gather && a->kv.bits == 16 && kv_padded_dim(a->kv) <= NARROW_HEAD &&
           queries >= blocks * WIDE_TILE_QUERIES;
}

static struct attention_launch launch_for(const struct cuda_device *cuda, const struct attention *a)
{
    return (struct attention_launch){
        a, .args = {.span_count = a->span_count,
                    .tile_size = is_wide(cuda, a) ? WIDE_TILE_QUERIES : TILE_QUERIES,
                    .offset = a->kv.offset,
                    .kv = layout_of(a->kv),
                    .group = a->heads / a->kv.heads,
                    .window = a->window,
                    .chunked = a->chunked,
                    .scale = a->scale,
                    .queries = a->queries,
                    .output = a->output,
                    .softmax_state = a->softmax_state,
                    .sinks = (const float *)a->sinks,
                    .states = (float *)cuda->workspace,
                    .splits = 1}};
}

/* The chunk's pages are copied into the second half of the workspace, as many at a time as fit. */
static void attend_chunk(struct cuda_device *cuda, struct attention attention)
{
    const struct kv_chunk whole = *attention.chunk;
    const uint64_t half = WORKSPACE_BYTES / 2, page_bytes = kv_part_bytes(attention.kv);
    if (page_bytes > half) {
        error_set(&cuda->failure, SL_ERROR_UNSUPPORTED,
                  "this model's keys and values are too wide to stream through a GPU; leave --kv-budget out");
        return;
    }
    for (uint32_t done = 0, limit = (uint32_t)(half / page_bytes); done < whole.count; done += limit) {
        struct kv_chunk some = {whole.layer_pages + done, whole.position + done * PAGE_TOKENS,
                                MIN(whole.count - done, limit)};
        for (uint32_t i = 0; i < some.count; i++)
            cuda_write(&cuda->device, buffer_at(cuda->workspace, half + i * page_bytes), some.layer_pages[i],
                       page_bytes);
        attention.chunk = &some;
        struct attention_launch launch = launch_for(cuda, &attention);
        launch.resumes = done > 0;
        launch.args.chunk = (const uint8_t *)buffer_at(cuda->workspace, half);
        launch.args.chunk_start = some.position;
        launch.args.chunk_end = some.position + some.count * PAGE_TOKENS;
        run_attention(cuda, &launch, half);
    }
}

static void attend_wide(struct cuda_device *cuda, struct attention_launch *launch)
{
    if (upload_spans(cuda, launch))
        queue_launch(cuda, KERNEL_attention_wide,
                     (struct launch_grid){launch->tiles * launch->args.kv.heads, 1, 1}, &launch->args);
    work_count_attention(&cuda->device.done, launch->attention);
}

static void cuda_attend(struct device *device, const struct attention *attention)
{
    if (attention->chunk) {
        attend_chunk(cuda_of(device), *attention);
        return;
    }
    struct attention_launch launch = launch_for(cuda_of(device), attention);
    if (attention->gather)
        launch.args.gather = upload_gather(cuda_of(device), *attention->gather);
    if (launch.args.tile_size == WIDE_TILE_QUERIES)
        attend_wide(cuda_of(device), &launch);
    else
        run_attention(cuda_of(device), &launch, WORKSPACE_BYTES);
}

/* The spans' table is the one that attention will want next. */
static void cuda_prepare_heads(struct device *device, const struct attention *a,
                               const struct new_heads *heads)
{
    struct cuda_device *cuda = cuda_of(device);
    struct attention_launch launch = launch_for(cuda, a);
    if (!upload_spans(cuda, &launch))
        return;
    struct heads_args args = {launch.args,
                              heads->keys,
                              heads->values,
                              heads->cos_sin,
                              (const float *)heads->query_norm,
                              (const float *)heads->key_norm,
                              heads->epsilon,
                              heads->rope_style};
    uint32_t blocks = (uint32_t)divide_up(a->heads + 2 * a->kv.heads, THREADS_prepare_heads / WARP);
    queue_launch(cuda, KERNEL_prepare_heads, (struct launch_grid){heads->keys.count, blocks, 1}, &args);
}

/* Sparse attention */

static void cuda_index_scores(struct device *device, const struct index_scores *index)
{
    struct index_args args = {*index, index_scores_range(index)};
    uint32_t blocks = (uint32_t)divide_up(args.entries.end - args.entries.start, BLOCK_ENTRIES);
    args.index.keys = upload_view(cuda_of(device), index->keys);
    queue_launch(cuda_of(device), KERNEL_score_entries, (struct launch_grid){blocks, index->scores.count, 1},
                 &args);
    work_count_index(&device->done, index);
}

static void cuda_select(struct device *device, const struct selection *selection)
{
    queue_launch(cuda_of(device), KERNEL_select_blocks, (struct launch_grid){selection->scores.count, 1, 1},
                 selection);
}

static void cuda_kv_gather(struct device *device, const struct kv_gather *gather)
{
    struct cuda_device *cuda = cuda_of(device);
    struct gather_args args = {upload_gather(cuda, *gather), layout_of(gathered_shape(gather->from.kv))};
    uint32_t blocks = (uint32_t)divide_up(gather_slots(gather), THREADS_gather_entries / WARP);
    queue_launch(cuda, KERNEL_gather_entries, (struct launch_grid){blocks, gather->count, args.kv.heads},
                 &args);
}

void cuda_provide_attention(struct device *device)
{
    device->kv_store = cuda_kv_store;
    device->prepare_heads = cuda_prepare_heads;
    device->kv_move = cuda_kv_move;
    device->attend = cuda_attend;
    device->index_scores = cuda_index_scores;
    device->select = cuda_select;
    device->kv_gather = cuda_kv_gather;
}
