/* Recurrences run their rows in order, and share out columns or heads. */
#include "kernels/cpu/cpu.h"

#include <math.h>

enum { COLUMNS_A_TASK = 512 };

struct job {
    const struct kernel_set *kernels;
    const struct convolution *convolution;
    const struct delta_rule *rule;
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

static float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static void recur_head(void *context, uint32_t head, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    const struct delta_rule *rule = job->rule;
    size_t key_width = (size_t)rule->key_heads * rule->key_size;
    size_t key_column = (size_t)(head / (rule->value_heads / rule->key_heads)) * rule->key_size;
    size_t value_column = (size_t)head * rule->value_size;
    float rate = expf(((const float *)rule->log_rate)[head]), bias = ((const float *)rule->decay_bias)[head];

    float query[HEAD_SIZE_LIMIT], key[HEAD_SIZE_LIMIT];
    struct delta_step step = {rule->key_size,
                              rule->value_size,
                              query,
                              key,
                              .from = (const float *)rule->from + value_column * rule->key_size,
                              .state = (float *)rule->to + value_column * rule->key_size};
    for (uint32_t row = 0; row < rule->input.count; row++) {
        const float *input = row_at(rule->input, row);
        scale_to_length(job->kernels, query, input + key_column, rule->key_size,
                        1 / sqrtf((float)rule->key_size));
        scale_to_length(job->kernels, key, input + key_width + key_column, rule->key_size, 1);
        step.value = input + 2 * key_width + value_column;
        step.decay = expf(-rate * softplus(row_at(rule->decay, row)[head] + bias));
        step.strength = 1 / (1 + expf(-row_at(rule->strength, row)[head]));
        step.output = row_at(rule->output, row) + value_column;
        job->kernels->delta_step(&step);
        step.from = step.state;
    }
}

void cpu_recur(struct device *device, const struct delta_rule *rule)
{
    struct cpu *cpu = cpu_of(device);
    pool_run(cpu->pool, rule->value_heads, recur_head, &(struct job){cpu->kernels, .rule = rule});
}
