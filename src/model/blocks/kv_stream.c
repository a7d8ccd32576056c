#include "model/blocks/kv_stream.h"

bool run_is_first(const struct pass *pass, uint32_t run)
{
    for (uint32_t earlier = run; earlier--;)
        if (pass->runs[earlier].sequence == pass->runs[run].sequence)
            return false;
    return true;
}

/* Asks for the rest of one run's pages in one layer. False if the ring filled up first. */
static bool request_run_pages(const struct pass *pass, struct kv_stream_cursor *at)
{
    const struct layer *layer = &pass->layout->layers[at->layer];
    if (!layer_attends(layer->config) || !run_is_first(pass, at->run))
        return true;
    const struct attention_weights *w = &layer->attention;
    const struct page_table *table = &pass->runs[at->run].sequence->tables[w->group];
    for (; table->first_page + at->page < table->first_resident; at->page++) {
        uint64_t page_offset = table->entries.items[table->first_page + at->page].spill_offset;
        if (!spill_ask(pass->model->kv.spill, page_offset + w->kv.offset, layer_page_bytes(w->kv)))
            return false;
    }
    return true;
}

static void read_ahead(const struct pass *pass)
{
    struct kv_stream_cursor *at = &pass->model->kv_stream;
    while (at->layer < pass->config->layer_count && request_run_pages(pass, at))
        *at = at->run + 1 < pass->run_count ? (struct kv_stream_cursor){at->layer, .run = at->run + 1}
                                            : (struct kv_stream_cursor){.layer = at->layer + 1};
    spill_advance(pass->model->kv.spill);
}

/* A pass that failed may have left reads behind. */
static void begin_if_first(const struct pass *pass, const struct layer *layer)
{
    for (const struct layer *earlier = pass->layout->layers; earlier < layer; earlier++)
        if (layer_attends(earlier->config))
            return;
    spill_reset(pass->model->kv.spill);
    pass->model->kv_stream = (struct kv_stream_cursor){0};
    read_ahead(pass);
}

static bool recall_pages(struct pass *pass, const struct attention *attention, struct attn_span *spans,
                         size_t page, size_t end)
{
    struct device *device = pass->device;
    while (page < end) {
        const buffer *shares[SPILL_SLOT_LIMIT];
        struct kv_chunk chunk = {shares, (uint32_t)page * PAGE_TOKENS,
                                 (uint32_t)MIN(end - page, COUNT_OF(shares))};
        if (!spill_take(pass->model->kv.spill, shares, &chunk.count, pass->error))
            return false;
        device->attend_chunk(device, attention, chunk);
        page += chunk.count;
        for (uint32_t i = 0; i < attention->span_count; i++)
            spans[i].streamed = (uint32_t)page * PAGE_TOKENS;
        read_ahead(pass);
    }
    return true;
}

bool kv_stream_attend(struct pass *pass, const struct layer *layer, const struct attention *attention,
                      struct attn_span *spans)
{
    if (!pass->model->kv.spill)
        return true;
    begin_if_first(pass, layer);

    const struct attn_span *end = spans + attention->span_count;
    for (uint32_t run = 0; run < pass->run_count; run++) {
        if (!run_is_first(pass, run))
            continue;
        const struct page_table *table = &pass->runs[run].sequence->tables[layer->attention.group];
        struct attention own = *attention;
        own.spans = spans;
        own.span_count = 0;
        while (spans + own.span_count < end && spans[own.span_count].pages == table->buffers.items)
            own.span_count++;
        if (!recall_pages(pass, &own, spans, table->first_page, table->first_resident))
            return false;
        spans += own.span_count;
    }
    return true;
}
