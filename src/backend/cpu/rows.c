/* The CPU's operations on rows of activations, and its recurrences. device.h has the formulas. */
#include "backend/cpu/cpu.h"

#include <math.h>
#include <string.h>

enum {
    TASK_FLOATS = 16384, /* a smaller task would take less time than handing it to another thread */
    CONV_TASK_CHANNELS = 512,
};

/* An operation that treats each row by itself. Each kind uses some of the arguments. */
struct cpu_row_op {
    void (*run_row)(const struct cpu_row_op *op, uint32_t row);
    struct rows output, input, other;
    const float *vector;
    const uint32_t *indices;
    float float_arg;
    uint32_t int_arg;

    /* run_rows sets these. */
    const struct kernel_set *kernels;
    uint32_t task_rows;
};

static void rows_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct cpu_row_op *op = context;
    uint32_t first = task * op->task_rows, end = MIN(first + op->task_rows, op->output.count);
    for (uint32_t row = first; row < end; row++)
        op->run_row(op, row);
}

static void run_rows(struct device *device, struct cpu_row_op op)
{
    op.kernels = cpu_of(device)->kernels;
    op.task_rows = (uint32_t)divide_up(TASK_FLOATS, op.output.width);
    pool_run(cpu_of(device)->pool, (uint32_t)divide_up(op.output.count, op.task_rows), rows_task, &op);
}

static void copy_row(const struct cpu_row_op *op, uint32_t row)
{
    memcpy(row_at(op->output, row), row_at(op->input, row), op->output.width * sizeof(float));
}

static void cpu_copy_rows(struct device *device, struct rows to, struct rows from)
{
    run_rows(device, (struct cpu_row_op){copy_row, .output = to, .input = from});
}

static void quantize_row(const struct cpu_row_op *op, uint32_t row)
{
    op->kernels->quantize((struct q8_block *)row_at(op->output, row), row_at(op->input, row), op->input.width,
                          (enum input_format)op->int_arg);
}

void cpu_quantize_rows(struct device *device, struct rows output, struct rows input, enum input_format format)
{
    output.width = input.width; /* tasks are sized by the columns, not by their quantized bytes */
    run_rows(device, (struct cpu_row_op){quantize_row, .output = output, .input = input, .int_arg = format});
}

static void cpu_to_bf16(struct device *device, buffer *to, const buffer *from, uint32_t count)
{
    (void)device;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, cpu_memory(from) + i * sizeof bits, sizeof bits);
        ((uint16_t *)to)[i] = (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
    }
}

static void rms_norm_row(const struct cpu_row_op *op, uint32_t row)
{
    const float *input = row_at(op->input, row);
    uint32_t width = op->input.width;
    float mean = op->kernels->sum_of_squares(input, width) / (float)width;
    op->kernels->scale(row_at(op->output, row), input, 1 / sqrtf(mean + op->float_arg), op->vector, width);
}

static void cpu_rms_norm(struct device *device, struct rows output, struct rows input, const buffer *weight,
                         float epsilon)
{
    run_rows(device, (struct cpu_row_op){rms_norm_row, .output = output, .input = input,
                                         .vector = (const float *)weight, .float_arg = epsilon});
}

static void scale_row(const struct cpu_row_op *op, uint32_t row)
{
    float *x = row_at(op->output, row);
    op->kernels->scale(x, x, op->float_arg, NULL, op->output.width);
}

static void cpu_scale(struct device *device, struct rows x, float factor)
{
    run_rows(device, (struct cpu_row_op){scale_row, .output = x, .float_arg = factor});
}

static void cpu_scale_by(struct device *device, struct rows x, const buffer *factor)
{
    cpu_scale(device, x, *(const float *)factor);
}

static void softcap_row(const struct cpu_row_op *op, uint32_t row)
{
    op->kernels->softcap(row_at(op->output, row), op->float_arg, op->output.width);
}

static void cpu_softcap(struct device *device, struct rows x, float limit)
{
    run_rows(device, (struct cpu_row_op){softcap_row, .output = x, .float_arg = limit});
}

static void add_row(const struct cpu_row_op *op, uint32_t row)
{
    op->kernels->add(row_at(op->output, row), row_at(op->input, row), op->float_arg, op->output.width);
}

static void cpu_add(struct device *device, struct rows sum, struct rows addend, float factor)
{
    run_rows(device, (struct cpu_row_op){add_row, .output = sum, .input = addend, .float_arg = factor});
}

static void glu_row(const struct cpu_row_op *op, uint32_t row)
{
    const float *gate = row_at(op->input, row), *up = row_at(op->other, row);
    enum activation activation = (enum activation)op->int_arg;
    if (op->input.width < op->output.width) { /* one gate for the whole row */
        float factor = 1;
        op->kernels->glu(&factor, gate, &factor, 1, activation);
        op->kernels->scale(row_at(op->output, row), up, factor, NULL, op->output.width);
    } else {
        op->kernels->glu(row_at(op->output, row), gate, up, op->output.width, activation);
    }
}

static void cpu_glu(struct device *device, struct rows output, struct rows gate, struct rows up,
                    enum activation activation)
{
    run_rows(device, (struct cpu_row_op){glu_row, .output = output, .input = gate, .other = up,
                                         .int_arg = activation});
}

static float softplus(float x)
{
    return x > 20 ? x : log1pf(expf(x));
}

static void xielu_row(const struct cpu_row_op *op, uint32_t row)
{
    op->kernels->xielu(row_at(op->output, row), op->vector, op->output.width);
}

static void cpu_xielu(struct device *device, struct rows x, const buffer *const parameters[XIELU_PARAMS])
{
    float factors[XIELU_PARAMS];
    for (size_t i = 0; i < XIELU_PARAMS; i++)
        factors[i] = *(const float *)parameters[i];
    factors[XIELU_ALPHA_P] = softplus(factors[XIELU_ALPHA_P]);
    factors[XIELU_ALPHA_N] = softplus(factors[XIELU_ALPHA_N]) + factors[XIELU_BETA];
    run_rows(device, (struct cpu_row_op){xielu_row, .output = x, .vector = factors});
}

static void modulate_row(const struct cpu_row_op *op, uint32_t row)
{
    const float *input = row_at(op->input, row), *gain = row_at(op->other, row);
    float *output = row_at(op->output, row);
    uint32_t group = op->output.width / op->other.width;
    for (uint32_t first = 0; first < op->output.width; first += group, gain++)
        for (uint32_t i = first; i < first + group; i++)
            output[i] = input[i] * (op->vector ? *gain + op->vector[i] : *gain);
}

static void cpu_modulate(struct device *device, struct rows output, struct rows input, struct rows gains,
                         const buffer *base)
{
    run_rows(device, (struct cpu_row_op){modulate_row, .output = output, .input = input, .other = gains,
                                         .vector = (const float *)base});
}

static void rope_row(const struct cpu_row_op *op, uint32_t row)
{
    uint32_t pairs = op->input.width / 2, heads = op->output.count / op->input.count;
    float *head = row_at(op->output, row);
    const float *cosines = row_at(op->input, row / heads), *sines = cosines + pairs;
    if (op->int_arg == ROPE_NEOX) {
        op->kernels->rope(head, head + pairs, cosines, sines, pairs);
        return;
    }
    for (size_t i = 0; i < pairs; i++) {
        float x = head[2 * i], y = head[2 * i + 1];
        head[2 * i] = x * cosines[i] - y * sines[i];
        head[2 * i + 1] = y * cosines[i] + x * sines[i];
    }
}

static void cpu_rope(struct device *device, struct rows heads, struct rows cos_sin, enum rope_style style)
{
    run_rows(device, (struct cpu_row_op){rope_row, .output = heads, .input = cos_sin, .int_arg = style});
}

static void moe_combine_row(const struct cpu_row_op *op, uint32_t row)
{
    float *output = row_at(op->output, row);
    size_t top_k = op->int_arg;
    memset(output, 0, op->output.width * sizeof *output);
    for (size_t i = row * top_k; i < (row + 1) * top_k; i++)
        op->kernels->add(output, row_at(op->input, op->indices[i]), op->vector[i], op->output.width);
}

static void cpu_moe_combine(struct device *device, struct rows output, struct rows input,
                            const uint32_t *input_rows, const float *weights, uint32_t top_k)
{
    run_rows(device, (struct cpu_row_op){moe_combine_row, .output = output, .input = input, .vector = weights,
                                         .indices = input_rows, .int_arg = top_k});
}

/* Recurrences take their rows in order, so tasks split the channels or the heads. */
struct recurrence_tasks {
    const struct kernel_set *kernels;
    const struct conv1d *conv;
    const struct ssm_scan *scan;
};

static void conv1d_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct recurrence_tasks *tasks = context;
    uint32_t first = task * CONV_TASK_CHANNELS;
    tasks->kernels->conv1d(tasks->conv, first, MIN(first + CONV_TASK_CHANNELS, tasks->conv->input.width));
}

static void cpu_conv1d(struct device *device, const struct conv1d *conv)
{
    struct recurrence_tasks tasks = {cpu_of(device)->kernels, .conv = conv};
    pool_run(cpu_of(device)->pool, (uint32_t)divide_up(conv->input.width, CONV_TASK_CHANNELS), conv1d_task,
             &tasks);
}

/* out = scale * in / |in| */
static void l2_norm(const struct kernel_set *kernels, float *out, const float *in, uint32_t dim, float scale)
{
    kernels->scale(out, in, scale / sqrtf(kernels->sum_of_squares(in, dim) + 1e-6F), NULL, dim);
}

static void ssm_scan_task(void *context, uint32_t head, unsigned thread)
{
    (void)thread;
    const struct recurrence_tasks *tasks = context;
    const struct ssm_scan *scan = tasks->scan;
    const struct ssm_shape shape = scan->shape;
    size_t key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    size_t key_column = key_head * shape.key_dim, value_column = (size_t)head * shape.value_dim;
    float rate = ((const float *)scan->rates)[head], bias = ((const float *)scan->decay_bias)[head];
    rate = shape.negative_rates ? -rate : expf(rate);

    float query[HEAD_DIM_LIMIT], key[HEAD_DIM_LIMIT];
    struct ssm_step step = {shape.rule, shape.key_dim, shape.value_dim,
                            .from = (const float *)scan->from + value_column * shape.key_dim,
                            .state = (float *)scan->to + value_column * shape.key_dim};
    for (uint32_t row = 0; row < scan->values.count; row++) {
        float dt = softplus(row_at(scan->decay, row)[head] + bias);
        step.query = row_at(scan->queries, row) + key_column;
        step.key = row_at(scan->keys, row) + key_column;
        step.value = row_at(scan->values, row) + value_column;
        step.output = row_at(scan->output, row) + value_column;
        step.decay = expf(-rate * dt);
        step.beta = dt;
        if (shape.rule == SSM_GATED_DELTA) {
            l2_norm(tasks->kernels, query, step.query, shape.key_dim, 1 / sqrtf((float)shape.key_dim));
            l2_norm(tasks->kernels, key, step.key, shape.key_dim, 1);
            step.query = query;
            step.key = key;
            step.beta = 1 / (1 + expf(-row_at(scan->beta, row)[head]));
        }
        tasks->kernels->ssm_step(&step);
        if (shape.rule == SSM_MAMBA2)
            tasks->kernels->add(step.output, step.value, ((const float *)scan->skips)[head], shape.value_dim);
        step.from = step.state;
    }
}

static void cpu_ssm_scan(struct device *device, const struct ssm_scan *scan)
{
    struct recurrence_tasks tasks = {cpu_of(device)->kernels, .scan = scan};
    pool_run(cpu_of(device)->pool, scan->shape.value_heads, ssm_scan_task, &tasks);
}

void cpu_provide_rows(struct device *device)
{
    device->copy_rows = cpu_copy_rows;
    device->to_bf16 = cpu_to_bf16;
    device->rms_norm = cpu_rms_norm;
    device->scale = cpu_scale;
    device->scale_by = cpu_scale_by;
    device->softcap = cpu_softcap;
    device->add = cpu_add;
    device->glu = cpu_glu;
    device->xielu = cpu_xielu;
    device->modulate = cpu_modulate;
    device->rope = cpu_rope;
    device->moe_combine = cpu_moe_combine;
    device->conv1d = cpu_conv1d;
    device->ssm_scan = cpu_ssm_scan;
}
