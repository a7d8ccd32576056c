/* The figures of one generation, for people and for programs. */
#pragma once

#include "sluice.h"

#include <stdio.h>

struct metrics {
    const sl_result *result;
    uint64_t seed;
    double load_seconds; /* opening the model and the engine */
};

void metrics_print_summary(const struct metrics *metrics, FILE *stream);

/* One object on one line. */
void metrics_print_json(const struct metrics *metrics, FILE *stream);
