/* Cuts a batch of products into tasks: bands of weight rows, by blocks of inputs. */
#include "backend/cpu/cpu.h"

/* Enough weights to pay for claiming a task, and few enough that the threads finish together. */
enum { TASK_BYTES = 64 * KIB };

_Static_assert(2 * sizeof(struct q8_block) == 768, "operand_bytes holds a chunk in each of two forms");

void cpu_dequantize(struct device *device, struct rows output, struct weights weights)
{
    (void)device;
    for (uint32_t row = 0; row < weights.rows; row++) {
        struct weights line = weights_range(weights, row, 1);
        reference_dequantize_row(row_at(output, row), &line, 0, weights.columns);
    }
}

/* One kind of file has super-blocks and another has paired codes, so those forms share a place. */
static unsigned rivals_of(enum input_form form)
{
    return form == FORM_SUPER ? 1U << FORM_PAIRED : form == FORM_PAIRED ? 1U << FORM_SUPER : 0;
}

static void *input_row(const struct operand *operand, enum input_form form, size_t row)
{
    if (form == FORM_FLOAT)
        return row_at(operand->rows, row);
    size_t index = form == FORM_SMALL ? row : operand->rows.count + row;
    return (struct q8_block *)operand->workspace + index * divide_up(operand->rows.width, SUPER_BLOCK);
}

struct conversion {
    const struct operand *operand;
    enum input_form form;
};

static void convert_row(const struct kernel_set *kernels, const void *context, uint32_t row)
{
    const struct conversion *c = context;
    kernels->quantize(input_row(c->operand, c->form, row), row_at(c->operand->rows, row),
                      c->operand->rows.width, c->form);
}

static void prepare(struct cpu *cpu, struct operand *operand, enum input_form form)
{
    if (form == FORM_FLOAT || operand->prepared & 1U << form)
        return;
    cpu_each_row(cpu, operand->rows.count, operand->rows.width, convert_row,
                 &(struct conversion){operand, form});
    operand->prepared = (operand->prepared & ~rivals_of(form)) | 1U << form;
}

void cpu_quantize_input(struct device *device, struct operand *operand, enum dtype type)
{
    prepare(cpu_of(device), operand, input_form(type));
}

struct cut {
    uint32_t first_task;
    uint32_t band_rows, bands;
    uint32_t block_inputs;
};

struct batch {
    struct cpu *cpu;
    const struct matmul *matmuls;
    uint32_t count;
    struct cut cuts[MATMUL_BATCH + 1];
};

static void prefetch_weights(struct weights weights)
{
    const buffer *planes[PLANES] = {weights.data, weights.scales.steps, weights.scales.biases};
    for (enum plane plane = PLANES; plane--;)
        for (uint64_t at = 0, bytes = weights_plane_bytes(weights, plane); at < bytes; at += 64)
            __builtin_prefetch(cpu_memory(planes[plane]) + at, 0, 2);
}

static void run_task(void *context, uint32_t task, unsigned thread)
{
    const struct batch *batch = context;
    const struct cut *cut = batch->cuts;
    while (cut[1].first_task <= task)
        cut++;
    const struct matmul *matmul = &batch->matmuls[cut - batch->cuts];
    struct weights weights = matmul->weights;

    /* Consecutive tasks share their inputs, which then stay in the thread's cache. */
    uint32_t row = (task - cut->first_task) % cut->bands * cut->band_rows;
    uint32_t first = (task - cut->first_task) / cut->bands * cut->block_inputs;
    uint32_t count = MIN(cut->block_inputs, matmul->output.count - first);
    const void *inputs[MATMUL_INPUT_LIMIT];
    for (uint32_t i = 0; i < count; i++)
        inputs[i] = input_row(matmul->input, input_form(weights.type),
                              matmul->input_rows ? matmul->input_rows[first + i] : first + i);

    const uint8_t *start = cpu_memory(weights.data);
    uint64_t stride = dtype_bytes(weights.type, weights.columns);
    const uint8_t *upcoming = start;
    if (row + cut->band_rows < weights.rows)
        upcoming += (row + cut->band_rows) * stride;
    else if (task + 1 == cut[1].first_task && matmul + 1 < batch->matmuls + batch->count)
        upcoming = cpu_memory(matmul[1].weights.data);

    /* Kernels prefetch each band during the one before it. With none before it, that is left to do. */
    const uint8_t **prefetched = &batch->cpu->workspaces[thread].prefetched;
    if (*prefetched != start + row * stride)
        prefetch_weights(weights_range(weights, row, MIN(MATMUL_ROW_STEP, weights.rows - row)));
    *prefetched = upcoming;

    size_t at = (size_t)first * matmul->output.stride + (matmul->odd_output ? row / 2 : row);
    batch->cpu->kernels->matmul(&(struct matmul_part){
        .weights = weights_range(weights, row, MIN(cut->band_rows, weights.rows - row)),
        .inputs = inputs,
        .input_count = count,
        .output = (float *)matmul->output.data + at,
        .odd_output = matmul->odd_output ? (float *)matmul->odd_output + at : NULL,
        .output_stride = matmul->output.stride,
        .upcoming = upcoming,
    });
}

/* Stops before a product that would displace a form that earlier ones may need. Returns how many ran. */
static uint32_t multiply_some(struct device *device, const struct matmul *matmuls, uint32_t count)
{
    struct cpu *cpu = cpu_of(device);
    struct batch batch = {.cpu = cpu, .matmuls = matmuls};
    for (uint32_t i = 0; i < count; batch.count = ++i) {
        struct weights weights = matmuls[i].weights;
        if (i && matmuls[i].input->prepared & rivals_of(input_form(weights.type)))
            break;
        uint32_t inputs = matmuls[i].output.count;
        prepare(cpu, matmuls[i].input, input_form(weights.type));

        struct cut *cut = &batch.cuts[i];
        uint64_t row_work = dtype_bytes(weights.type, weights.columns) * inputs;
        device->done.bytes += weights_bytes(weights);
        *(input_form(weights.type) == FORM_FLOAT ? &device->done.float_multiply_adds
                                                 : &device->done.integer_multiply_adds) +=
            (uint64_t)weights.rows * weights.columns * inputs;
        cut->band_rows = (uint32_t)round_up(divide_up(TASK_BYTES, row_work), MATMUL_ROW_STEP);
        cut->bands = (uint32_t)divide_up(weights.rows, cut->band_rows);
        uint32_t blocks = (uint32_t)divide_up(inputs, MATMUL_INPUT_LIMIT);
        cut->block_inputs = (uint32_t)divide_up(inputs, blocks);
        cut[1].first_task = cut->first_task + cut->bands * (uint32_t)divide_up(inputs, cut->block_inputs);
    }
    pool_run(cpu->pool, batch.cuts[batch.count].first_task, run_task, &batch);
    return batch.count;
}

void cpu_matmul(struct device *device, const struct matmul *matmuls, uint32_t count)
{
    for (uint32_t done = 0; done < count;)
        done += multiply_some(device, matmuls + done, count - done);
}
