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

/* The tasks of a list of products, which threads claim in order. */
struct product_queue {
    struct cpu_device *cpu;
    const struct cpu_product *products;
    uint32_t task_count;
    alignas(128) atomic_uint next_task;
};

/* How many threads should work on it. */
uint32_t product_workers(const struct product_queue *queue);

/* A thread's place in a queue. It starts zeroed, but for the thread's number. */
struct product_cursor {
    unsigned thread;
    uint32_t task, product;
    uint32_t next_task, next_product; /* zero unless it has claimed the next one already */
};

/* Moves on to the thread's next task. Returns false if there is none. */
bool product_claim(struct product_queue *queue, struct product_cursor *at);
void product_run(const struct product_queue *queue, const struct product_cursor *at);

/* Prefetches the first rows of the task's weights, unless the thread's last task has. */
void product_prefetch(const struct product_queue *queue, const struct product_cursor *at);
