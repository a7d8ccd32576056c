/* What a machine's kernels, disk and link cost: the cost model's view of the hardware. The figures come from
 * the probe, from a profile that an earlier probe saved, or else from a nominal machine. */
#pragma once

#include "backend/gpu.h"

/* Seconds for one piece of data that is read from memory once and then serves some rows. */
struct linear_cost {
    double fixed, per_row;
};

static inline double linear_cost_at(struct linear_cost cost, double rows)
{
    return cost.fixed + cost.per_row * rows;
}

enum { KV_WIDTHS = 3 };

/* For 4, 8 or 16 bits. */
static inline unsigned kv_width_index(uint32_t bits)
{
    return bits / 8;
}

/* Mean costs on the CPU or a GPU. Those that were not measured are zero. */
struct processor_costs {
    struct linear_cost matmul[DTYPE_LIMIT];  /* of one weight */
    struct linear_cost attention[KV_WIDTHS]; /* of one column of a key and its value; the rows are queries */
    double operation;  /* seconds for one with next to no work: a fork-join, or a GPU's launches */
    double round_trip; /* further seconds when the host waits for a result */
    double fresh_byte; /* seconds to touch, and for a GPU to pin, a byte of host memory for the first time */
    double link;       /* bytes a second from the host to a GPU */
    double spread;     /* the logarithm of the best speed over the mean */
};

/* Mean rates, in bytes a second. */
struct disk_speeds {
    double alone; /* zero if the disk was not measured */
    /* While all threads compute: the disk's rate, and the share of their speed that the threads keep. */
    double together, compute_kept;
    double latency; /* seconds that a wait for a few reads costs beyond their bytes */
    double spread;  /* the logarithm of the best rate over the mean */
};

struct machine {
    struct processor_costs cpu, gpu;
    struct disk_speeds disk;
    /* The GPU that was measured, so that a plan can be made for it without the driver. Zero for none. */
    uint64_t gpu_id, gpu_memory, gpu_context_bytes;
    uint32_t gpu_integrated;
    uint32_t measured; /* zero for the nominal machine */
    double crowding;   /* the share of their cores that the probe's threads lost to other programs */
    double expires;    /* in seconds since 1970 */
};

/* A modest machine with that many cores, an NVMe drive and a GPU on PCIe 4. It is the same everywhere. */
struct machine machine_nominal(uint32_t threads);

/* Whether other work disturbed the measurement. Such figures must not be kept, or shown as the machine's. */
static inline bool machine_was_busy(const struct machine *machine)
{
    return machine->crowding > 0.2;
}

bool machine_has_expired(const struct machine *machine);

uint64_t machine_gpu_id(const struct gpu_info *gpu);

/* Slows the disk and the link to a --read-limit and a --link-limit. Zero is no limit. */
void machine_limit(struct machine *machine, uint64_t read_limit, uint64_t link_limit);

/* The profile in the user's cache folder, for this host and these threads and kernels. Saving may do nothing.
 * Loading fails for one that has expired. */
void machine_save(const struct machine *machine, uint32_t threads, const char *kernels);
bool machine_load(struct machine *machine, uint32_t threads, const char *kernels);

/* The saved profile, with nominal figures for whatever it lacks. It measures nothing. `gpu` may be NULL. */
struct machine machine_best_known(uint32_t threads, const char *kernels, const struct gpu_info *gpu);
