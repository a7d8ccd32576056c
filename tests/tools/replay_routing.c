/* replay_routing EXPERTS LAYERS TOP_K CAPACITY: runs a routing trace through the expert cache.
 *
 * Each input line is one token in one layer: the layer, the bytes of each of its experts, and the TOP_K
 * selected experts. Each output line counts the misses. As in the engine, hits are pinned while misses look
 * for room. */
#include "store/expert_cache.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { TOP_K_LIMIT = 64 };

static unsigned visit_layer(struct expert_cache *cache, uint32_t layer, uint64_t bytes,
                            const uint32_t *selected, uint32_t top_k)
{
    uint32_t first = layer * cache->group_size;
    unsigned misses = 0;
    expert_cache_note(cache, layer, selected, 1, top_k);
    for (uint32_t i = 0; i < top_k; i++)
        cache->entries[first + selected[i]].pins = 1;
    for (uint32_t i = 0; i < top_k; i++)
        if (!expert_cache_has(cache, first + selected[i])) {
            expert_cache_place(cache, first + selected[i], bytes, INFINITY);
            misses++;
        }
    for (uint32_t i = 0; i < top_k; i++)
        cache->entries[first + selected[i]].pins = 0;
    return misses;
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    uint32_t experts = strtoul(argv[1], NULL, 10), layers = strtoul(argv[2], NULL, 10);
    uint32_t top_k = strtoul(argv[3], NULL, 10);
    struct expert_cache cache;
    sl_error error;
    if (top_k > TOP_K_LIMIT || !expert_cache_init(&cache, experts, layers, &error))
        return 1;
    expert_cache_resize(&cache, strtoull(argv[4], NULL, 10));
    for (char line[1024], *rest; fgets(line, sizeof line, stdin);) {
        uint32_t layer = strtoul(line, &rest, 10), selected[TOP_K_LIMIT];
        uint64_t bytes = strtoull(rest, &rest, 10);
        for (uint32_t i = 0; i < top_k; i++)
            selected[i] = strtoul(rest, &rest, 10);
        printf("%u\n", visit_layer(&cache, layer, bytes, selected, top_k));
    }
    expert_cache_free(&cache);
    return 0;
}
