/* Products with a matrix that is stored transposed. A lane is an output with no rearranging at all. */
#pragma once

#include "backend/cpu/simd/vector.h"

typedef uint16_t bfloats __attribute__((vector_size(2 * LANES)));

/* Such matrices are published in BF16. */
static void dequantize(float *out, const struct weights *row, uint32_t first, uint32_t count)
{
    uint32_t done = 0;
    for (; row->type == DTYPE_BF16 && done + LANES <= count; done += LANES) {
        bfloats tops;
        memcpy(&tops, cpu_memory(row->data) + (first + done) * sizeof(uint16_t), sizeof tops);
        store(out + done, (floats)(__builtin_convertvector(tops, words) << 16));
    }
    if (done < count)
        reference_dequantize_row(out + done, row, first + done, count - done);
}

static void combine(float *sums, const float *rows, const float *factors, uint32_t depth)
{
    enum { VECTORS = 8 };
    for (size_t column = 0; column < SUPER_BLOCK; column += VECTORS * LANES) {
        floats totals[VECTORS];
        memcpy(totals, sums + column, sizeof totals);
        for (size_t k = 0; k < depth; k++) {
            UNROLL
            for (size_t v = 0; v < VECTORS; v++)
                totals[v] = multiply_add(load(rows + k * SUPER_BLOCK + column + v * LANES), splat(factors[k]),
                                         totals[v]);
        }
        memcpy(sums + column, totals, sizeof totals);
    }
}
