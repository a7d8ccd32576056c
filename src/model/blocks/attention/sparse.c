/* Attention over gathered entries. A row gathers, in this order:
 *
 *     the tokens in its window                 only in a layer with compressed entries
 *     the entries of its selected blocks       or all that it sees, if it does not select
 *     the tokens after the last whole block    only where the indexer's keys alone are pooled
 *
 * Where they all lie in one resident part of the cache, a GPU reads them there. */
#include "model/blocks/attention/attention.h"

/* The room for gathered pages. Rows go in batches that fit it, and a row that is larger gets what it needs.
 * Wider batches keep a GPU busy, and read spilled pages less often. */
enum { GATHER_BYTES = 16 * MIB, WIDE_GATHER_BYTES = 64 * MIB, IN_PLACE_ROWS = 4096 };

static const struct kv_part *selected_part(const struct layer *layer)
{
    return &layer->attention.parts[layer->config->attention.compressor.ratio ? KV_COMPRESSED : KV_TOKENS];
}

static struct gather_row plan_window(const struct attention_config *cfg, uint32_t position)
{
    uint32_t first = window_start(position, cfg->window, false);
    return (struct gather_row){.first = first, .following = cfg->compressor.ratio ? position + 1 - first : 0};
}

static struct gather_row plan_entries(const struct attention_config *cfg, uint32_t position)
{
    uint32_t seen = entries_seen(position, ratio_shift(&cfg->compressor)),
             slot = plan_window(cfg, position).following;
    if (!indexer_selects(&cfg->indexer, position))
        return (struct gather_row){slot, .following = seen};
    /* Where the last block runs past the row, it is one that is always selected. */
    uint32_t size = indexer_block_entries(cfg), end = indexer_blocks(&cfg->indexer, position) * size;
    return (struct gather_row){slot,
                               .selected = cfg->indexer.top_k * size - (uint32_t)saturating_sub(end, seen),
                               .first = end, .following = (uint32_t)saturating_sub(seen, end)};
}

/* The most pages that a row among the first `tokens` gathers. */
static uint32_t row_pages(const struct attention_config *cfg, uint32_t tokens)
{
    uint32_t slots = tokens >> ratio_shift(&cfg->compressor);
    if (cfg->indexer.top_k)
        slots = MIN(slots, (cfg->indexer.top_k + 1) * indexer_block_entries(cfg) - 1);
    return (uint32_t)divide_up(slots + plan_window(cfg, tokens - 1).following, PAGE_TOKENS);
}

struct sparse_scratch {
    bool in_place; /* nothing is gathered, so there are no pages */
    uint32_t page_count;
    uint64_t page_bytes;
    buffer *room, *staging;
    buffer **pages;          /* [page_count] */
    struct attn_span *spans; /* [rows] */
    struct gather_row *rows; /* [rows] */
};

static struct sparse_scratch take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct model_layout *layout = pass->layout;
    uint64_t each = row_pages(&layer->config->attention, layout->context_window + DRAFT_LIMIT);
    uint64_t wanted = layout->for_gpu || layout->kv.budget ? WIDE_GATHER_BYTES : GATHER_BYTES;
    struct sparse_scratch s = {.page_bytes = kv_part_bytes(gathered_shape(selected_part(layer)->kv))};
    s.in_place = layout->for_gpu && !layout->kv.budget && !layer->config->attention.compressor.ratio;
    if (!s.in_place)
        s.page_count = (uint32_t)MIN(pass->count * each, MAX(wanted / s.page_bytes, each));
    s.room = pass_bytes(pass, s.page_count * s.page_bytes);
    s.staging = spilled_staging(pass);
    s.pages = pass_host(pass, s.page_count, sizeof(buffer *));
    s.spans = pass_host(pass, pass->count, sizeof *s.spans);
    s.rows = pass_host(pass, pass->count, sizeof *s.rows);
    return s;
}

void sparse_measure(struct pass *pass, const struct layer *layer)
{
    take_scratch(pass, layer);
}

static void gather_view(struct device *device, struct kv_view view, void *operation)
{
    struct kv_gather *gather = operation;
    gather->from = view;
    device->kv_gather(device, gather);
}

/* Some consecutive rows of a run, each with `pages` pages of the room. */
struct row_batch {
    const struct run *run;
    uint32_t row, position, count, pages;
};

static struct kv_gather gather_of(struct pass *pass, const struct attention_config *cfg,
                                  const struct sparse_scratch *s, struct row_batch batch)
{
    struct kv_gather gather = {.to = s->room,
                               .row_bytes = batch.pages * s->page_bytes,
                               .rows = s->rows,
                               .count = batch.count,
                               .block = indexer_block_entries(cfg),
                               .by_head = cfg->indexer.scoring == INDEX_BY_HEAD};
    if (cfg->indexer.top_k)
        gather.ids = rows_split(indexer_ids(pass, &cfg->indexer, batch.row, batch.count), cfg->indexer.top_k);
    return gather;
}

static void note_view(struct device *device, struct kv_view view, void *operation)
{
    (void)device;
    ((struct kv_gather *)operation)->from = view;
}

static bool gather_batch(struct pass *pass, const struct layer *layer, const struct sparse_scratch *s,
                         struct row_batch batch, struct kv_gather *gather)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct view_visitor visitor = {s->in_place ? note_view : gather_view, gather, s->staging};
    struct visible_range positions = {window_start(batch.position, cfg->window, false),
                                      batch.position + batch.count};
    if (cfg->compressor.ratio) {
        for (uint32_t i = 0; i < batch.count; i++)
            s->rows[i] = plan_window(cfg, batch.position + i);
        if (!spilled_each_view(pass, batch.run, &layer->attention.parts[KV_TOKENS], positions, visitor))
            return false;
    }
    for (uint32_t i = 0; i < batch.count; i++)
        s->rows[i] = plan_entries(cfg, batch.position + i);
    positions.start = 0;
    return spilled_each_view(pass, batch.run, selected_part(layer), positions, visitor);
}

/* Each row is the last token of a sequence of its own, which holds what it has gathered. */
static void attend_batch(struct pass *pass, struct attention attention, const struct sparse_scratch *s,
                         struct row_batch batch)
{
    for (uint32_t page = 0; page < batch.count * batch.pages; page++)
        s->pages[page] = buffer_at(s->room, page * s->page_bytes);
    for (uint32_t i = 0; i < batch.count; i++) {
        uint32_t last = s->rows[i].slot + s->rows[i].selected + s->rows[i].following - 1;
        s->spans[i] = (struct attn_span){attention.gather ? NULL : s->pages + (size_t)i * batch.pages,
                                         batch.row + i, 1, last, .slot = last};
    }
    if (!attention.gather)
        attention.kv = gathered_shape(attention.kv);
    attention.window = 0;
    attention.spans = s->spans;
    attention.span_count = batch.count;
    pass->device->attend(pass->device, &attention);
}

bool sparse_attend(struct pass *pass, const struct layer *layer, const struct attention *attention)
{
    const struct attention_config *cfg = &layer->config->attention;
    struct sparse_scratch s = take_scratch(pass, layer);
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++) {
        struct row_batch batch = {run,
                                  .pages = s.in_place ? 0 : row_pages(cfg, run_position(run) + run->count)};
        if (batch.pages > s.page_count)
            return FAIL(pass->error, SL_ERROR_ARGUMENT,
                        "a text has outgrown the context window of %u tokens; shorten it",
                        pass->layout->context_window);
        for (uint32_t done = 0; done < run->count; done += batch.count) {
            batch.row = run->row + done;
            batch.position = run_position(run) + done;
            batch.count = MIN(run->count - done, s.in_place ? IN_PLACE_ROWS : s.page_count / batch.pages);
            struct kv_gather gather = gather_of(pass, cfg, &s, batch);
            if (!gather_batch(pass, layer, &s, batch, &gather))
                return false;
            struct attention own = *attention;
            own.gather = s.in_place ? &gather : NULL;
            attend_batch(pass, own, &s, batch);
        }
    }
    spilled_leave_layer(pass, layer);
    return true;
}
