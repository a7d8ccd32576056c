/* The one benchmark of the machine. It times the engine's own kernels and reader in short trials that take
 * turns, and records both their mean and their best.
 *
 * The means are what a run can expect, and feed the cost model. The bests are the ceilings that a run is held
 * against: whatever else the machine does can only slow a trial down. */
#pragma once

#include "format/catalog.h"
#include "plan/machine.h"

struct probe_order {
    const sl_engine_options *options;              /* with `threads` filled in */
    const struct gpu_info *gpu;                    /* a started GPU to measure in place of the CPU, or NULL */
    const struct catalog_file *file;               /* on the disk to measure, or NULL */
    bool types[DTYPE_LIMIT], kv_widths[KV_WIDTHS]; /* the matmuls and the attention to time */
    uint64_t memory;      /* of the host's, for the trials; the threads and the reader are apart from it */
    uint64_t model_bytes; /* if not zero, trials span little more: a small model gets help from the caches */
    double seconds;
};

/* The least memory in which the ceilings can be measured. The means take 8 MiB if they are given less. */
enum { PROBE_LEAST_MEMORY = 3 * MIB / 2 };

/* Fills in the parts of `mean` and `best` that it measures; both start zeroed. With a NULL `mean` it spends
 * all the time on the ceilings. The observer can cancel it, and is asked last after the last trial. */
bool probe_run(const struct probe_order *order, struct machine *mean, sl_ceilings *best, sl_error *error);

/* Measures for any model: every type on the CPU, and then on the order's GPU if there is one. It saves the
 * profile unless the trials were small, brief or disturbed. */
bool probe_everything(struct probe_order order, struct machine *mean, sl_error *error);
