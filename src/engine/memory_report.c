#include "engine/memory_report.h"

#include <math.h>
#include <string.h>

enum { HOTTEST = 'i' - 'a', JUST_CHOSEN };

struct memory_report memory_report_take(const struct engine *engine)
{
    struct residency residency = store_view(engine->model->store).residency;
    const struct ledger *ledger = engine->device->ledger;
    struct memory_report held = {residency.kept, residency.ring, residency.cache,
                                 engine->model->kv.resident_bytes,
                                 .unused = ledger_room(ledger) + ledger->withheld};
    held.other =
        saturating_sub(ledger->budget, held.kept + held.ring + held.expert_cache + held.kv + held.unused);
    return held;
}

size_t residency_map_size(const struct engine *engine)
{
    const struct weight_index *weight_index = &engine->planner.layout->weight_index;
    return weight_index->experts.count ? weight_index->experts.count : weight_index->slabs.count;
}

/* The latest row alone gives half of `lately`. The root spreads out the many experts that are seldom chosen.
 */
static int heat_of(const struct cache_entry *entry)
{
    return entry->recency > 0.5F - 1e-6F ? JUST_CHOSEN : (int)lrintf(HOTTEST * sqrtf(entry->frequency));
}

void residency_map(const struct engine *engine, char *letters)
{
    const struct weight_index *weight_index = &engine->planner.layout->weight_index;
    struct store_view view = store_view(engine->model->store);
    for (uint32_t i = 0; i < weight_index->experts.count; i++)
        letters[i] = (char)((expert_cache_has(view.cache, i) ? 'A' : 'a') + heat_of(&view.cache->entries[i]));
    if (weight_index->experts.count)
        return;
    memset(letters, 'a', weight_index->slabs.count);
    for (uint32_t rank = 0, state = 0; rank < view.residency.kept_slabs; rank++)
        letters[weight_index_keep_order(weight_index, &state)] = 'A';
}
