/* Recurrences run their rows in order, and share out columns or heads. */
#include "backend/cpu/cpu.h"

#include <math.h>

enum { COLUMNS_A_TASK = 512 };

struct job {
    const struct kernel_set *kernels;
    const struct convolution *convolution;
    const struct recurrence *recurrence;
};

static void convolve_columns(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    uint32_t first = task * COLUMNS_A_TASK;
    job->kernels->convolve(job->convolution, first,
                           MIN(first + COLUMNS_A_TASK, job->convolution->input.width));
}

void cpu_convolve(struct device *device, const struct convolution *convolution)
{
    struct cpu *cpu = cpu_of(device);
    pool_run(cpu->pool, (uint32_t)divide_up(convolution->input.width, COLUMNS_A_TASK), convolve_columns,
             &(struct job){cpu->kernels, .convolution = convolution});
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
    const struct recurrence *r = job->recurrence;
    const struct memory_shape shape = r->shape;
    size_t key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    size_t key_column = key_head * shape.key_size, value_column = (size_t)head * shape.value_size;
    float rate = ((const float *)r->rates)[head], bias = ((const float *)r->decay_bias)[head];
    rate = shape.negative_rates ? -rate : expf(rate);

    float query[HEAD_SIZE_LIMIT], key[HEAD_SIZE_LIMIT];
    struct memory_step step = {shape.rule, shape.key_size, shape.value_size,
                               .from = (const float *)r->from + value_column * shape.key_size,
                               .state = (float *)r->to + value_column * shape.key_size};
    for (uint32_t row = 0; row < r->values.count; row++) {
        float time = softplus(row_at(r->decay, row)[head] + bias);
        step.query = row_at(r->queries, row) + key_column;
        step.key = row_at(r->keys, row) + key_column;
        step.value = row_at(r->values, row) + value_column;
        step.output = row_at(r->output, row) + value_column;
        step.decay = expf(-rate * time);
        step.strength = time;
        if (shape.rule == RULE_DELTA) {
            scale_to_length(job->kernels, query, step.query, shape.key_size,
                            1 / sqrtf((float)shape.key_size));
            scale_to_length(job->kernels, key, step.key, shape.key_size, 1);
            step.query = query;
            step.key = key;
            step.strength = 1 / (1 + expf(-row_at(r->strength, row)[head]));
        }
        job->kernels->memory_step(&step);
        if (shape.rule == RULE_MAMBA)
            job->kernels->add(step.output, step.value, ((const float *)r->skips)[head], shape.value_size);
        step.from = step.state;
    }
}

void cpu_recur(struct device *device, const struct recurrence *recurrence)
{
    struct cpu *cpu = cpu_of(device);
    pool_run(cpu->pool, recurrence->shape.value_heads, recur_head,
             &(struct job){cpu->kernels, .recurrence = recurrence});
}
