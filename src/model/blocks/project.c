#include "model/blocks/block.h"

/* All the slabs that are at hand go to the device together, so threads meet once for all of them. */
struct batch {
    struct product products[PRODUCT_BATCH];
    uint32_t count;
};

static void flush(struct pass *pass, struct batch *batch)
{
    if (batch->count)
        pass->device->multiply(pass->device, batch->products, batch->count);
    store_return(pass->model->store);
    batch->count = 0;
}

static bool take_slab(struct pass *pass, struct batch *batch, uint32_t slab, const buffer **data)
{
    *data = NULL;
    if (batch->count && batch->count < PRODUCT_BATCH &&
        !store_take(pass->model->store, slab, false, data, pass->error))
        return false;
    if (*data)
        return true;
    flush(pass, batch);
    return store_take(pass->model->store, slab, true, data, pass->error);
}

static struct product slab_product(struct operand *input, const struct projection *p, uint32_t row,
                                   const buffer *data)
{
    const struct matrix *matrix = p->matrix;
    uint32_t rows = MIN(matrix->slab_rows, matrix->rows - row);
    return (struct product){
        {matrix->type, data, rows, matrix->columns}, input, NULL, rows_columns(p->output, row, rows)};
}

bool project_at_hand(struct pass *pass, struct operand *input, struct projection projection)
{
    const struct matrix *matrix = projection.matrix;
    struct batch batch;
    batch.count = 0;
    for (uint32_t row = 0; row < matrix->rows; row += matrix->slab_rows) {
        const buffer *data = store_peek(pass->model->store, matrix->first_slab + batch.count);
        if (!data || batch.count == PRODUCT_BATCH)
            return false;
        batch.products[batch.count++] = slab_product(input, &projection, row, data);
    }
    pass->device->multiply(pass->device, batch.products, batch.count);
    pass_add_bias(pass, projection.output, matrix->bias, 0);
    return true;
}

bool project(struct pass *pass, struct operand *input, const struct projection *projections, size_t count)
{
    struct batch batch;
    batch.count = 0;
    for (const struct projection *p = projections; p < projections + count; p++)
        for (uint32_t row = 0; row < p->matrix->rows; row += p->matrix->slab_rows) {
            const buffer *data;
            if (!take_slab(pass, &batch, p->matrix->first_slab + row / p->matrix->slab_rows, &data))
                return false;
            batch.products[batch.count++] = slab_product(input, p, row, data);
        }
    flush(pass, &batch);

    for (const struct projection *p = projections; p < projections + count; p++)
        pass_add_bias(pass, p->output, p->matrix->bias, 0);
    return true;
}
