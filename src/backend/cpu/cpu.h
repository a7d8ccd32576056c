/* The CPU as a device: it cuts each operation into tasks for the thread pool, and the tasks call a kernel
 * set. Tasks split outputs, never a sum, so the number of threads cannot change a result. */
#pragma once

#include "backend/cpu/kernels.h"
#include "base/arith.h"
#include "base/pool.h"

#include <math.h>

/* What each thread has to itself. */
struct workspace {
    const uint8_t *prefetched; /* the weights that its last product expected next */
    struct attention_state state;
    alignas(64) float queries[QUERY_LIMIT * HEAD_DIM_LIMIT];
    float sums[QUERY_LIMIT * HEAD_DIM_LIMIT];
    uint8_t gathered_page[sizeof(uint16_t) * 2 * PAGE_TOKENS * HEAD_DIM_LIMIT];
};

struct cpu {
    struct device device;
    const struct kernel_set *kernels;
    struct pool *pool;
    unsigned threads;
    struct workspace *workspaces;
};

static inline struct cpu *cpu_of(struct device *device)
{
    return (struct cpu *)device;
}

static inline float *row_at(struct rows rows, size_t index)
{
    return (float *)rows.data + index * rows.stride;
}

static inline float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

/* Calls `visit` for every row, on several threads once there is enough work to pay for that. */
typedef void row_visitor(const struct kernel_set *kernels, const void *context, uint32_t row);
void cpu_each_row(struct cpu *cpu, uint32_t count, uint32_t width, row_visitor *visit, const void *context);

void cpu_dequantize(struct device *device, struct rows output, struct weights weights);
void cpu_quantize_input(struct device *device, struct operand *operand, enum dtype type);
void cpu_matmul(struct device *device, const struct matmul *matmuls, uint32_t count);
void cpu_matmul_transposed(struct device *device, const struct transposed_matmul *matmul);

void cpu_copy_rows(struct device *device, struct rows to, struct rows from);
void cpu_rms_norm(struct device *device, struct rows output, struct rows input, const buffer *gain,
                  float epsilon);
void cpu_scale(struct device *device, struct rows rows, float factor);
void cpu_scale_by(struct device *device, struct rows rows, const buffer *factor);
void cpu_softcap(struct device *device, struct rows rows, float limit);
void cpu_add(struct device *device, struct rows sum, struct rows addend, float factor);
void cpu_glu(struct device *device, struct rows output, struct rows gate, struct rows value,
             enum activation activation);
void cpu_xielu(struct device *device, struct rows rows, const buffer *const numbers[XIELU_NUMBERS]);
void cpu_modulate(struct device *device, struct rows output, struct rows input, struct rows gains,
                  const buffer *base);
void cpu_to_bf16(struct device *device, buffer *to, const buffer *from, uint32_t count);
void cpu_rope(struct device *device, struct rows heads, struct rows turns, enum rope_style rope_style);
void cpu_moe_combine(struct device *device, struct rows output, struct rows input, const uint32_t *picks,
                     const float *weights, uint32_t each);

void cpu_kv_store(struct device *device, const struct attention *attention, struct rows keys,
                  struct rows values);
void cpu_attend_chunk(struct device *device, const struct attention *attention, struct kv_chunk chunk);
void cpu_attend(struct device *device, const struct attention *attention);
void cpu_kv_move(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to, uint32_t from);

void cpu_conv1d(struct device *device, const struct conv1d *conv);
void cpu_ssm_scan(struct device *device, const struct ssm_scan *scan);
