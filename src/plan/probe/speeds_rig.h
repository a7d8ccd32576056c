/* What the trials of speeds.c and speeds_disk.c run on. */
#pragma once

#include "plan/probe/speeds.h"

struct tally {
    double amount, seconds;
};

static inline void tally_add(struct tally *tally, double amount, double seconds)
{
    tally->amount += amount;
    tally->seconds += seconds;
}

static inline double tally_rate(struct tally tally)
{
    return tally.amount / tally.seconds;
}

struct rig {
    const struct speeds_order *order;
    struct device *device;
    buffer *inputs, *workspace, *outputs;
    /* Stands for weights, keys and values. It is used in a circle, so that none of it is in the caches. */
    buffer *pool;
    uint64_t pool_bytes, next;
    buffer *landing; /* for reads */
    uint64_t landing_bytes;
};

/* Multiplies that many rows of weights, or as many as the rig holds, and returns the number of weights. */
double rig_multiply(struct rig *rig, enum dtype type, uint32_t rows, uint32_t inputs);

bool speeds_measure_disk(struct rig *rig, double seconds, struct disk_speeds *out, sl_error *error);
