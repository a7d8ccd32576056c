/* Embeddings are read a row at a time, so their table takes none of the budget. */
#include "model/blocks/block.h"

/* A table that is also the output matrix may be in memory anyway. */
static const buffer *row_in_memory(const struct pass *pass, const struct tensor *tensor, uint32_t token)
{
    const struct matrix *table = &pass->blueprint->output;
    if (!pass->blueprint->output_is_embedding || tensor != pass->blueprint->embedding)
        return NULL;
    const buffer *slab = store_peek(pass->model->store, table->first_slab + token / table->slab_rows);
    return slab ? buffer_at(slab, token % table->slab_rows * dtype_bytes(table->type, table->columns)) : NULL;
}

static void decode_row(struct pass *pass, const struct tensor *table, struct rows output, uint32_t row,
                       const buffer *data)
{
    pass->device->decode(pass->device, rows_range(output, row, 1),
                         (struct weights){table->type, data, 1, output.width});
}

bool look_up(struct pass *pass, const struct tensor *table, const struct row *rows, struct rows output)
{
    for (uint32_t row = 0; row < pass->count;) {
        struct range ranges[SNIPPET_BATCH];
        const buffer *data[SNIPPET_BATCH];
        uint32_t targets[SNIPPET_BATCH], count = 0;
        for (; row < pass->count && count < SNIPPET_BATCH; row++) {
            const buffer *at_hand = row_in_memory(pass, table, (uint32_t)rows[row].token);
            if (at_hand) {
                decode_row(pass, table, output, row, at_hand);
                continue;
            }
            ranges[count] = tensor_rows(table, (uint64_t)rows[row].token, 1);
            targets[count++] = row;
        }
        if (count && !store_read_snippets(pass->model->store, ranges, count, data, pass->error))
            return false;
        for (uint32_t i = 0; i < count; i++)
            decode_row(pass, table, output, targets[i], data[i]);
    }
    return true;
}

bool embed(struct pass *pass, const struct row *rows)
{
    if (!look_up(pass, pass->blueprint->embedding, rows, pass->hidden))
        return false;
    if (pass->description->embedding_scale != 1)
        pass->device->scale(pass->device, pass->hidden, pass->description->embedding_scale);
    return true;
}
