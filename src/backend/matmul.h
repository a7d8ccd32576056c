/* What a device is told of a product of weights and inputs. */
#pragma once

#include "backend/rows.h"
#include "base/dtype.h"

/* What bare codes need besides. The arrays start at the first group of the weights' first row. */
struct scales {
    struct grouping grouping;
    const buffer *steps, *biases;
};

/* Matrix rows, in the layout that they have on disk. */
struct weights {
    enum dtype type;
    const buffer *data;
    uint32_t rows, columns;
    struct scales scales;
};

/* The planes are `stride` apart in `planes`. */
static inline struct weights weights_in(const buffer *const *planes, unsigned stride, enum dtype type,
                                        struct grouping grouping, uint32_t rows, uint32_t columns)
{
    return (struct weights){type,
                            planes[PLANE_VALUES],
                            rows,
                            columns,
                            {grouping, planes[PLANE_SCALES * stride], planes[PLANE_BIASES * stride]}};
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

static inline uint64_t weights_plane_bytes(struct weights weights, enum plane plane)
{
    if (plane == PLANE_VALUES)
        return weights.rows * dtype_bytes(weights.type, weights.columns);
    if (!(plane == PLANE_SCALES ? dtype_is_bare(weights.type) : dtype_is_affine(weights.type)))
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

/* The input of products. The device converts it once for each kind of weight, into `workspace`. */
struct operand {
    struct rows rows;
    buffer *workspace; /* operand_bytes(width) for each row */
    unsigned prepared; /* the device's note of what the workspace holds; zero when `rows` are new */
};

static inline uint64_t operand_bytes(uint32_t width)
{
    return ((uint64_t)width + 255) / 256 * 768;
}

/* Output row i, column j is input row picks[i], or i without picks, times weight row j. */
struct matmul {
    struct weights weights;
    struct operand *input;
    const uint32_t *input_rows;
    struct rows output;
    /* If not NULL, the columns are dealt out in turn to `output` and to rows like it that start here. */
    buffer *odd_output;
};

enum { MATMUL_BATCH = 64 };

/* The same for a matrix that is stored with a row for each column of the input. Its columns are dealt out in
 * turn to the first `ways` outputs. */
struct transposed_matmul {
    struct weights weights;
    struct rows input;
    const uint32_t *input_rows;
    struct rows outputs[2];
    uint32_t ways;
};
