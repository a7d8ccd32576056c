#include "spec/stats.h"

#include "base/cache_file.h"

#include <string.h>

enum { LESSONS_VERSION = 3 };

void lessons_init(struct lessons *lessons)
{
    memset(lessons, 0, sizeof *lessons);
    odds_init(&lessons->greedy.odds);
    odds_init(&lessons->sampled.odds);
}

static struct memo memo_for(uint64_t key)
{
    return (struct memo){"costs", "SLCOSTS", LESSONS_VERSION, sizeof(struct lessons), key};
}

bool lessons_load(struct lessons *lessons, uint64_t key)
{
    return memo_load(memo_for(key), lessons);
}

void lessons_save(const struct lessons *lessons, uint64_t key)
{
    memo_save(memo_for(key), lessons);
}
