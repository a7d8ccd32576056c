/* Shares a GPU's misses with the CPU. An expert that the GPU lacks is either uploaded, or computed by the CPU
 * where it lies in the host cache, and the two go on at once. The split is the one that should end soonest,
 * by the rates that earlier layers showed. The experts that the CPU keeps meeting move up to the GPU later,
 * while the CPU is busy with others.
 *
 * A layer's steps are loader_request, offload_split, offload_collect and offload_finish for each batch, and
 * offload_release. */
#pragma once

#include "store/expert_loader.h"

enum { CANDIDATE_LIMIT = 96 };

/* An expert that is borrowed from the host cache. */
struct offloaded_expert {
    uint32_t expert, rows;
    bool collected;
    struct io_completion read;
};

/* The CPU's seconds for each byte of an expert: to read it, and to multiply one row by it. The larger counts.
 * A batch takes some more, whatever it holds. */
enum { COST_READ, COST_ROW, COST_BATCH, CPU_COSTS };

struct offload {
    struct expert_loader *loader;
    struct device *cpu;
    double forced_share; /* of the misses; negative unless it is forced */
    double owed;         /* what rounding has left of that share */
    double costs[CPU_COSTS];

    struct offloaded_expert taken[EXPERT_BATCH];
    uint32_t taken_count, waiting; /* those that have yet to be collected */
    /* The batch that the CPU has: when it began, and its expected seconds by the cost that binds. */
    double batch_start, batch_seconds[CPU_COSTS];

    uint32_t candidates[CANDIDATE_LIMIT], candidate_count; /* to move up */
};

/* The loader's source must be a host cache. */
void offload_init(struct offload *offload, struct expert_loader *loader, struct device *cpu, unsigned threads,
                  double forced_share);

/* What the CPU's share of a layer may hold, and what it must send over the link besides. */
struct offload_terms {
    const uint32_t *offsets; /* [group_size + 1]: they differ by each expert's rows */
    uint32_t row_limit;
    uint64_t fixed_bytes, row_bytes;
};

/* Takes some of the loader's misses for the CPU, and marks them in `chosen`, [group_size]. */
void offload_split(struct offload *offload, struct offload_terms terms, bool *chosen);

/* Lends those that are in memory by now, without waiting. They are the CPU's next batch. */
bool offload_collect(struct offload *offload, struct loaded_expert *out, uint32_t *count, sl_error *error);

/* Learns from the batch, if there is one. `time` is when it ended. */
void offload_finish(struct offload *offload, double time);

/* Waits for the CPU, and gives the layer's experts back. It also cleans up after a failure. */
void offload_release(struct offload *offload);

/* Starts to move the likeliest candidate up, if the CPU has a batch and the link has room. At any other time
 * the copy would hold up the hand-offs, which cross the same link. */
void offload_promote(struct offload *offload);
