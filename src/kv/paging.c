#include "kv/paging.h"

/* The ring that brings spilled pages back has one part in so many of the KV budget, within these bounds. */
enum { RING_PARTS = 8, RING_LIMIT = 32 * MIB };

static uint64_t slot_cost(const struct blueprint *blueprint)
{
    /* A byte more, since page tables round down for a slot and may not for the ring. */
    return ledger_cost(spill_slot_bytes(blueprint_piece_bytes(blueprint))) + 1;
}

static uint64_t ring_room(const struct blueprint *blueprint, uint64_t wanted)
{
    uint64_t slot = slot_cost(blueprint);
    return MAX(MIN(wanted, MIN(RING_LIMIT, SPILL_SLOT_LIMIT * slot)), SPILL_SLOT_LEAST * slot);
}

uint64_t paging_ring_bytes(const struct blueprint *blueprint)
{
    return ring_room(blueprint, blueprint->kv_budget / RING_PARTS);
}

static uint64_t page_room(const struct blueprint *blueprint)
{
    uint64_t budget = blueprint->kv_budget;
    return budget ? saturating_sub(budget, paging_ring_bytes(blueprint)) : UINT64_MAX;
}

static uint64_t pages_cost(const struct blueprint *blueprint, uint64_t of_all, uint64_t of_window)
{
    return of_all * ledger_cost(blueprint->page_bytes[REACH_ALL]) +
           of_window * ledger_cost(blueprint->page_bytes[REACH_WINDOW]);
}

uint64_t paging_bytes(const struct blueprint *blueprint, uint64_t tokens, uint32_t rows)
{
    uint64_t pages = divide_up(tokens, PAGE_TOKENS);
    uint64_t in_window = divide_up((uint64_t)blueprint->description.window + rows, PAGE_TOKENS) + 1;
    uint64_t bytes = pages_cost(blueprint, pages, MIN(pages, in_window));
    return bytes <= page_room(blueprint) ? bytes : blueprint->kv_budget + READER_BYTES;
}

uint64_t paging_smallest_budget(const struct blueprint *blueprint, uint64_t tokens, uint32_t rows)
{
    uint64_t pages = divide_up(MIN(tokens, (uint64_t)rows + PAGE_TOKENS - 1), PAGE_TOKENS);
    uint64_t bytes = pages_cost(blueprint, pages, pages);
    return bytes + ring_room(blueprint, bytes / (RING_PARTS - 1));
}

uint64_t paging_most_saved(const struct blueprint *blueprint, uint64_t tokens, uint32_t rows)
{
    struct kv_shape kv = blueprint_kv(blueprint, REACH_ALL, 0), least = kv;
    least.bits = 4;
    uint64_t now = paging_bytes(blueprint, tokens, rows);
    uint64_t spilling = paging_smallest_budget(blueprint, tokens, rows) + READER_BYTES;
    return saturating_sub(now, MIN(spilling, now / kv_head_bytes(kv) * kv_head_bytes(least)));
}

static void release_page(struct sequence *sequence, enum reach reach, size_t index)
{
    page_release(sequence->model, sequence->places[reach].items[index].page);
    sequence->places[reach].items[index].page = NULL;
    sequence->pages[reach].items[index] = NULL;
}

static void release_oldest(struct sequence *sequence, enum reach reach)
{
    release_page(sequence, reach, sequence->first_resident[reach]++);
}

void paging_trim(struct sequence *sequence, enum reach reach)
{
    while (sequence->pages[reach].count > sequence->length / PAGE_TOKENS + 1) {
        release_page(sequence, reach, --sequence->pages[reach].count);
        sequence->places[reach].count--;
    }
}

void paging_release(struct sequence *sequence, enum reach reach, size_t end)
{
    struct model *model = sequence->model;
    for (size_t *page = &sequence->first_page[reach]; *page < MIN(end, sequence->pages[reach].count); ++*page)
        if (*page < sequence->first_resident[reach])
            spill_drop(model->spill, sequence->places[reach].items[*page].home,
                       model->blueprint->page_bytes[reach]);
        else
            release_oldest(sequence, reach);
}

/* The disk cannot read a GPU's memory. */
static bool put_page(struct model *model, const buffer *page, uint64_t bytes, uint64_t *home, sl_error *error)
{
    struct device *device = model->device;
    if (!device->link)
        return spill_put(model->spill, page, bytes, home, error);
    void *copy = ledger_map(model->ledger, bytes, error);
    if (copy)
        device->read(device, copy, page, bytes);
    bool ok =
        copy && device->check(device, error) && spill_put(model->spill, cpu_buffer(copy), bytes, home, error);
    ledger_unmap(model->ledger, copy, bytes);
    return ok;
}

static bool spill_oldest(struct sequence *sequence, enum reach reach, sl_error *error)
{
    struct model *model = sequence->model;
    const struct blueprint *blueprint = model->blueprint;
    if (!model->spill) {
        uint64_t slots = (blueprint->kv_budget - page_room(blueprint)) / slot_cost(blueprint);
        model->spill = spill_open(model->spill_options, blueprint_piece_bytes(blueprint), (uint32_t)slots,
                                  model->ledger, error);
    }
    size_t page = sequence->first_resident[reach];
    if (!model->spill || !put_page(model, sequence->pages[reach].items[page], blueprint->page_bytes[reach],
                                   &sequence->places[reach].items[page].home, error))
        return false;
    release_oldest(sequence, reach);
    return true;
}

static size_t spillable(const struct sequence *sequence, enum reach reach)
{
    return saturating_sub(MIN(sequence->length / PAGE_TOKENS, sequence->pages[reach].count),
                          sequence->first_resident[reach]);
}

/* Takes from the sequence that has most. A window's pages go last, since they will soon be dropped anyway. */
static bool spill_one(struct model *model, sl_error *error)
{
    static const enum reach order[REACHES] = {REACH_ALL, REACH_WINDOW};
    for (const enum reach *reach = order; reach < order + REACHES; reach++) {
        struct sequence *richest = NULL;
        for (struct sequence *sequence = model->sequences; sequence; sequence = sequence->next)
            if (spillable(sequence, *reach) > (richest ? spillable(richest, *reach) : 0))
                richest = sequence;
        if (richest)
            return spill_oldest(richest, *reach, error);
    }
    return FAIL(error, SL_ERROR_BUDGET, "a --kv-budget of %s has no room for the rows of this pass; raise it",
                size_text(model->blueprint->kv_budget).text);
}

bool paging_make_room(struct model *model, enum reach reach, sl_error *error)
{
    while (model->kv_bytes + ledger_cost(model->blueprint->page_bytes[reach]) > page_room(model->blueprint))
        if (!evict_one(model->evictor) && !spill_one(model, error))
            return false;
    return true;
}

bool paging_append(struct sequence *sequence, enum reach reach, struct page *page, sl_error *error)
{
    if (!ARRAY_RESERVE(&sequence->pages[reach], 1, error) ||
        !ARRAY_RESERVE(&sequence->places[reach], 1, error)) {
        page_release(sequence->model, page);
        return false;
    }
    sequence->pages[reach].items[sequence->pages[reach].count++] = page ? page->data : NULL;
    sequence->places[reach].items[sequence->places[reach].count++] = (struct place){page, 0};
    if (!page)
        sequence->first_page[reach] = sequence->first_resident[reach] = sequence->pages[reach].count;
    return true;
}

bool paging_ensure(struct sequence *sequence, enum reach reach, size_t slot, sl_error *error)
{
    struct model *model = sequence->model;
    if (!model->blueprint->page_bytes[reach] || slot / PAGE_TOKENS < sequence->pages[reach].count)
        return true;
    struct page *page = paging_make_room(model, reach, error) ? page_create(model, reach, error) : NULL;
    return page && paging_append(sequence, reach, page, error);
}
