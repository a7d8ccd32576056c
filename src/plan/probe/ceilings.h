/* Measuring what the disk, the memory and the arithmetic units can do.
 *
 * Each ceiling is the best of several trials: whatever else the machine does can only slow a trial down. */
#pragma once

#include "backend/device.h"
#include "base/arith.h"
#include "format/catalog.h"

struct probe {
    const sl_engine_options *options; /* with `threads` filled in */
    const struct catalog *catalog;    /* or NULL, to read a temporary file */
    struct ledger ledger;
    sl_ceilings *ceilings;
    sl_error *error;
    struct device *gpu; /* whose memory and arithmetic are measured; or NULL */
};

/* Fills in probe->ceilings, in about `seconds`. */
bool ceilings_measure(struct probe *probe, double seconds);

/* Its parts. Each gives back all the memory that it took. */
bool ceilings_measure_disk(struct probe *probe, double seconds);
bool ceilings_measure_memory(struct probe *probe, double seconds);
bool ceilings_measure_gpu_memory(struct probe *probe, double seconds);
bool ceilings_measure_arithmetic(struct probe *probe, double seconds);

/* The most that ledger_map can give, in whole steps. It is at least one step, for the ledger to refuse. */
static inline uint64_t probe_room(const struct ledger *ledger, uint64_t step)
{
    uint64_t room = ledger_room(ledger);
    return MAX(round_down(room - room / 256, step), step);
}
