/* Embeddings are read a row at a time, so their table takes none of the budget. */
#include "model/blocks/block.h"

/* A table that is also the output matrix may be in memory anyway. */
static const buffer *row_in_memory(const struct pass *pass, uint32_t token)
{
    const struct matrix *table = &pass->blueprint->output;
    if (!pass->blueprint->output_is_embedding)
        return NULL;
    const buffer *slab = store_peek(pass->model->store, table->first_slab + token / table->slab_rows);
    return slab ? buffer_at(slab, token % table->slab_rows * dtype_bytes(table->type, table->columns)) : NULL;
}

static void decode_row(struct pass *pass, uint32_t row, const buffer *data)
{
    pass->device->decode(pass->device, rows_range(pass->hidden, row, 1),
                         (struct weights){pass->blueprint->embedding->type, data, 1, pass->hidden.width});
}

bool embed(struct pass *pass, const struct row *rows)
{
    for (uint32_t row = 0; row < pass->count;) {
        struct range ranges[SNIPPET_BATCH];
        const buffer *data[SNIPPET_BATCH];
        uint32_t targets[SNIPPET_BATCH], count = 0;
        for (; row < pass->count && count < SNIPPET_BATCH; row++) {
            const buffer *at_hand = row_in_memory(pass, (uint32_t)rows[row].token);
            if (at_hand) {
                decode_row(pass, row, at_hand);
                continue;
            }
            ranges[count] = tensor_rows(pass->blueprint->embedding, (uint64_t)rows[row].token, 1);
            targets[count++] = row;
        }
        if (count && !store_read_snippets(pass->model->store, ranges, count, data, pass->error))
            return false;
        for (uint32_t i = 0; i < count; i++)
            decode_row(pass, targets[i], data[i]);
    }
    if (pass->description->embedding_scale != 1)
        pass->device->scale(pass->device, pass->hidden, pass->description->embedding_scale);
    return true;
}
