/* What the kernels and the disk do on this machine, for predicting a model's speed.
 *
 * A ceiling is the best of its trials. These are means, over short trials that take turns, since a run also
 * meets whatever else the machine does. */
#pragma once

#include "backend/device.h"
#include "format/catalog.h"

/* Seconds for a piece of data that comes from memory and serves some rows. */
struct cost {
    double fixed, a_row;
};

static inline double cost_of(struct cost cost, double rows)
{
    return cost.fixed + cost.a_row * rows;
}

/* Rates are in bytes a second. */
struct disk_speeds {
    double alone; /* zero if the disk was not measured */
    /* With all threads computing: the disk's rate, and the share of their speed that the threads keep. */
    double together, compute_kept;
    double latency; /* what a wait for a few reads costs beyond their bytes */
};

enum { KV_WIDTHS = 3 };

static inline unsigned kv_width_index(uint32_t bits)
{
    return bits / 8;
}

/* Costs that were not measured are zero. */
struct sl_speeds {
    struct cost products[DTYPE_LIMIT]; /* of a weight */
    struct cost attention[KV_WIDTHS];  /* of a column of one key and its value, whose rows are queries */
    double meeting;                    /* of the threads, for an operation with next to no work */
    double fresh_byte;                 /* of memory that is touched for the first time */
    struct disk_speeds disk;
    double crowding; /* the share of their cores that the threads lost to others; zero if too brief to tell */
};

static inline bool speeds_were_crowded(const struct sl_speeds *speeds)
{
    return speeds->crowding > 0.2;
}

struct speeds_order {
    const sl_engine_options *options; /* with `threads` filled in */
    bool types[DTYPE_LIMIT], kv_widths[KV_WIDTHS];
    const struct catalog_file *file; /* on the disk to measure, or NULL */
    uint64_t memory;
    double seconds;
};

enum { SPEEDS_LEAST_MEMORY = 16 << 20 };

/* Fills in a zeroed `out`. */
bool speeds_measure(const struct speeds_order *order, struct sl_speeds *out, sl_error *error);

/* In the user's cache folder, for this host and the options' threads and kernels. Saving may do nothing. */
void speeds_save(const struct sl_speeds *speeds, const sl_engine_options *options);
bool speeds_load(struct sl_speeds *speeds, const sl_engine_options *options);
