/* The CPU's operations on rows of activations. device.h has the formulas. */
#include "backend/cpu/cpu.h"

#include <math.h>
#include <string.h>

/* A smaller task would take less time than handing it to another thread. */
enum { TASK_FLOATS = 16384 };

/* An operation that treats each row by itself. Each kind uses some of the arguments. */
struct cpu_row_op {
    void (*run_row)(const struct cpu_row_op *op, uint32_t row);
    struct rows output, input, other;
    const float *vector;
    float float_arg;
    uint32_t int_arg;
    const void *arguments;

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
    float mean = op->kernels->dot(input, input, width) / (float)width;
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

void cpu_activate_row(const struct kernel_set *kernels, float *gate, float *up, uint32_t width,
                      struct mlp_activation activation)
{
    if (activation.limit) {
        kernels->clamped_swiglu(up, gate, up, width, activation.limit);
    } else if (activation.gate_cap) {
        if (activation.up_cap)
            kernels->softcap(up, activation.up_cap, width);
        kernels->glu(up, gate, up, width, ACTIVATION_SIGMOID);
        kernels->softcap(gate, activation.gate_cap, width);
        kernels->glu(up, gate, up, width, ACTIVATION_NONE);
    } else {
        kernels->glu(up, gate, up, width, activation.function);
    }
}

static void activate_row(const struct cpu_row_op *op, uint32_t row)
{
    cpu_activate_row(op->kernels, row_at(op->input, row), row_at(op->output, row), op->output.width,
                     *(const struct mlp_activation *)op->arguments);
}

static void cpu_activate(struct device *device, struct rows gate, struct rows up,
                         struct mlp_activation activation)
{
    run_rows(device,
             (struct cpu_row_op){activate_row, .output = up, .input = gate, .arguments = &activation});
}

static void subtract_mean_row(const struct cpu_row_op *op, uint32_t row)
{
    float *x = row_at(op->output, row), sum = 0;
    for (uint32_t i = 0; i < op->output.width; i++)
        sum += x[i];
    for (uint32_t i = 0; i < op->output.width; i++)
        x[i] -= sum / (float)op->output.width;
}

static void cpu_subtract_mean(struct device *device, struct rows x)
{
    run_rows(device, (struct cpu_row_op){subtract_mean_row, .output = x});
}

static void softmax_in_place(float *x, uint32_t count)
{
    float largest = x[0], sum = 0;
    for (uint32_t i = 1; i < count; i++)
        largest = fmaxf(largest, x[i]);
    for (uint32_t i = 0; i < count; i++) {
        x[i] = expf(x[i] - largest);
        sum += x[i];
    }
    for (uint32_t i = 0; i < count; i++)
        x[i] /= sum;
}

static void softmax_row(const struct cpu_row_op *op, uint32_t row)
{
    softmax_in_place(row_at(op->output, row), op->output.width);
}

static void cpu_softmax(struct device *device, struct rows x)
{
    run_rows(device, (struct cpu_row_op){softmax_row, .output = x});
}

static void dot_row(const struct cpu_row_op *op, uint32_t row)
{
    *row_at(op->output, row) =
        op->kernels->dot(row_at(op->input, row), row_at(op->other, row), op->input.width);
}

static void cpu_dot(struct device *device, struct rows output, struct rows a, struct rows b)
{
    output.width = a.width; /* tasks are sized by the inputs */
    run_rows(device, (struct cpu_row_op){dot_row, .output = output, .input = a, .other = b});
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
    const struct moe_combine *combine = op->arguments;
    struct routing routing = combine->routing;
    uint32_t width = op->output.width;
    float *sum = row_at(op->output, row);
    memset(sum, 0, width * sizeof *sum);
    for (size_t i = (size_t)row * routing.top_k; i < (size_t)(row + 1) * routing.top_k; i++) {
        size_t expert = ((const uint32_t *)routing.ids)[i];
        float *output = row_at(combine->outputs, routing_sorted(routing).places[i]);
        if (combine->biases)
            op->kernels->add(output, (const float *)combine->biases + expert * width, 1, width);
        if (combine->scales)
            op->kernels->scale(output, output, ((const float *)combine->scales)[expert], NULL, width);
        op->kernels->add(sum, output, combine->weighted ? ((const float *)routing.weights)[i] : 1, width);
    }
}

static void cpu_moe_combine(struct device *device, const struct moe_combine *combine)
{
    run_rows(device, (struct cpu_row_op){moe_combine_row, .output = combine->output, .arguments = combine});
}

/* Several residual streams */

/* A piece of every output is summed before any is stored, since the output may be the input. */
static void mix_streams_row(const struct cpu_row_op *op, uint32_t row)
{
    enum { PIECE = 256 };
    const struct stream_mix *mix = op->arguments;
    const float *input = row_at(mix->input, row), *weights = row_at(mix->weights, row);
    float *output = row_at(mix->output, row), sums[RESIDUAL_LIMIT][PIECE];
    size_t width = mix->width, inputs = mix->input.width / width, outputs = mix->output.width / width;
    for (size_t column = 0; column < width; column += PIECE) {
        uint32_t count = (uint32_t)MIN(width - column, PIECE);
        for (size_t o = 0; o < outputs; o++) {
            if (mix->accumulate)
                memcpy(sums[o], output + o * width + column, count * sizeof(float));
            else
                memset(sums[o], 0, count * sizeof(float));
            for (size_t i = 0; i < inputs; i++)
                op->kernels->add(sums[o], input + i * width + column, weights[i * outputs + o], count);
        }
        for (size_t o = 0; o < outputs; o++)
            memcpy(output + o * width + column, sums[o], count * sizeof(float));
    }
}

static void cpu_mix_streams(struct device *device, const struct stream_mix *mix)
{
    run_rows(device, (struct cpu_row_op){mix_streams_row, .output = mix->output, .arguments = mix});
}

/* Divides each line of a square by its sum. The lines start `apart` apart, and their elements lie `step`
 * apart. */
static void normalize_lines(float *square, uint32_t side, uint32_t apart, uint32_t step, float epsilon)
{
    for (uint32_t line = 0; line < side; line++) {
        float sum = 0;
        for (uint32_t i = 0; i < side; i++)
            sum += square[line * apart + i * step];
        for (uint32_t i = 0; i < side; i++)
            square[line * apart + i * step] /= sum + epsilon;
    }
}

static void sinkhorn_row(const struct cpu_row_op *op, uint32_t row)
{
    const struct sinkhorn *s = op->arguments;
    uint32_t side = s->streams;
    float *weights = row_at(s->weights, row);
    for (uint32_t i = 0; i < MIN(2 * side, s->weights.width); i++)
        weights[i] = sinkhorn_gate(s, weights, i);
    if (s->weights.width == side)
        return;

    float *mix = weights + 2 * (size_t)side;
    for (uint32_t i = 0; i < side * side; i++)
        mix[i] = sinkhorn_logit(s, weights, 2, 2 * side + i);
    for (size_t line = 0; line < side; line++)
        softmax_in_place(mix + line * side, side);
    for (uint32_t i = 0; i < side * side; i++)
        mix[i] += s->epsilon;
    for (uint32_t iteration = 0; iteration < s->iterations; iteration++) {
        if (iteration)
            normalize_lines(mix, side, side, 1, s->epsilon);
        normalize_lines(mix, side, 1, side, s->epsilon);
    }
}

static void cpu_sinkhorn(struct device *device, const struct sinkhorn *sinkhorn)
{
    run_rows(device, (struct cpu_row_op){sinkhorn_row, .output = sinkhorn->weights, .arguments = sinkhorn});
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
    device->activate = cpu_activate;
    device->subtract_mean = cpu_subtract_mean;
    device->softmax = cpu_softmax;
    device->dot = cpu_dot;
    device->xielu = cpu_xielu;
    device->modulate = cpu_modulate;
    device->rope = cpu_rope;
    device->moe_combine = cpu_moe_combine;
    device->mix_streams = cpu_mix_streams;
    device->sinkhorn = cpu_sinkhorn;
}
