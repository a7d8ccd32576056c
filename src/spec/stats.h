/* All that speculation learns as it runs, and the small file that keeps it for the next run. It only ever
 * changes speed, so a file that cannot be read or written is no error. */
#pragma once

#include "spec/acceptance.h"
#include "spec/latency_curve.h"

/* Attention makes rows cost more as the context grows, so each range of depths has its own curves. */
enum { DEPTH_BANDS = 4 };

struct pass_costs {
    struct latency_curve target, drafter;
    double first_step; /* the seconds of a head's first step in a round, or zero before any */
};

struct acceptance {
    struct acceptance_model acceptance_model;
    double hits, trials; /* of the drafter's first choice, with exponential decay */
};

struct spec_stats {
    struct pass_costs costs[DEPTH_BANDS];
    struct acceptance greedy, sampled;
};

void spec_stats_init(struct spec_stats *stats);

/* `key` stands for the machine, the models and the settings. Loading leaves `stats` alone and returns false
 * if the file is missing, damaged, stale or of another version. */
bool spec_stats_load(struct spec_stats *stats, uint64_t key);
void spec_stats_save(const struct spec_stats *stats, uint64_t key);
