#include "model/blocks/block.h"

/* All the slabs that are at hand go to the device together, so threads meet once for all of them. */
struct batch {
    struct matmul matmuls[MATMUL_BATCH];
    uint32_t count;
};

static void flush(struct pass *pass, struct batch *batch)
{
    if (batch->count)
        pass->device->matmul(pass->device, batch->matmuls, batch->count);
    store_return(pass->model->store);
    batch->count = 0;
}

static bool take_slab(struct pass *pass, struct batch *batch, uint32_t slab, struct slab_data *data)
{
    *data = (struct slab_data){0};
    if (batch->count && batch->count < MATMUL_BATCH &&
        !store_take(pass->model->store, slab, false, data, pass->error))
        return false;
    if (*data->ranges)
        return true;
    flush(pass, batch);
    return store_take(pass->model->store, slab, true, data, pass->error);
}

static struct matmul slab_product(struct operand *input, const struct projection *p, uint32_t row,
                                  struct slab_data data)
{
    struct weights weights = matrix_slab(p->matrix, row, data.ranges);
    return (struct matmul){weights, input, .output = rows_columns(p->output, row, weights.rows)};
}

bool project_if_resident(struct pass *pass, struct operand *input, struct projection projection)
{
    const struct matrix *matrix = projection.matrix;
    struct batch batch;
    batch.count = 0;
    for (uint32_t row = 0; row < matrix->rows; row += matrix->slab_rows) {
        struct slab_data data = store_peek(pass->model->store, matrix->first_slab + batch.count);
        if (!*data.ranges || batch.count == MATMUL_BATCH)
            return false;
        batch.matmuls[batch.count++] = slab_product(input, &projection, row, data);
    }
    pass->device->matmul(pass->device, batch.matmuls, batch.count);
    pass_add_bias(pass, projection.output, matrix->bias, 0);
    return true;
}

bool project(struct pass *pass, struct operand *input, const struct projection *projections, size_t count)
{
    struct batch batch;
    batch.count = 0;
    for (const struct projection *p = projections; p < projections + count; p++)
        for (uint32_t row = 0; row < p->matrix->rows; row += p->matrix->slab_rows) {
            struct slab_data data;
            if (!take_slab(pass, &batch, p->matrix->first_slab + row / p->matrix->slab_rows, &data))
                return false;
            batch.matmuls[batch.count++] = slab_product(input, p, row, data);
        }
    flush(pass, &batch);

    for (const struct projection *p = projections; p < projections + count; p++)
        pass_add_bias(pass, p->output, p->matrix->bias, 0);
    return true;
}

static struct rows rows_of_head(struct rows all, uint32_t heads, uint32_t head)
{
    return (struct rows){rows_range(all, head, 1).data, all.count / heads, all.width, all.stride * heads};
}

/* The heads from `first` on, up to HEAD_BATCH of them, that lie in `slab`. */
static void multiply_heads(struct pass *pass, struct operand input, struct projection p, uint32_t heads,
                           struct head_rows share, struct weights slab, uint32_t first, uint32_t count)
{
    const struct matrix *stack = p.matrix;

    struct operand operands[HEAD_BATCH];
    struct matmul matmuls[HEAD_BATCH];
    for (uint32_t i = 0; i < count; i++) {
        uint32_t row = (first + i) * (stack->rows / heads) % stack->slab_rows + share.first;
        struct weights weights = weights_range(slab, row, share.rows);
        struct rows output = rows_of_head(p.output, heads, first + i);
        operands[i] = (struct operand){
            rows_of_head(input.rows, heads, first + i),
            buffer_at(input.workspace, operand_bytes(input.rows.width) * pass->count * i), 0};
        matmuls[i] = (struct matmul){weights, &operands[i], .output = output};
        if (share.transposed)
            pass->device->matmul_transposed(
                pass->device, &(struct transposed_matmul){weights, operands[i].rows, NULL, {output}, 1});
    }
    if (!share.transposed)
        pass->device->matmul(pass->device, matmuls, count);
}

bool project_heads(struct pass *pass, struct operand input, struct projection projection, uint32_t heads,
                   struct head_rows share)
{
    const struct matrix *stack = projection.matrix;
    uint32_t in_slab = stack->slab_rows / (stack->rows / heads);
    for (uint32_t first = 0; first < heads; first += in_slab) {
        struct slab_data data;
        if (!store_take(pass->model->store, stack->first_slab + first / in_slab, true, &data, pass->error))
            return false;
        struct weights slab = matrix_slab(stack, first / in_slab * stack->slab_rows, data.ranges);
        for (uint32_t head = first, end = MIN(first + in_slab, heads); head < end; head += HEAD_BATCH)
            multiply_heads(pass, input, projection, heads, share, slab, head, MIN(end - head, HEAD_BATCH));
        store_return(pass->model->store);
    }
    return true;
}
