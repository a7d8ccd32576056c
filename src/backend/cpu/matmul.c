/* The CPU's matmuls. A whole batch, such as a layer's queries, keys and values, goes to the pool as one list
 * of tasks. */
#include "backend/cpu/cpu.h"

_Static_assert(2 * sizeof(struct q8_block) == 768, "matmul_input_bytes holds two quantized copies");

static void cpu_dequantize(struct device *device, const struct dequantize *matrices, uint32_t count)
{
    (void)device;
    for (const struct dequantize *m = matrices; m < matrices + count; m++)
        for (uint32_t row = 0; row < m->weights.rows; row++) {
            struct weights line = weights_range(m->weights, row, 1);
            reference_dequantize_row(row_at(m->output, row), &line, 0, line.columns);
        }
}

/* An input's workspace has room for two copies. `quantized` has a byte for each, which is its format plus
 * one, and then the number of the copy that was used last. So any two formats in a row lie side by side. */
enum { COPIES = 2, LAST_USED = 8 * COPIES };

static unsigned copy_record(const struct matmul_input *input, unsigned copy)
{
    return input->quantized >> 8 * copy & 255;
}

/* The copy that has this format, or that would be given to it. */
static unsigned copy_for(const struct matmul_input *input, enum input_format format)
{
    for (unsigned copy = 0; copy < COPIES; copy++)
        if (!copy_record(input, copy) || copy_record(input, copy) == format + 1)
            return copy;
    return !(input->quantized >> LAST_USED);
}

static bool would_overwrite(const struct matmul_input *input, enum input_format format)
{
    unsigned record = copy_record(input, copy_for(input, format));
    return format != INPUT_F32 && record && record != format + 1;
}

struct rows cpu_input_as(struct device *device, struct matmul_input *input, enum input_format format)
{
    if (format == INPUT_F32)
        return input->rows;
    unsigned copy = copy_for(input, format);
    if (copy_record(input, copy) != format + 1)
        cpu_quantize_rows(device, matmul_input_copy(input, copy), input->rows, format);
    input->quantized = copy << LAST_USED | (format + 1) << 8 * copy | copy_record(input, !copy) << 8 * !copy;
    return matmul_input_copy(input, copy);
}

static void cpu_quantize_input(struct device *device, struct matmul_input *input, enum dtype type)
{
    cpu_input_as(device, input, input_format(type));
}

static void work(void *queue, uint32_t index, unsigned thread)
{
    (void)index;
    for (struct product_cursor at = {.thread = thread}; product_claim(queue, &at);)
        product_run(queue, &at);
}

/* Returns how many matmuls it ran. It stops before one that would overwrite a quantized input which earlier
 * ones may need. */
static uint32_t run_matmuls(struct device *device, const struct matmul *matmuls, uint32_t count)
{
    struct cpu_product products[MATMUL_BATCH];
    struct product_queue tasks = {cpu_of(device), .products = products};
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < count; i++)
        bytes += weights_bytes(matmuls[i].weights);
    uint32_t taken = 0;
    for (; taken < count; taken++) {
        const struct matmul *m = &matmuls[taken];
        enum input_format format = input_format(m->weights.type);
        if (taken && would_overwrite(m->input, format))
            break;
        products[taken] = (struct cpu_product){m->weights, .input = cpu_input_as(device, m->input, format),
                                               .output = m->output};
        tasks.task_count =
            product_split(&products[taken], tasks.task_count, product_task_bytes(tasks.cpu, bytes));
        work_count_matmul(&device->done, m->weights, m->output.count, format == INPUT_F32);
    }
    pool_run(tasks.cpu->pool, product_workers(&tasks), work, &tasks);
    return taken;
}

static void cpu_matmul(struct device *device, const struct matmul *matmuls, uint32_t count)
{
    for (uint32_t done = 0; done < count;)
        done += run_matmuls(device, matmuls + done, count - done);
}

static void cpu_matmul_transposed(struct device *device, const struct transposed_matmul *m)
{
    struct cpu_product product = {m->weights, .transposed = true, .input = m->input, .output = m->output};
    struct product_queue tasks = {cpu_of(device), &product, .task_count = product_split(&product, 0, 0)};
    pool_run(tasks.cpu->pool, product_workers(&tasks), work, &tasks);
    work_count_matmul(&device->done, m->weights, m->output.count, true);
}

void cpu_provide_matmul(struct device *device)
{
    device->dequantize = cpu_dequantize;
    device->quantize_input = cpu_quantize_input;
    device->matmul = cpu_matmul;
    device->matmul_transposed = cpu_matmul_transposed;
    device->route = cpu_route;
    device->run_experts = cpu_run_experts;
}
