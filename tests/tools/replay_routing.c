/* replay_routing EXPERTS LAYERS EACH CAPACITY: runs a routing trace through the expert cache.
 *
 * Each input line is one layer's turn: the layer, the bytes of each of its experts, and EACH choices. Each
 * output line is that turn's misses. As in the engine, the hits are pinned while the misses look for room. */
#include "store/expert_cache.h"

#include <stdio.h>
#include <stdlib.h>

enum { EACH_LIMIT = 64 };

static unsigned take_turn(struct expert_cache *cache, uint32_t layer, uint64_t bytes, const uint32_t *choices,
                          uint32_t each)
{
    uint32_t first = layer * cache->group_size;
    unsigned misses = 0;
    expert_cache_note(cache, layer, choices, 1, each);
    for (uint32_t i = 0; i < each; i++)
        cache->entries[first + choices[i]].pins = 1;
    for (uint32_t i = 0; i < each; i++)
        if (!expert_cache_has(cache, first + choices[i])) {
            expert_cache_place(cache, first + choices[i], bytes);
            misses++;
        }
    for (uint32_t i = 0; i < each; i++)
        cache->entries[first + choices[i]].pins = 0;
    return misses;
}

int main(int argc, char **argv)
{
    if (argc != 5)
        return 2;
    uint32_t experts = strtoul(argv[1], NULL, 10), layers = strtoul(argv[2], NULL, 10);
    uint32_t each = strtoul(argv[3], NULL, 10);
    struct expert_cache cache;
    sl_error error;
    if (each > EACH_LIMIT || !expert_cache_init(&cache, experts, layers, &error))
        return 1;
    expert_cache_resize(&cache, strtoull(argv[4], NULL, 10));
    for (char line[1024], *rest; fgets(line, sizeof line, stdin);) {
        uint32_t layer = strtoul(line, &rest, 10), choices[EACH_LIMIT];
        uint64_t bytes = strtoull(rest, &rest, 10);
        for (uint32_t i = 0; i < each; i++)
            choices[i] = strtoul(rest, &rest, 10);
        printf("%u\n", take_turn(&cache, layer, bytes, choices, each));
    }
    expert_cache_free(&cache);
    return 0;
}
