/* One matmul as tasks for the CPU's threads. A task is a band of outputs by a block of inputs. */
#pragma once

#include "backend/cpu/kernels.h"

struct cpu_device;

struct cpu_product {
    struct weights weights;
    bool transposed;
    struct rows input; /* as the weights take it: floats, or q8_blocks */
    struct rows output;
    /* If this is not NULL, output row i comes from input row assignments[i] / top_k. */
    const uint32_t *assignments;
    uint32_t top_k;

    /* product_split sets these. Its tasks are numbered among those of a list of products. */
    uint32_t first_task, end_task;
    uint32_t band, bands, block_inputs;
};

/* The size of the tasks for a job with so many bytes of weights. A task has enough of them to pay for
 * claiming it, and few enough that the threads finish together. */
uint64_t product_task_bytes(const struct cpu_device *cpu, uint64_t job_bytes);

/* `task_bytes` counts a weight once for each input. Returns end_task. */
uint32_t product_split(struct cpu_product *product, uint32_t first_task, uint64_t task_bytes);

/* The weights that a task reads first. */
const uint8_t *product_weights(const struct cpu_product *product, uint32_t task);

/* Runs a task, and prefetches `next_weights` for the thread's next. */
void product_run(struct cpu_device *cpu, const struct cpu_product *product, uint32_t task, unsigned thread,
                 const uint8_t *next_weights);
