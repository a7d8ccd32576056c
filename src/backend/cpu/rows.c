/* Operations that treat each row by itself. */
#include "backend/cpu/cpu.h"

#include <math.h>
#include <string.h>

/* A task of fewer floats would take less time than handing it to another thread. */
enum { TASK_FLOATS = 16384 };

struct row_job {
    const struct kernel_set *kernels;
    row_visitor *visit;
    const void *context;
    uint32_t count, rows_a_task;
};

static void visit_rows(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct row_job *job = context;
    uint32_t first = task * job->rows_a_task, end = MIN(first + job->rows_a_task, job->count);
    for (uint32_t row = first; row < end; row++)
        job->visit(job->kernels, job->context, row);
}

void cpu_each_row(struct cpu *cpu, uint32_t count, uint32_t width, row_visitor *visit, const void *context)
{
    struct row_job job = {cpu->kernels, visit, context, count, (uint32_t)divide_up(TASK_FLOATS, width)};
    pool_run(cpu->pool, (uint32_t)divide_up(count, job.rows_a_task), visit_rows, &job);
}

/* The arguments of all these operations. Each uses some. */
struct arguments {
    struct rows output, input, other;
    const float *vector;
    const uint32_t *picks;
    float number;
    uint32_t choice;
};

static void run(struct device *device, row_visitor *visit, struct arguments arguments)
{
    cpu_each_row(cpu_of(device), arguments.output.count, arguments.output.width, visit, &arguments);
}

static void copy_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    (void)kernels;
    const struct arguments *a = context;
    memcpy(row_at(a->output, row), row_at(a->input, row), a->output.width * sizeof(float));
}

void cpu_copy_rows(struct device *device, struct rows to, struct rows from)
{
    run(device, copy_row, (struct arguments){.output = to, .input = from});
}

static void normalize_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    const float *input = row_at(a->input, row);
    float mean = kernels->sum_of_squares(input, a->input.width) / (float)a->input.width;
    kernels->scale(row_at(a->output, row), input, 1 / sqrtf(mean + a->number), a->vector, a->input.width);
}

void cpu_rms_norm(struct device *device, struct rows output, struct rows input, const buffer *gain,
                  float epsilon)
{
    run(device, normalize_row,
        (struct arguments){output, input, .vector = (const float *)gain, .number = epsilon});
}

static void scale_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    kernels->scale(row_at(a->output, row), row_at(a->output, row), a->number, NULL, a->output.width);
}

void cpu_scale(struct device *device, struct rows rows, float factor)
{
    run(device, scale_row, (struct arguments){rows, .number = factor});
}

void cpu_scale_by(struct device *device, struct rows rows, const buffer *factor)
{
    cpu_scale(device, rows, *(const float *)factor);
}

static void cap_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    kernels->softcap(row_at(a->output, row), a->number, a->output.width);
}

void cpu_softcap(struct device *device, struct rows rows, float limit)
{
    run(device, cap_row, (struct arguments){rows, .number = limit});
}

static void add_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    kernels->add(row_at(a->output, row), row_at(a->input, row), a->number, a->output.width);
}

void cpu_add(struct device *device, struct rows sum, struct rows addend, float factor)
{
    run(device, add_row, (struct arguments){sum, addend, .number = factor});
}

static void gate_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    kernels->glu(row_at(a->output, row), row_at(a->input, row), row_at(a->other, row), a->output.width,
                 (enum activation)a->choice);
}

static void gate_whole_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    float factor = 1;
    kernels->glu(&factor, row_at(a->input, row), &factor, 1, (enum activation)a->choice);
    kernels->scale(row_at(a->output, row), row_at(a->other, row), factor, NULL, a->output.width);
}

void cpu_glu(struct device *device, struct rows output, struct rows gate, struct rows value,
             enum activation activation)
{
    run(device, gate.width < output.width ? gate_whole_row : gate_row,
        (struct arguments){output, gate, value, .choice = activation});
}

static void xielu_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    kernels->xielu(row_at(a->output, row), a->vector, a->output.width);
}

void cpu_xielu(struct device *device, struct rows rows, const buffer *const numbers[XIELU_NUMBERS])
{
    float factors[XIELU_NUMBERS];
    for (size_t i = 0; i < XIELU_NUMBERS; i++)
        factors[i] = *(const float *)numbers[i];
    factors[XIELU_ABOVE] = softplus(factors[XIELU_ABOVE]);
    factors[XIELU_BELOW] = softplus(factors[XIELU_BELOW]) + factors[XIELU_SLOPE];
    run(device, xielu_row, (struct arguments){rows, .vector = factors});
}

static void modulate_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    (void)kernels;
    const struct arguments *a = context;
    const float *input = row_at(a->input, row), *gain = row_at(a->other, row);
    float *output = row_at(a->output, row);
    uint32_t group = a->output.width / a->other.width;
    for (uint32_t first = 0; first < a->output.width; first += group, gain++)
        for (uint32_t i = first; i < first + group; i++)
            output[i] = input[i] * (a->vector ? *gain + a->vector[i] : *gain);
}

void cpu_modulate(struct device *device, struct rows output, struct rows input, struct rows gains,
                  const buffer *base)
{
    run(device, modulate_row, (struct arguments){output, input, gains, .vector = (const float *)base});
}

/* To the nearest, and to even on a tie. */
void cpu_to_bf16(struct device *device, buffer *to, const buffer *from, uint32_t count)
{
    (void)device;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, cpu_memory(from) + i * sizeof bits, sizeof bits);
        ((uint16_t *)to)[i] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

static void rotate_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    uint32_t pairs = a->input.width / 2;
    float *head = row_at(a->output, row);
    const float *cosines = row_at(a->input, row / (a->output.count / a->input.count));
    const float *sines = cosines + pairs;
    if (a->choice == ROPE_NEOX) {
        kernels->rope(head, head + pairs, cosines, sines, pairs);
        return;
    }
    for (size_t i = 0; i < pairs; i++) {
        float x = head[2 * i], y = head[2 * i + 1];
        head[2 * i] = x * cosines[i] - y * sines[i];
        head[2 * i + 1] = y * cosines[i] + x * sines[i];
    }
}

void cpu_rope(struct device *device, struct rows heads, struct rows turns, enum rope_style rope_style)
{
    run(device, rotate_row, (struct arguments){heads, turns, .choice = rope_style});
}

static void blend_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct arguments *a = context;
    float *output = row_at(a->output, row);
    memset(output, 0, a->output.width * sizeof *output);
    for (size_t i = (size_t)row * a->choice, end = i + a->choice; i < end; i++)
        kernels->add(output, row_at(a->input, a->picks[i]), a->vector[i], a->output.width);
}

void cpu_moe_combine(struct device *device, struct rows output, struct rows input, const uint32_t *picks,
                     const float *weights, uint32_t each)
{
    run(device, blend_row,
        (struct arguments){output, input, .vector = weights, .picks = picks, .choice = each});
}
