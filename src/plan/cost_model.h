/* The one cost model: the seconds that a forward pass takes, from what the model asks of the kernels, where
 * the plan keeps its weights, and what the machine's kernels, disk and link cost. It is arithmetic alone. */
#pragma once

#include "model/layout.h"
#include "plan/machine.h"

/* All that the cost model knows of a model. */
struct workload {
    struct model_work work;
    struct kv_layout kv;
    uint32_t layers, experts, active_experts;
    double loops;        /* the times that a pass uses each dense weight */
    double expert_bytes; /* of one expert */
};

struct workload workload_of(const struct model_layout *layout);

/* A dense model of which only the size is known. It has no attention. */
struct workload workload_of_bytes(enum dtype type, double bytes, uint32_t layers);

struct cost_model {
    struct workload workload;
    const sl_plan *plan; /* which also says whether it runs on the GPU */
    const struct machine *machine;
    /* Zero for typical routing. 1 and -1 are the ends of the range of real models and texts, with more misses
     * and with fewer. */
    double routing;
};

struct pass_size {
    double rows, logit_rows;
    double depth; /* the positions that a row has behind it, on average */
    bool cold;    /* no weight is in memory yet */
};

/* Times that need a disk that was not measured are NaN. */
struct pass_estimate {
    double seconds;
    /* What each part would take alone. They overlap in part. The reads include a GPU's link. */
    double compute_seconds, dense_read_seconds, expert_read_seconds;
    double multiply_adds, bytes_read; /* from the disk */
    double hit_rate;                  /* of one row's experts, in the cache of the device that runs them */
};

struct pass_estimate cost_of_pass(const struct cost_model *model, struct pass_size size);

static inline const struct processor_costs *cost_model_processor(const struct cost_model *model)
{
    return model->plan->host_budget ? &model->machine->gpu : &model->machine->cpu;
}

/* The share of expert uses that miss, when a share `cached` of the experts is in the cache and each token
 * takes a share `active`. `routing` is as above. */
double cost_miss_rate(double cached, double active, double routing);

/* The seconds for arithmetic and reads that start together. */
double cost_overlap(struct disk_speeds disk, double compute_seconds, double bytes);
