#include "backend/cpu/cpu.h"

#include <string.h>

/* With transposed weights a band is SUPER_BLOCK columns. A task dequantizes TILE_ROWS rows of its band at a
 * time, and runs every input past them. */
enum { TRANSPOSED_INPUTS = 32, TILE_ROWS = 16, PAGE_BYTES = 4096 };

uint64_t product_task_bytes(const struct cpu_device *cpu, uint64_t job_bytes)
{
    enum { TASKS_PER_THREAD = 16, LEAST = 16 * KIB, MOST = 64 * KIB };
    uint64_t bytes = job_bytes / TASKS_PER_THREAD / cpu->threads;
    return MIN(MAX(bytes, LEAST), MOST);
}

uint32_t product_split(struct cpu_product *p, uint32_t first_task, uint64_t task_bytes)
{
    uint32_t inputs = p->output.count, limit = p->transposed ? TRANSPOSED_INPUTS : MATMUL_INPUT_LIMIT;
    uint64_t row_work = dtype_bytes(p->weights.type, p->weights.columns) * inputs;
    p->band = p->transposed ? SUPER_BLOCK
                            : (uint32_t)round_up(divide_up(task_bytes, row_work), MATMUL_ROW_MULTIPLE);
    p->bands = (uint32_t)divide_up(p->transposed ? p->weights.columns : p->weights.rows, p->band);
    p->block_inputs = (uint32_t)divide_up(inputs, divide_up(inputs, limit));
    p->first_task = first_task;
    p->end_task = first_task + p->bands * (uint32_t)divide_up(inputs, p->block_inputs);
    return p->end_task;
}

/* Consecutive tasks share their inputs, which then stay in the thread's cache. */
static uint32_t first_output(const struct cpu_product *p, uint32_t task)
{
    return (task - p->first_task) % p->bands * p->band;
}

/* The weights that a task reads first. */
static const uint8_t *first_weights(const struct cpu_product *p, uint32_t task)
{
    uint32_t row = p->transposed ? 0 : first_output(p, task);
    return cpu_memory(p->weights.data) + row * dtype_bytes(p->weights.type, p->weights.columns);
}

uint32_t product_workers(const struct product_queue *queue)
{
    return MIN(queue->cpu->threads, queue->task_count);
}

/* Takes a task, and finds its product from `*product` on. Returns false if there is none. */
static bool take_task(struct product_queue *queue, uint32_t *task, uint32_t *product)
{
    uint32_t taken = atomic_fetch_add_explicit(&queue->next_task, 1, memory_order_relaxed);
    if (taken >= queue->task_count)
        return false;
    *task = taken;
    while (queue->products[*product].end_task <= taken)
        ++*product;
    return true;
}

/* A thread claims one task ahead, so that it can prefetch those weights. Near the end it does not, since
 * another thread may be free first. */
bool product_claim(struct product_queue *queue, struct product_cursor *at)
{
    if (at->next_task) {
        at->task = at->next_task;
        at->product = at->next_product;
    } else if (!take_task(queue, &at->task, &at->product)) {
        return false;
    }
    at->next_task = 0;
    at->next_product = at->product;
    if (at->task + queue->cpu->threads < queue->task_count)
        take_task(queue, &at->next_task, &at->next_product);
    return true;
}

/* Each new page stalls the prefetches behind it until its address is translated. Asking for the pages
 * together overlaps that. */
static void prefetch_pages(const uint8_t *start, uint64_t bytes)
{
    for (uint64_t at = 0; at < bytes; at += PAGE_BYTES)
        __builtin_prefetch(start + at, 0, 2);
}

static void prefetch_weights(struct weights weights)
{
    prefetch_pages(cpu_memory(weights.data), weights_plane_bytes(weights, PLANE_VALUES));
    const buffer *planes[PLANES] = {weights.data, weights.scales.steps, weights.scales.biases};
    for (enum plane plane = PLANES; plane--;)
        for (uint64_t at = 0, bytes = weights_plane_bytes(weights, plane); at < bytes; at += 64)
            __builtin_prefetch(cpu_memory(planes[plane]) + at, 0, 2);
}

/* A kernel prefetches the next band while it works. If the thread's last task did not lead here, nothing has.
 */
void product_prefetch(const struct product_queue *queue, const struct product_cursor *at)
{
    const struct cpu_product *p = &queue->products[at->product];
    const uint8_t **prefetched = &queue->cpu->workspaces[at->thread].prefetched;
    uint32_t row = first_output(p, at->task);
    if (!p->transposed && *prefetched != first_weights(p, at->task))
        prefetch_weights(weights_range(p->weights, row, MIN(MATMUL_ROW_MULTIPLE, p->weights.rows - row)));
    *prefetched = first_weights(p, at->task);
}

static void apply_factor(const struct matmul_part *part)
{
    float multiplier = weights_multiplier(&part->weights);
    for (uint32_t i = 0; i < part->input_count; i++)
        for (uint32_t row = 0; row < part->weights.rows; row++)
            *matmul_output(part, i, row) *= multiplier;
}

static void multiply_band(struct cpu_device *cpu, const struct matmul_part *part, unsigned thread)
{
    cpu->workspaces[thread].prefetched = part->next_weights;
    prefetch_pages(part->next_weights,
                   MATMUL_ROW_MULTIPLE * dtype_bytes(part->weights.type, part->weights.columns));
    cpu->kernels->matmul(part);
    if (part->weights.scales.grouping.factor)
        apply_factor(part);
}

static void dequantize_tile(const struct kernel_set *kernels, float *tile, struct weights weights,
                            uint32_t first_row, uint32_t column, uint32_t width)
{
    uint64_t stride = dtype_bytes(weights.type, weights.columns), bytes = dtype_bytes(weights.type, width);
    const uint8_t *band = cpu_memory(weights.data) + dtype_bytes(weights.type, column);
    for (uint32_t row = first_row; row < MIN(first_row + TILE_ROWS, weights.rows); row++) {
        /* The rows are too far apart for the hardware's prefetcher. */
        for (uint64_t at = 0; row + TILE_ROWS < weights.rows && at < bytes; at += 64)
            __builtin_prefetch(band + (row + TILE_ROWS) * stride + at, 0, 2);
        struct weights line = weights_range(weights, row, 1);
        kernels->dequantize(tile + (row - first_row) * SUPER_BLOCK, &line, column, width);
    }
}

static void multiply_transposed_band(const struct kernel_set *kernels, const struct matmul_part *part,
                                     uint32_t column)
{
    uint32_t depth = part->weights.rows, width = MIN(part->weights.columns - column, SUPER_BLOCK);
    alignas(64) float sums[TRANSPOSED_INPUTS][SUPER_BLOCK], tile[TILE_ROWS * SUPER_BLOCK] = {0};
    memset(sums, 0, part->input_count * sizeof *sums);
    for (uint32_t k = 0; k < depth; k += TILE_ROWS) {
        dequantize_tile(kernels, tile, part->weights, k, column, width);
        for (uint32_t i = 0; i < part->input_count; i++)
            kernels->accumulate_rows(sums[i], tile, (const float *)part->inputs[i] + k,
                                     MIN(depth - k, TILE_ROWS));
    }
    for (uint32_t i = 0; i < part->input_count; i++)
        memcpy(matmul_output(part, i, 0), sums[i], width * sizeof(float));
}

void product_run(const struct product_queue *queue, const struct product_cursor *at)
{
    struct cpu_device *cpu = queue->cpu;
    const struct cpu_product *p = &queue->products[at->product];
    const uint32_t task = at->task;
    const uint8_t *next_weights =
        first_weights(&queue->products[at->next_product], at->next_task ? at->next_task : task);
    uint32_t output = first_output(p, task), first = (task - p->first_task) / p->bands * p->block_inputs;
    const void *inputs[MATMUL_INPUT_LIMIT];
    struct matmul_part part = {.weights = p->weights,
                               .inputs = inputs,
                               .input_count = MIN(p->block_inputs, p->output.count - first),
                               .output = row_at(p->output, first) + output,
                               .output_stride = p->output.stride,
                               .next_weights = next_weights};
    for (uint32_t i = 0; i < part.input_count; i++)
        inputs[i] = row_at(p->input, p->assignments ? p->assignments[first + i] / p->top_k : first + i);
    if (p->transposed) {
        multiply_transposed_band(cpu->kernels, &part, output);
        return;
    }
    product_prefetch(queue, at);
    part.weights = weights_range(p->weights, output, MIN(p->band, p->weights.rows - output));
    multiply_band(cpu, &part, at->thread);
}
