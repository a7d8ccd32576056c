/* What `sluice bench` prints. It is made to be shared, so it names no folder, user or host. */
#pragma once

#include "cli/term/metrics.h"

struct bench_run {
    const char *name;
    struct metrics metrics;
    struct metrics plain; /* the same prompt without speculation; zeroed if nothing was drafted */
    bool identical;       /* in tokens and in logits, as far as both went */
};

struct bench_report {
    const char *model; /* as the user named it, or NULL */
    const sl_ceilings *ceilings;
    uint64_t read_limit;
    bool warm;
    const struct bench_run *runs;
    size_t run_count;
};

void bench_report_markdown(const struct bench_report *report);
void bench_report_json(const struct bench_report *report);
