/* All that speculation learns as it runs, and the small file that keeps it for the next run. It only ever
 * changes speed, so a file that cannot be read or written is no error. */
#pragma once

#include "spec/acceptance.h"
#include "spec/latency_curve.h"

/* Attention makes rows dearer as the context grows, so each range of depths has its own curves. */
enum { DEPTH_BANDS = 4 };

struct pass_costs {
    struct curve target, drafter;
    double opening; /* the seconds of a head's first step in a round, or zero before any */
};

struct acceptance {
    struct odds odds;
    double hits, trials; /* of the drafting model's first choice; they fade */
};

struct lessons {
    struct pass_costs costs[DEPTH_BANDS];
    struct acceptance greedy, sampled;
};

void lessons_init(struct lessons *lessons);

/* `key` stands for the machine, the models and the settings. Loading leaves `lessons` alone and returns false
 * if the file is missing, damaged, stale or of another version. */
bool lessons_load(struct lessons *lessons, uint64_t key);
void lessons_save(const struct lessons *lessons, uint64_t key);
