/* The arguments of a device's matmuls. */
#pragma once

#include "backend/rows.h"
#include "base/dtype.h"

#include <string.h>

/* The scales and biases of types that keep those in arrays of their own (dtype_is_bare). Each is [ceil(rows /
 * grouping.rows), ceil(columns / grouping.columns)], and starts at the group of the first weight. A factor is
 * where weights_factor finds it. */
struct scales {
    struct grouping grouping;
    const buffer *steps, *biases;
};

/* A weight matrix, [rows, columns], in its on-disk block layout. It may lie at any address. */
struct weights {
    enum dtype type;
    const buffer *data;
    uint32_t rows, columns;
    struct scales scales;
};

/* The address of plane p is planes[p * stride]. */
static inline struct weights weights_in(const buffer *const *planes, unsigned stride, enum dtype type,
                                        struct grouping grouping, uint32_t rows, uint32_t columns)
{
    struct scales scales = {grouping, planes[PLANE_SCALES * stride], planes[PLANE_BIASES * stride]};
    return (struct weights){
        .type = type, .data = planes[PLANE_VALUES], .rows = rows, .columns = columns, .scales = scales};
}

static inline struct weights weights_range(struct weights weights, uint32_t first, uint32_t count)
{
    weights.data = buffer_at(weights.data, first * dtype_bytes(weights.type, weights.columns));
    weights.rows = count;
    if (!dtype_is_bare(weights.type))
        return weights;
    struct scales *scales = &weights.scales;
    uint64_t offset =
        grouping_row(scales->grouping, first) * grouping_stride(scales->grouping, weights.columns);
    scales->steps = buffer_at(scales->steps, offset);
    if (dtype_is_affine(weights.type))
        scales->biases = buffer_at(scales->biases, offset);
    scales->grouping.skipped_rows = (scales->grouping.skipped_rows + first) % scales->grouping.rows;
    return weights;
}

/* Returns NULL if the matrix has none. */
static inline const buffer *weights_factor(const struct weights *weights)
{
    if (!weights->scales.grouping.factor)
        return NULL;
    return factor_plane(weights->type) == PLANE_SCALES ? weights->scales.steps : weights->scales.biases;
}

/* What a finished sum or a dequantized weight is multiplied by. The weights must be in the host's memory. */
static inline float weights_multiplier(const struct weights *weights)
{
    float factor = 1;
    if (weights->scales.grouping.factor)
        memcpy(&factor, weights_factor(weights), sizeof factor);
    return weights->scales.grouping.factor == FACTOR_DIVIDES ? 1 / factor : factor;
}

static inline uint64_t weights_plane_bytes(struct weights weights, enum plane plane)
{
    if (plane == PLANE_VALUES)
        return weights.rows * dtype_bytes(weights.type, weights.columns);
    if (weights.scales.grouping.factor && plane == factor_plane(weights.type))
        return sizeof(float);
    bool has_plane = plane == PLANE_SCALES ? dtype_is_bare(weights.type) : dtype_is_affine(weights.type);
    if (!has_plane)
        return 0;
    struct grouping grouping = weights.scales.grouping;
    return (grouping_row(grouping, weights.rows - 1) + 1) * grouping_stride(grouping, weights.columns);
}

static inline uint64_t weights_bytes(struct weights weights)
{
    uint64_t bytes = 0;
    for (enum plane plane = 0; plane < PLANES; plane++)
        bytes += weights_plane_bytes(weights, plane);
    return bytes;
}

/* These types have codes of up to four bits, which are unpacked two neighbours to a byte. */
static inline bool is_paired(enum dtype type)
{
    return (type >= DTYPE_AFFINE_2 && type <= DTYPE_AFFINE_4) || (type >= DTYPE_INT4 && type <= DTYPE_FP4) ||
           type == DTYPE_Q2_0;
}

/* The input of matmuls, [tokens, columns]. Quantized weights take it in 8 bits. The device keeps those copies
 * in `workspace`, so matmuls that share an input quantize it once. */
struct matmul_input {
    struct rows rows;
    buffer *workspace;  /* matmul_input_bytes(width) for each row */
    unsigned quantized; /* the device's record of the copies; set it to zero when `rows` change */
};

/* Room for two 8-bit copies of a row, with their scales and sums. */
static inline uint64_t matmul_input_bytes(uint32_t width)
{
    return ((uint64_t)width + 255) / 256 * 768;
}

/* The floats that one such copy takes. */
static inline uint32_t quantized_width(uint32_t width)
{
    return (uint32_t)(matmul_input_bytes(width) / 2 / sizeof(float));
}

/* For back ends: the rows of copy 0 or 1 in the workspace. */
static inline struct rows matmul_input_copy(const struct matmul_input *input, uint32_t index)
{
    uint32_t width = quantized_width(input->rows.width);
    struct rows both = {input->workspace, 2 * input->rows.count, width, width};
    return rows_range(both, index * input->rows.count, input->rows.count);
}

/* output[i, j] = dot(input[i], weights[j]). The output is [n, weights.rows]. */
struct matmul {
    struct weights weights;
    struct matmul_input *input;
    struct rows output;
};

enum { MATMUL_BATCH = 64 };

/* A matmul with weights that are stored as [inputs, outputs]: output[i, j] = the sum over k of input[i, k] *
 * weights[k, j]. */
struct transposed_matmul {
    struct weights weights;
    struct rows input, output;
};

/* output = weights as floats, [rows, columns]. */
struct dequantize {
    struct weights weights;
    struct rows output;
};
