/* Cuts a batch of products into tasks: bands of weight rows, by blocks of inputs. */
#include "kernels/cpu/cpu.h"

/* Enough weights to pay for claiming a task, and few enough that the threads finish together. */
enum { TASK_BYTES = 64 * KIB };

_Static_assert(2 * sizeof(struct chunk) == 768, "operand_bytes holds a chunk in each of two forms");

void cpu_decode(struct device *device, struct rows output, struct weights weights)
{
    (void)device;
    uint64_t stride = dtype_bytes(weights.type, weights.columns);
    for (uint32_t row = 0; row < weights.rows; row++)
        reference_decode(row_at(output, row), weights.type, (const uint8_t *)weights.data + row * stride,
                         weights.columns);
}

static void *input_row(const struct operand *operand, enum input_form form, size_t row)
{
    if (form == FORM_FLOAT)
        return row_at(operand->rows, row);
    size_t index = form == FORM_SMALL ? row : operand->rows.count + row;
    return (struct chunk *)operand->workspace + index * divide_up(operand->rows.width, CHUNK);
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
    operand->prepared |= 1U << form;
}

struct cut {
    uint32_t first_task;
    uint32_t band_rows, bands;
    uint32_t block_inputs;
};

struct batch {
    struct cpu *cpu;
    const struct product *products;
    uint32_t count;
    struct cut cuts[PRODUCT_BATCH + 1];
};

static void run_task(void *context, uint32_t task, unsigned thread)
{
    const struct batch *batch = context;
    const struct cut *cut = batch->cuts;
    while (cut[1].first_task <= task)
        cut++;
    const struct product *product = &batch->products[cut - batch->cuts];
    struct weights weights = product->weights;

    /* Consecutive tasks share their inputs, which then stay in the thread's cache. */
    uint32_t row = (task - cut->first_task) % cut->bands * cut->band_rows;
    uint32_t first = (task - cut->first_task) / cut->bands * cut->block_inputs;
    uint32_t count = MIN(cut->block_inputs, product->output.count - first);
    const void *inputs[PRODUCT_INPUT_LIMIT];
    for (uint32_t i = 0; i < count; i++)
        inputs[i] = input_row(product->input, input_form(weights.type),
                              product->picks ? product->picks[first + i] : first + i);

    const uint8_t *start = cpu_memory(weights.data);
    uint64_t stride = dtype_bytes(weights.type, weights.columns);
    const uint8_t *upcoming = start;
    if (row + cut->band_rows < weights.rows)
        upcoming += (row + cut->band_rows) * stride;
    else if (task + 1 == cut[1].first_task && product + 1 < batch->products + batch->count)
        upcoming = cpu_memory(product[1].weights.data);

    /* Kernels prefetch each band during the one before it. With none before it, that is left to do. */
    const uint8_t **prefetched = &batch->cpu->workspaces[thread].prefetched;
    if (*prefetched != start + row * stride)
        for (uint64_t at = 0; at < MIN(PRODUCT_ROW_STEP, weights.rows - row) * stride; at += 64)
            __builtin_prefetch(start + row * stride + at, 0, 2);
    *prefetched = upcoming;

    batch->cpu->kernels->multiply(&(struct product_part){
        .type = weights.type,
        .weights = start + row * stride,
        .rows = MIN(cut->band_rows, weights.rows - row),
        .columns = weights.columns,
        .inputs = inputs,
        .input_count = count,
        .output = row_at(product->output, first) + row,
        .output_stride = product->output.stride,
        .upcoming = upcoming,
    });
}

void cpu_multiply(struct device *device, const struct product *products, uint32_t count)
{
    struct cpu *cpu = cpu_of(device);
    struct batch batch = {.cpu = cpu, .products = products, .count = count};
    for (uint32_t i = 0; i < count; i++) {
        struct weights weights = products[i].weights;
        uint32_t inputs = products[i].output.count;
        prepare(cpu, products[i].input, input_form(weights.type));

        struct cut *cut = &batch.cuts[i];
        uint64_t row_work = dtype_bytes(weights.type, weights.columns) * inputs;
        device->done.bytes += dtype_bytes(weights.type, weights.columns) * weights.rows;
        *(input_form(weights.type) == FORM_FLOAT ? &device->done.float_multiply_adds
                                                 : &device->done.integer_multiply_adds) +=
            (uint64_t)weights.rows * weights.columns * inputs;
        cut->band_rows = (uint32_t)round_up(divide_up(TASK_BYTES, row_work), PRODUCT_ROW_STEP);
        cut->bands = (uint32_t)divide_up(weights.rows, cut->band_rows);
        uint32_t blocks = (uint32_t)divide_up(inputs, PRODUCT_INPUT_LIMIT);
        cut->block_inputs = (uint32_t)divide_up(inputs, blocks);
        cut[1].first_task = cut->first_task + cut->bands * (uint32_t)divide_up(inputs, cut->block_inputs);
    }
    pool_run(cpu->pool, batch.cuts[count].first_task, run_task, &batch);
}
