/* The CPU as a device. It cuts each operation into tasks for the thread pool, and the tasks call a kernel
 * set. Tasks split outputs, or a sum at fixed points, so the number of threads cannot change a result. Every
 * operation has finished when its call returns, except experts that are run with a flag. */
#pragma once

#include "backend/cpu/product.h"
#include "base/arith.h"
#include "base/os/thread.h"

/* One thread's private memory. */
struct cpu_workspace {
    const uint8_t *prefetched; /* the weights that its last matmul task prefetched */
    struct softmax_state softmax;
    alignas(64) float queries[QUERY_LIMIT * HEAD_DIM_LIMIT];
    float segment_acc[QUERY_LIMIT * HEAD_DIM_LIMIT], total_acc[QUERY_LIMIT * HEAD_DIM_LIMIT];
    uint8_t gathered_page[sizeof(uint16_t) * 2 * PAGE_TOKENS * HEAD_DIM_LIMIT];
    uint8_t transposed_keys[sizeof(uint16_t) * PAGE_TOKENS * HEAD_DIM_LIMIT];
};

struct cpu_device {
    struct device device;
    const struct kernel_set *kernels;
    struct pool *pool;
    unsigned threads;
    struct cpu_workspace *workspaces; /* [threads] */
    float *partials;                  /* [cpu_partial_floats]: the sums of attention's segments */
    struct expert_job *expert_job;
};

/* Each thread adds room for a full block of the widest queries: two segments and a total. */
static inline uint64_t cpu_partial_floats(unsigned threads)
{
    return threads > 1 ? (uint64_t)threads * 3 * QUERY_LIMIT * (HEAD_DIM_LIMIT + SOFTMAX_STATS) : 0;
}

static inline struct cpu_device *cpu_of(struct device *device)
{
    return (struct cpu_device *)device;
}

/* Quantizes `input` into `output`, whose rows hold q8_blocks. */
void cpu_quantize_rows(struct device *device, struct rows output, struct rows input,
                       enum input_format format);

/* Returns the input in this format, and quantizes it if that has not been done. */
struct rows cpu_input_as(struct device *device, struct matmul_input *input, enum input_format format);

/* device.activate, for one row. */
void cpu_activate_row(const struct kernel_set *kernels, float *gate, float *up, uint32_t width,
                      struct mlp_activation activation);

fence cpu_route(struct device *device, const struct route *route);
void cpu_run_experts(struct device *device, const struct expert_run *run);
uint64_t cpu_expert_job_bytes(void);

/* Each of these fills in its file's operations. */
void cpu_provide_rows(struct device *device);
void cpu_provide_matmul(struct device *device);
void cpu_provide_kv_pages(struct device *device);
void cpu_provide_attention(struct device *device);
void cpu_provide_selection(struct device *device);
void cpu_provide_recurrence(struct device *device);
