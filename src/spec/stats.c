#include "spec/stats.h"

#include "base/cache_file.h"

#include <string.h>

enum { STATS_VERSION = 4 };

void spec_stats_init(struct spec_stats *stats)
{
    memset(stats, 0, sizeof *stats);
    acceptance_init(&stats->greedy.acceptance_model);
    acceptance_init(&stats->sampled.acceptance_model);
}

static struct cache_file cache_file_for(uint64_t key)
{
    return (struct cache_file){.name = "costs",
                               .magic = "SLCOSTS",
                               .version = STATS_VERSION,
                               .bytes = sizeof(struct spec_stats),
                               .key = key};
}

bool spec_stats_load(struct spec_stats *stats, uint64_t key)
{
    return cache_file_load(cache_file_for(key), stats);
}

void spec_stats_save(const struct spec_stats *stats, uint64_t key)
{
    cache_file_save(cache_file_for(key), stats);
}
