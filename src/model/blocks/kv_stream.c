#include "model/blocks/kv_stream.h"

bool recall_leads(const struct pass *pass, uint32_t run)
{
    for (uint32_t earlier = run; earlier--;)
        if (pass->runs[earlier].sequence == pass->runs[run].sequence)
            return false;
    return true;
}

/* Asks for the rest of one run's pages in one layer. False if the ring filled up first. */
static bool ask_for_run(const struct pass *pass, struct recall_cursor *at)
{
    const struct layer *layer = &pass->blueprint->layers[at->layer];
    const struct sequence *sequence = pass->runs[at->run].sequence;
    enum reach reach = layer->is.reach;
    if (!layer_attends(layer->is) || !recall_leads(pass, at->run))
        return true;
    for (size_t page; (page = sequence->first_page[reach] + at->page) < sequence->first_resident[reach];
         at->page++)
        if (!spill_ask(pass->model->spill,
                       sequence->places[reach].items[page].home + layer->attention.page_offset,
                       blueprint_share_bytes(pass->blueprint, reach)))
            return false;
    return true;
}

static void read_ahead(const struct pass *pass)
{
    struct recall_cursor *at = &pass->model->recall;
    while (at->layer < pass->description->layer_count && ask_for_run(pass, at))
        *at = at->run + 1 < pass->run_count ? (struct recall_cursor){at->layer, .run = at->run + 1}
                                            : (struct recall_cursor){.layer = at->layer + 1};
    spill_advance(pass->model->spill);
}

/* A pass that failed may have left reads behind. */
static void begin_if_first(const struct pass *pass, const struct layer *layer)
{
    for (const struct layer *earlier = pass->blueprint->layers; earlier < layer; earlier++)
        if (layer_attends(earlier->is))
            return;
    spill_reset(pass->model->spill);
    pass->model->recall = (struct recall_cursor){0};
    read_ahead(pass);
}

static bool recall_pages(struct pass *pass, const struct attention *attention, struct span *spans,
                         size_t page, size_t end)
{
    struct device *device = pass->device;
    while (page < end) {
        const buffer *shares[SPILL_SLOT_LIMIT];
        struct stretch stretch = {shares, (uint32_t)page * PAGE_TOKENS,
                                  (uint32_t)MIN(end - page, COUNT_OF(shares))};
        if (!spill_take(pass->model->spill, shares, &stretch.count, pass->error))
            return false;
        device->attend_stretch(device, attention, stretch);
        page += stretch.count;
        for (uint32_t i = 0; i < attention->span_count; i++)
            spans[i].carried = (uint32_t)page * PAGE_TOKENS;
        read_ahead(pass);
    }
    return true;
}

bool recall(struct pass *pass, const struct layer *layer, const struct attention *attention,
            struct span *spans)
{
    if (!pass->model->spill)
        return true;
    begin_if_first(pass, layer);
    enum reach reach = layer->is.reach;
    const struct span *end = spans + attention->span_count;
    for (uint32_t run = 0; run < pass->run_count; run++) {
        if (!recall_leads(pass, run))
            continue;
        const struct sequence *sequence = pass->runs[run].sequence;
        struct attention own = *attention;
        own.spans = spans;
        own.span_count = 0;
        while (spans + own.span_count < end && spans[own.span_count].pages == sequence->pages[reach].items)
            own.span_count++;
        if (!recall_pages(pass, &own, spans, sequence->first_page[reach], sequence->first_resident[reach]))
            return false;
        spans += own.span_count;
    }
    return true;
}
