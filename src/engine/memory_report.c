#include "engine/memory_report.h"

#include <math.h>
#include <string.h>

enum { HOTTEST = 'i' - 'a', JUST_CHOSEN };

struct holdings survey_memory(const struct engine *engine)
{
    struct residency residency = store_view(engine->model->store).residency;
    const struct ledger *ledger = engine->device->ledger;
    struct holdings held = {residency.kept, residency.ring, residency.cache, engine->model->kv_bytes,
                            .unused = ledger_room(ledger) + ledger->withheld};
    held.other =
        saturating_sub(ledger->budget, held.kept + held.ring + held.expert_cache + held.kv + held.unused);
    return held;
}

size_t survey_map_size(const struct engine *engine)
{
    const struct inventory *inventory = &engine->budget.blueprint->inventory;
    return inventory->bundles.count ? inventory->bundles.count : inventory->slabs.count;
}

/* The latest row alone gives half of `lately`. The root spreads out the many experts that are seldom chosen.
 */
static int heat_of(const struct cache_entry *entry)
{
    return entry->lately > 0.5F - 1e-6F ? JUST_CHOSEN : (int)lrintf(HOTTEST * sqrtf(entry->often));
}

void survey_map(const struct engine *engine, char *letters)
{
    const struct inventory *inventory = &engine->budget.blueprint->inventory;
    struct store_view view = store_view(engine->model->store);
    for (uint32_t i = 0; i < inventory->bundles.count; i++)
        letters[i] = (char)((cache_has(view.cache, i) ? 'A' : 'a') + heat_of(&view.cache->entries[i]));
    if (inventory->bundles.count)
        return;
    memset(letters, 'a', inventory->slabs.count);
    for (uint32_t rank = 0, state = 0; rank < view.residency.kept_slabs; rank++)
        letters[inventory_keep_order(inventory, &state)] = 'A';
}
