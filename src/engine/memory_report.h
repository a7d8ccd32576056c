/* What a started engine holds at the moment, for showing to people. Call these between steps. */
#pragma once

#include "engine/engine.h"

/* The shares add up to the budget, which on a GPU is that of its memory. */
struct memory_report {
    uint64_t kept, ring, expert_cache, kv, other, unused;
};

struct memory_report memory_report_take(const struct engine *engine);

/* The map has a letter for each expert, layer after layer, or in a dense model for each slab, in the order of
 * a pass. A capital is in the device's memory. From 'a' to 'i' an expert was chosen ever more often, and 'j'
 * is one that the latest row chose. */
size_t residency_map_size(const struct engine *engine);
void residency_map(const struct engine *engine, char *letters);
