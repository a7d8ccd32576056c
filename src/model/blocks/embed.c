/* Token embeddings. A table is read a row at a time, so it takes none of the budget.
 *
 *     hidden = embedding_scale * table[token]                    [rows, hidden_size]
 *
 * Gemma 4's small models also give each layer an embedding of its own, of n = per_layer_embed_size columns:
 *
 *     projected = RMSNorm(hidden @ P^T / sqrt(hidden_size))      [rows, layers, n]
 *     inputs = (projected + sqrt(n) * table2[token]) / sqrt(2)   [rows, layers, n]
 *
 * A third block in each layer adds that to the residual stream:
 *
 *     update = (activation(hidden @ Wg^T) * inputs[layer]) @ Wo^T */
#include "model/blocks/block.h"

#include <math.h>

enum { VOCABULARY_LIMIT = 1 << 24 };

void embed_bind(struct binder *binder)
{
    const struct model_config *cfg = binder->config;
    struct model_layout *layout = binder->layout;
    const struct tensor *table = bind_required(binder, TENSOR_EMBEDDING, 0);
    if (!table)
        return;
    /* A size beyond these bounds then fails the check of the table's shape. */
    layout->vocab_size = (uint32_t)MIN(MAX(table->shape[0], 2), VOCABULARY_LIMIT);
    layout->embedding = bind_table(binder, TENSOR_EMBEDDING, cfg->hidden_size);
    if (!cfg->per_layer_embed_size)
        return;
    uint32_t width = cfg->layer_count * cfg->per_layer_embed_size;
    layout->per_layer_embedding = bind_table(binder, TENSOR_PER_LAYER_EMBEDDING, width);
    layout->per_layer_projection = bind_matrix(binder, TENSOR_PER_LAYER_PROJECTION, width, cfg->hidden_size);
    layout->per_layer_norm = bind_norm(binder, TENSOR_PER_LAYER_NORM, cfg->per_layer_embed_size);
}

/* A tied table is also the output matrix, so the token's row may be in memory already. */
static bool lookup_if_resident(struct pass *pass, const struct tensor *table, uint32_t token,
                               struct rows output)
{
    const struct matrix *matrix = &pass->layout->output;
    if (!pass->layout->output_is_embedding || table != pass->layout->embedding)
        return false;
    struct slab_data data = store_peek(pass->model->store, matrix->first_slab + token / matrix->slab_rows);
    if (!data.ranges[0])
        return false;
    uint32_t row = token % matrix->slab_rows;
    struct weights weights = weights_range(matrix_slab(matrix, token - row, data.ranges), row, 1);
    pass->device->dequantize(pass->device, &(struct dequantize){weights, output}, 1);
    return true;
}

bool row_reads_finish(struct pass *pass, struct row_reads *reads)
{
    struct slab_data data[EMBEDDING_BATCH];
    if (reads->count &&
        !store_read_embedding_rows(pass->model->store, reads->slabs, reads->count, data, pass->error))
        return false;
    struct dequantize rows[EMBEDDING_BATCH];
    for (uint32_t i = 0; i < reads->count; i++) {
        const struct tensor *table = reads->tables[i];
        rows[i] = (struct dequantize){
            weights_in(data[i].ranges, 1, table->type, table->grouping, 1, reads->outputs[i].width),
            reads->outputs[i]};
    }
    pass->device->dequantize(pass->device, rows, reads->count);
    reads->count = 0;
    return true;
}

bool row_reads_add(struct pass *pass, struct row_reads *reads, const struct tensor *table, uint64_t row,
                   struct rows output)
{
    reads->slabs[reads->count] = tensor_rows(table, row, 1);
    reads->tables[reads->count] = table;
    reads->outputs[reads->count++] = output;
    return reads->count < EMBEDDING_BATCH || row_reads_finish(pass, reads);
}

static bool request_tokens(struct pass *pass, struct row_reads *reads, const struct tensor *table,
                           const struct row *rows, struct rows output)
{
    for (uint32_t row = 0; row < pass->count; row++)
        if (!lookup_if_resident(pass, table, (uint32_t)rows[row].token, rows_range(output, row, 1)) &&
            !row_reads_add(pass, reads, table, (uint64_t)rows[row].token, rows_range(output, row, 1)))
            return false;
    return true;
}

bool embedding_lookup(struct pass *pass, const struct tensor *table, const struct row *rows,
                      struct rows output)
{
    struct row_reads reads;
    reads.count = 0;
    return request_tokens(pass, &reads, table, rows, output) && row_reads_finish(pass, &reads);
}

/* `normed` is not in use here, so `hidden` takes its workspace. */
static bool project_hidden(struct pass *pass, const struct matrix *matrix, struct rows output)
{
    struct matmul_input hidden = {pass->hidden, .workspace = pass->normed.workspace};
    return project_one(pass, &hidden, matrix, output);
}

static bool embed_per_layer(struct pass *pass, const struct row *rows)
{
    const struct model_config *cfg = pass->config;
    const struct model_layout *layout = pass->layout;
    struct device *device = pass->device;
    uint64_t used = pass->device_scratch.used;
    struct rows inputs = pass->per_layer_inputs, by_layer = rows_split(inputs, cfg->per_layer_embed_size);
    struct rows looked_up = pass_rows(pass, pass->count, inputs.width);
    if (!embedding_lookup(pass, layout->per_layer_embedding, rows, looked_up) ||
        !project_hidden(pass, &layout->per_layer_projection, inputs))
        return false;
    device->scale(device, inputs, 1 / sqrtf((float)cfg->hidden_size));
    pass_rms_norm(pass, by_layer, by_layer, layout->per_layer_norm);
    device->add(device, inputs, looked_up, sqrtf((float)cfg->per_layer_embed_size));
    device->scale(device, inputs, (float)M_SQRT1_2);
    pass->device_scratch.used = used;
    return true;
}

bool embed(struct pass *pass, const struct row *rows)
{
    const struct model_config *cfg = pass->config;
    struct rows tokens = cfg->residual.streams > 1 ? pass->update : pass->hidden;
    struct row_reads reads;
    reads.count = 0;
    if (!request_tokens(pass, &reads, pass->layout->embedding, rows, tokens) ||
        !ngram_request_rows(pass, &reads) || !row_reads_finish(pass, &reads))
        return false;
    if (cfg->normed_embedding)
        pass_rms_norm(pass, tokens, tokens, (struct vector){0});
    if (cfg->embedding_scale != 1)
        pass->device->scale(pass->device, tokens, cfg->embedding_scale);
    if (cfg->residual.streams > 1)
        streams_fill(pass, tokens);
    return !cfg->per_layer_embed_size || embed_per_layer(pass, rows);
}

/* The per-layer block */

static void bind(struct binder *binder, struct layer *layer)
{
    uint32_t hidden_size = binder->config->hidden_size, width = binder->config->per_layer_embed_size;
    layer->per_layer.gate = bind_matrix(binder, TENSOR_PER_LAYER_GATE, width, hidden_size);
    layer->per_layer.output = bind_matrix(binder, TENSOR_PER_LAYER_OUTPUT, hidden_size, width);
    layer->per_layer_step =
        (struct sublayer){&per_layer_embed_block, &unnormed_residual,
                          .post_norm = bind_norm(binder, TENSOR_PER_LAYER_POST_NORM, hidden_size)};
}

/* This covers embed_per_layer too, which takes more than `run`. */
static void measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    pass_input(pass, pass->count, pass->per_layer_inputs.width);
}

static bool run(struct pass *pass, const struct layer *layer)
{
    uint32_t width = pass->config->per_layer_embed_size, index = (uint32_t)(layer - pass->layout->layers);
    struct rows input = rows_columns(pass->per_layer_inputs, index * width, width);
    struct matmul_input gated = pass_input(pass, pass->count, width);
    if (!project_hidden(pass, &layer->per_layer.gate, gated.rows))
        return false;
    pass->device->glu(pass->device, gated.rows, gated.rows, input, layer->config->mlp.activation);
    return project_one(pass, &gated, &layer->per_layer.output, pass->update);
}

const struct block per_layer_embed_block = {.bind = bind, .measure = measure, .run = run};
