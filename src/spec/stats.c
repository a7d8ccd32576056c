#include "spec/stats.h"

#include "base/cache_file.h"

#include <string.h>

enum { LESSONS_VERSION = 3 };

void spec_stats_init(struct spec_stats *spec_stats)
{
    memset(spec_stats, 0, sizeof *spec_stats);
    acceptance_init(&spec_stats->greedy.acceptance_model);
    acceptance_init(&spec_stats->sampled.acceptance_model);
}

static struct cache_file cache_file_for(uint64_t key)
{
    return (struct cache_file){"costs", "SLCOSTS", LESSONS_VERSION, sizeof(struct spec_stats), key};
}

bool spec_stats_load(struct spec_stats *spec_stats, uint64_t key)
{
    return cache_file_load(cache_file_for(key), spec_stats);
}

void spec_stats_save(const struct spec_stats *spec_stats, uint64_t key)
{
    cache_file_save(cache_file_for(key), spec_stats);
}
