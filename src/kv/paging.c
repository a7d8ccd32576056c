#include "kv/paging.h"

/* The ring that brings spilled pages back has one part in so many of the KV budget, within these bounds. */
enum { RING_PARTS = 8, RING_LIMIT = 32 * MIB };

static uint64_t slot_cost(const struct model_layout *layout)
{
    /* A byte more, since page tables round down for a slot and may not for the ring. */
    return ledger_cost(spill_slot_bytes(layout_piece_bytes(layout))) + 1;
}

static uint64_t ring_room(const struct model_layout *layout, uint64_t wanted)
{
    uint64_t slot = slot_cost(layout);
    return MAX(MIN(wanted, MIN(RING_LIMIT, SPILL_SLOT_LIMIT * slot)), SPILL_SLOT_LEAST * slot);
}

uint64_t paging_ring_bytes(const struct model_layout *layout)
{
    return ring_room(layout, layout->kv_budget / RING_PARTS);
}

static uint64_t page_room(const struct model_layout *layout)
{
    uint64_t budget = layout->kv_budget;
    return budget ? saturating_sub(budget, paging_ring_bytes(layout)) : UINT64_MAX;
}

static uint64_t pages_cost(const struct model_layout *layout, uint64_t of_all, uint64_t of_window)
{
    return of_all * ledger_cost(layout->page_bytes[ATTN_FULL]) +
           of_window * ledger_cost(layout->page_bytes[ATTN_SLIDING]);
}

uint64_t paging_bytes(const struct model_layout *layout, uint64_t tokens, uint32_t rows)
{
    uint64_t pages = divide_up(tokens, PAGE_TOKENS);
    uint64_t in_window = divide_up((uint64_t)layout->config.window + rows, PAGE_TOKENS) + 1;
    uint64_t bytes = pages_cost(layout, pages, MIN(pages, in_window));
    return bytes <= page_room(layout) ? bytes : layout->kv_budget + READER_BYTES;
}

uint64_t paging_smallest_budget(const struct model_layout *layout, uint64_t tokens, uint32_t rows)
{
    uint64_t pages = divide_up(MIN(tokens, (uint64_t)rows + PAGE_TOKENS - 1), PAGE_TOKENS);
    uint64_t bytes = pages_cost(layout, pages, pages);
    return bytes + ring_room(layout, bytes / (RING_PARTS - 1));
}

uint64_t paging_most_saved(const struct model_layout *layout, uint64_t tokens, uint32_t rows)
{
    struct kv_shape kv = layout_kv(layout, ATTN_FULL, 0), least = kv;
    least.bits = 4;
    uint64_t now = paging_bytes(layout, tokens, rows);
    uint64_t spilling = paging_smallest_budget(layout, tokens, rows) + READER_BYTES;
    return saturating_sub(now, MIN(spilling, now / kv_head_bytes(kv) * kv_head_bytes(least)));
}

static void release_page(struct sequence *sequence, enum attn_kind attn_kind, size_t index)
{
    page_release(sequence->model, sequence->entries[attn_kind].items[index].page);
    sequence->entries[attn_kind].items[index].page = NULL;
    sequence->pages[attn_kind].items[index] = NULL;
}

static void release_oldest(struct sequence *sequence, enum attn_kind attn_kind)
{
    release_page(sequence, attn_kind, sequence->first_resident[attn_kind]++);
}

void paging_trim(struct sequence *sequence, enum attn_kind attn_kind)
{
    while (sequence->pages[attn_kind].count > sequence->length / PAGE_TOKENS + 1) {
        release_page(sequence, attn_kind, --sequence->pages[attn_kind].count);
        sequence->entries[attn_kind].count--;
    }
}

void paging_release(struct sequence *sequence, enum attn_kind attn_kind, size_t end)
{
    struct model *model = sequence->model;
    for (size_t *page = &sequence->first_page[attn_kind]; *page < MIN(end, sequence->pages[attn_kind].count);
         ++*page)
        if (*page < sequence->first_resident[attn_kind])
            spill_drop(model->spill, sequence->entries[attn_kind].items[*page].spill_offset,
                       model->layout->page_bytes[attn_kind]);
        else
            release_oldest(sequence, attn_kind);
}

/* The disk cannot read a GPU's memory. */
static bool put_page(struct model *model, const buffer *page, uint64_t bytes, uint64_t *home, sl_error *error)
{
    struct device *device = model->device;
    if (!device->caps.own_memory)
        return spill_put(model->spill, page, bytes, home, error);
    void *copy = ledger_map(model->ledger, bytes, error);
    if (copy)
        device->read(device, copy, page, bytes);
    bool ok =
        copy && device->check(device, error) && spill_put(model->spill, cpu_buffer(copy), bytes, home, error);
    ledger_unmap(model->ledger, copy, bytes);
    return ok;
}

static bool spill_oldest(struct sequence *sequence, enum attn_kind attn_kind, sl_error *error)
{
    struct model *model = sequence->model;
    const struct model_layout *layout = model->layout;
    if (!model->spill) {
        uint64_t slots = (layout->kv_budget - page_room(layout)) / slot_cost(layout);
        model->spill = spill_open(model->spill_options, layout_piece_bytes(layout), (uint32_t)slots,
                                  model->ledger, error);
    }
    size_t page = sequence->first_resident[attn_kind];
    if (!model->spill ||
        !put_page(model, sequence->pages[attn_kind].items[page], layout->page_bytes[attn_kind],
                  &sequence->entries[attn_kind].items[page].spill_offset, error))
        return false;
    release_oldest(sequence, attn_kind);
    return true;
}

static size_t spillable(const struct sequence *sequence, enum attn_kind attn_kind)
{
    return saturating_sub(MIN(sequence->length / PAGE_TOKENS, sequence->pages[attn_kind].count),
                          sequence->first_resident[attn_kind]);
}

/* Takes from the sequence that has most. A window's pages go last, since they will soon be dropped anyway. */
static bool spill_one(struct model *model, sl_error *error)
{
    static const enum attn_kind order[ATTN_KINDS] = {ATTN_FULL, ATTN_SLIDING};
    for (const enum attn_kind *attn_kind = order; attn_kind < order + ATTN_KINDS; attn_kind++) {
        struct sequence *richest = NULL;
        for (struct sequence *sequence = model->sequences; sequence; sequence = sequence->next)
            if (spillable(sequence, *attn_kind) > (richest ? spillable(richest, *attn_kind) : 0))
                richest = sequence;
        if (richest)
            return spill_oldest(richest, *attn_kind, error);
    }
    return FAIL(error, SL_ERROR_BUDGET, "a --kv-budget of %s has no room for the rows of this pass; raise it",
                size_text(model->layout->kv_budget).text);
}

bool paging_make_room(struct model *model, enum attn_kind attn_kind, sl_error *error)
{
    while (model->kv_bytes + ledger_cost(model->layout->page_bytes[attn_kind]) > page_room(model->layout))
        if (!evict_one(model->evictor) && !spill_one(model, error))
            return false;
    return true;
}

bool paging_append(struct sequence *sequence, enum attn_kind attn_kind, struct page *page, sl_error *error)
{
    if (!ARRAY_RESERVE(&sequence->pages[attn_kind], 1, error) ||
        !ARRAY_RESERVE(&sequence->entries[attn_kind], 1, error)) {
        page_release(sequence->model, page);
        return false;
    }
    sequence->pages[attn_kind].items[sequence->pages[attn_kind].count++] = page ? page->data : NULL;
    sequence->entries[attn_kind].items[sequence->entries[attn_kind].count++] = (struct page_entry){page, 0};
    if (!page)
        sequence->first_page[attn_kind] = sequence->first_resident[attn_kind] =
            sequence->pages[attn_kind].count;
    return true;
}

bool paging_ensure(struct sequence *sequence, enum attn_kind attn_kind, size_t slot, sl_error *error)
{
    struct model *model = sequence->model;
    if (!model->layout->page_bytes[attn_kind] || slot / PAGE_TOKENS < sequence->pages[attn_kind].count)
        return true;
    struct page *page =
        paging_make_room(model, attn_kind, error) ? page_create(model, attn_kind, error) : NULL;
    return page && paging_append(sequence, attn_kind, page, error);
}
