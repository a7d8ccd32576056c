/* Cuts a product with a transposed matrix into tasks: bands of SUPER_BLOCK columns, by blocks of inputs. */
#include "backend/cpu/cpu.h"

#include <string.h>

enum { BLOCK_INPUTS = 32, TILE_ROWS = 16 };

struct job {
    const struct kernel_set *kernels;
    const struct transposed_matmul *matmul;
    uint32_t bands;
};

struct part {
    uint32_t column, width; /* of the weights */
    uint32_t first, count;  /* of the outputs' rows */
};

static void accumulate(const struct job *job, struct part part, float sums[][SUPER_BLOCK])
{
    const struct transposed_matmul *p = job->matmul;
    struct weights weights = p->weights;
    uint64_t stride = dtype_bytes(weights.type, weights.columns),
             bytes = dtype_bytes(weights.type, part.width);
    const uint8_t *row = cpu_memory(weights.data) + dtype_bytes(weights.type, part.column);
    alignas(64) float tile[TILE_ROWS * SUPER_BLOCK] = {0};
    for (uint32_t k = 0; k < weights.rows; k += TILE_ROWS) {
        uint32_t depth = MIN(weights.rows - k, TILE_ROWS);
        for (size_t i = 0; i < depth; i++, row += stride) {
            /* The rows are too far apart for the CPU to see them coming. */
            for (uint64_t at = 0; k + i + TILE_ROWS < weights.rows && at < bytes; at += 64)
                __builtin_prefetch(row + TILE_ROWS * stride + at, 0, 2);
            struct weights line = weights_range(weights, k + i, 1);
            job->kernels->dequantize(tile + i * SUPER_BLOCK, &line, part.column, part.width);
        }
        for (uint32_t i = 0; i < part.count; i++)
            job->kernels->combine(
                sums[i], tile,
                row_at(p->input, p->input_rows ? p->input_rows[part.first + i] : part.first + i) + k, depth);
    }
}

static void run_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    const struct transposed_matmul *p = job->matmul;
    struct part part = {.column = task % job->bands * SUPER_BLOCK, .first = task / job->bands * BLOCK_INPUTS};
    part.width = MIN(p->weights.columns - part.column, SUPER_BLOCK);
    part.count = MIN(p->outputs->count - part.first, BLOCK_INPUTS);

    alignas(64) float sums[BLOCK_INPUTS][SUPER_BLOCK];
    memset(sums, 0, part.count * sizeof *sums);
    accumulate(job, part, sums);
    for (uint32_t i = 0; i < part.count; i++)
        for (uint32_t way = 0; way < p->ways; way++) {
            float *output = row_at(p->outputs[way], part.first + i) + part.column / p->ways;
            for (uint32_t column = way; column < part.width; column += p->ways)
                *output++ = sums[i][column];
        }
}

void cpu_matmul_transposed(struct device *device, const struct transposed_matmul *matmul)
{
    struct weights weights = matmul->weights;
    uint32_t inputs = matmul->outputs->count;
    struct job job = {cpu_of(device)->kernels, matmul, (uint32_t)divide_up(weights.columns, SUPER_BLOCK)};
    pool_run(cpu_of(device)->pool, job.bands * (uint32_t)divide_up(inputs, BLOCK_INPUTS), run_task, &job);
    device->done.bytes += weights_bytes(weights);
    device->done.float_multiply_adds += (uint64_t)weights.rows * weights.columns * inputs;
}
