/* Embeddings are read a row at a time, so their table takes none of the budget. */
#include "model/blocks/block.h"

/* A table that is also the output matrix may be in memory anyway. */
static bool decode_from_memory(struct pass *pass, const struct tensor *tensor, uint32_t token,
                               struct rows output)
{
    const struct matrix *table = &pass->layout->output;
    if (!pass->layout->output_is_embedding || tensor != pass->layout->embedding)
        return false;
    struct slab_data data = store_peek(pass->model->store, table->first_slab + token / table->slab_rows);
    if (!*data.ranges)
        return false;
    uint32_t row = token % table->slab_rows;
    pass->device->dequantize(pass->device, output,
                             weights_range(matrix_slab(table, token - row, data.ranges), row, 1));
    return true;
}

bool embedding_lookup(struct pass *pass, const struct tensor *table, const struct row *rows,
                      struct rows output)
{
    for (uint32_t row = 0; row < pass->count;) {
        struct slab slabs[EMBEDDING_BATCH];
        struct slab_data data[EMBEDDING_BATCH];
        uint32_t targets[EMBEDDING_BATCH], count = 0;
        for (; row < pass->count && count < EMBEDDING_BATCH; row++) {
            if (decode_from_memory(pass, table, (uint32_t)rows[row].token, rows_range(output, row, 1)))
                continue;
            slabs[count] = tensor_rows(table, (uint64_t)rows[row].token, 1);
            targets[count++] = row;
        }
        if (count && !store_read_embedding_rows(pass->model->store, slabs, count, data, pass->error))
            return false;
        for (uint32_t i = 0; i < count; i++)
            pass->device->dequantize(
                pass->device, rows_range(output, targets[i], 1),
                weights_in(data[i].ranges, 1, table->type, table->grouping, 1, output.width));
    }
    return true;
}

bool embed(struct pass *pass, const struct row *rows)
{
    if (!embedding_lookup(pass, pass->layout->embedding, rows, pass->hidden))
        return false;
    if (pass->config->normed_embedding)
        pass_rms_norm(pass, pass->hidden, pass->hidden, (struct vector){0});
    if (pass->config->embedding_scale != 1)
        pass->device->scale(pass->device, pass->hidden, pass->config->embedding_scale);
    return true;
}
