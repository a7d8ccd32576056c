#include "kv/sequence.h"

#include <stdlib.h>

uint64_t page_bytes(const struct kv_layout *layout, unsigned kind)
{
    switch (kind) {
    case PAGE_STATE: return layout->state_bytes;
    case PAGE_AUX_HIDDEN: return PAGE_TOKENS * layout->aux_slot_bytes;
    default: return layout->groups[kind].page_bytes;
    }
}

/* Planning */

/* The ring that brings spilled pages back takes an eighth of the KV budget, up to this limit. */
enum { RING_PARTS = 8, RING_LIMIT = 32 * MIB };

static uint64_t ring_slot_cost(const struct kv_layout *layout)
{
    /* ledger_cost rounds the OS's page tables down. A byte more makes the slots' costs cover the ring's. */
    return ledger_cost(layout->spill_slot_bytes) + 1;
}

static uint64_t ring_room(const struct kv_layout *layout, uint64_t wanted)
{
    uint64_t slot = ring_slot_cost(layout);
    return MAX(MIN(wanted, MIN(RING_LIMIT, SPILL_SLOT_LIMIT * slot)), SPILL_SLOT_LEAST * slot);
}

static uint64_t ring_bytes(const struct kv_layout *layout)
{
    return ring_room(layout, layout->budget / RING_PARTS);
}

/* The part of the KV budget that is left for pages. */
static uint64_t page_room(const struct kv_layout *layout)
{
    return layout->budget ? saturating_sub(layout->budget, ring_bytes(layout)) : UINT64_MAX;
}

static uint64_t pages_held(const struct cache_group *group, uint64_t tokens, uint32_t rows)
{
    uint64_t pages = divide_up(tokens, PAGE_TOKENS);
    return group->window ? MIN(pages, divide_up((uint64_t)group->window + rows, PAGE_TOKENS) + 1) : pages;
}

uint64_t kv_cache_bytes(const struct kv_layout *layout, uint64_t tokens, uint32_t rows)
{
    uint64_t bytes = 0;
    for (unsigned group = 0; group < layout->group_count; group++)
        bytes += pages_held(&layout->groups[group], tokens, rows) * ledger_cost(page_bytes(layout, group));
    return bytes <= page_room(layout) ? bytes : layout->budget + READER_BYTES;
}

uint64_t kv_cache_smallest_budget(const struct kv_layout *layout, uint64_t tokens, uint32_t rows)
{
    /* The pages that a pass writes to cannot be on disk. */
    uint64_t pages = divide_up(MIN(tokens, (uint64_t)rows + PAGE_TOKENS - 1), PAGE_TOKENS), bytes = 0;
    for (unsigned group = 0; group < layout->group_count; group++)
        bytes += pages * ledger_cost(page_bytes(layout, group));
    return bytes + ring_room(layout, bytes / (RING_PARTS - 1));
}

uint64_t kv_cache_most_saved(const struct kv_layout *layout, uint64_t tokens, uint32_t rows)
{
    struct kv_layout narrow = *layout;
    for (unsigned group = 0; group < layout->group_count; group++)
        narrow.groups[group].page_bytes = layout->groups[group].smallest_page_bytes;
    uint64_t spilling = kv_cache_smallest_budget(layout, tokens, rows) + READER_BYTES;
    return saturating_sub(kv_cache_bytes(layout, tokens, rows),
                          MIN(spilling, kv_cache_bytes(&narrow, tokens, rows)));
}

uint64_t kv_cache_host_bytes(const struct kv_layout *layout)
{
    uint64_t largest = 0;
    for (unsigned group = 0; group < layout->group_count; group++)
        largest = MAX(largest, page_bytes(layout, group));
    return layout->budget ? READER_BYTES + ring_bytes(layout) + ledger_cost(largest) : 0;
}

/* Spilling. A page that is full and committed never changes, so it is written once. */

/* A page in a device's own memory is copied to the host first, since the disk cannot reach it. */
static bool write_page(struct kv_cache *cache, const struct page *page, uint64_t *offset, sl_error *error)
{
    struct device *device = cache->device;
    uint64_t bytes = page_bytes(cache->layout, page->kind);
    if (!device->caps.own_memory)
        return spill_put(cache->spill, page->data, bytes, offset, error);
    void *copy = ledger_map(cache->host_ledger, bytes, error);
    if (!copy)
        return false;
    device->read(device, copy, page->data, bytes);
    bool ok = device->check(device, error) && spill_put(cache->spill, cpu_buffer(copy), bytes, offset, error);
    ledger_unmap(cache->host_ledger, copy, bytes);
    return ok;
}

/* The page table with the most pages to spill, among the sliding groups or among the full; or NULL. */
static struct page_table *fullest_table(struct kv_cache *cache, bool sliding)
{
    struct page_table *fullest = NULL;
    size_t most = 0;
    for (struct sequence *sequence = cache->sequences; sequence; sequence = sequence->next)
        for (unsigned group = 0; group < cache->layout->group_count; group++) {
            struct page_table *table = &sequence->tables[group];
            size_t full = MIN(sequence->length / PAGE_TOKENS, table->entries.count);
            size_t spillable = saturating_sub(full, table->first_resident);
            if ((cache->layout->groups[group].window != 0) == sliding && spillable > most) {
                fullest = table;
                most = spillable;
            }
        }
    return fullest;
}

static bool spill_one(struct kv_cache *cache, sl_error *error)
{
    const struct kv_layout *layout = cache->layout;
    /* A window's pages go last, since they will soon be dropped anyway. */
    struct page_table *table = fullest_table(cache, false);
    if (!table)
        table = fullest_table(cache, true);
    if (!table)
        return FAIL(error, SL_ERROR_BUDGET,
                    "a --kv-budget of %s has no room for the rows of this pass; raise it",
                    size_text(layout->budget).text);
    if (!cache->spill) {
        uint64_t slots = (layout->budget - page_room(layout)) / ring_slot_cost(layout);
        cache->spill = spill_open(cache->spill_options, layout->spill_slot_bytes, (uint32_t)slots,
                                  cache->host_ledger, error);
    }
    struct page_entry *oldest = &table->entries.items[table->first_resident];
    if (!cache->spill || !write_page(cache, oldest->page, &oldest->spill_offset, error))
        return false;
    page_table_release_oldest(cache, table);
    return true;
}

/* Pages */

/* Only keys and values count against the KV budget. */
static uint64_t budget_cost(const struct kv_layout *layout, unsigned kind)
{
    return kind < CACHE_GROUP_LIMIT ? ledger_cost(page_bytes(layout, kind)) : 0;
}

struct page *page_create(struct kv_cache *cache, unsigned kind, sl_error *error)
{
    uint64_t cost = budget_cost(cache->layout, kind);
    while (cost && cache->resident_bytes + cost > page_room(cache->layout))
        if (!evict_one(cache->evictor) && !spill_one(cache, error))
            return NULL;
    struct page *page = allocate(1, sizeof *page, error);
    if (!page)
        return NULL;
    *page = (struct page){.holders = 1, .kind = kind};
    page->data = cache->device->allocate(cache->device, page_bytes(cache->layout, kind), error);
    if (!page->data) {
        free(page);
        return NULL;
    }
    cache->resident_bytes += cost;
    return page;
}

void page_release(struct kv_cache *cache, struct page *page)
{
    if (!page || --page->holders)
        return;
    cache->device->release(cache->device, page->data, page_bytes(cache->layout, page->kind));
    cache->resident_bytes -= budget_cost(cache->layout, page->kind);
    free(page);
}
