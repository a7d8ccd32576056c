/* Recurrences run their rows in order, and share out columns or heads. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { COLUMNS_A_TASK = 512 };

struct job {
    const struct kernel_set *kernels;
    const struct conv1d *conv;
    const struct ssm_scan *scan;
};

static void convolve_columns(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    uint32_t first = task * COLUMNS_A_TASK;
    job->kernels->conv1d(job->conv, first, MIN(first + COLUMNS_A_TASK, job->conv->input.width));
}

void cpu_conv1d(struct device *device, const struct conv1d *conv)
{
    struct cpu *cpu = cpu_of(device);
    pool_run(cpu->pool, (uint32_t)divide_up(conv->input.width, COLUMNS_A_TASK), convolve_columns,
             &(struct job){cpu->kernels, .conv = conv});
}

static void scale_to_length(const struct kernel_set *kernels, float *out, const float *in, uint32_t size,
                            float length)
{
    kernels->scale(out, in, length / sqrtf(kernels->sum_of_squares(in, size) + 1e-6F), NULL, size);
}

static void recur_head(void *context, uint32_t head, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    const struct ssm_scan *r = job->scan;
    const struct ssm_shape shape = r->shape;
    size_t key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    size_t key_column = key_head * shape.key_dim, value_column = (size_t)head * shape.value_dim;
    float rate = ((const float *)r->rates)[head], bias = ((const float *)r->decay_bias)[head];
    rate = shape.negative_rates ? -rate : expf(rate);

    float query[HEAD_DIM_LIMIT], key[HEAD_DIM_LIMIT];
    struct ssm_step step = {shape.rule, shape.key_dim, shape.value_dim,
                            .from = (const float *)r->from + value_column * shape.key_dim,
                            .state = (float *)r->to + value_column * shape.key_dim};
    for (uint32_t row = 0; row < r->values.count; row++) {
        float time = softplus(row_at(r->decay, row)[head] + bias);
        step.query = row_at(r->queries, row) + key_column;
        step.key = row_at(r->keys, row) + key_column;
        step.value = row_at(r->values, row) + value_column;
        step.output = row_at(r->output, row) + value_column;
        step.decay = expf(-rate * time);
        step.beta = time;
        if (shape.rule == SSM_GATED_DELTA) {
            scale_to_length(job->kernels, query, step.query, shape.key_dim, 1 / sqrtf((float)shape.key_dim));
            scale_to_length(job->kernels, key, step.key, shape.key_dim, 1);
            step.query = query;
            step.key = key;
            step.beta = 1 / (1 + expf(-row_at(r->beta, row)[head]));
        }
        job->kernels->ssm_step(&step);
        if (shape.rule == SSM_MAMBA2)
            job->kernels->add(step.output, step.value, ((const float *)r->skips)[head], shape.value_dim);
        step.from = step.state;
    }
}

void cpu_ssm_scan(struct device *device, const struct ssm_scan *scan)
{
    struct cpu *cpu = cpu_of(device);
    pool_run(cpu->pool, scan->shape.value_heads, recur_head, &(struct job){cpu->kernels, .scan = scan});
}
