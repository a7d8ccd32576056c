#include "model/pass.h"

#include <stdlib.h>
#include <string.h>

/* Runs */

static int32_t last_of(const struct run *run)
{
    return run->first + (int32_t)run->count - 1;
}

static bool add_row(struct runs *runs, const struct row *row, uint32_t index, sl_error *error)
{
    struct sequence *sequence = row->sequence;
    size_t after = runs->count; /* just past the sequence's latest run, or 0 if it has none */
    while (after && runs->items[after - 1].sequence != sequence)
        after--;
    struct run *run = after ? &runs->items[after - 1] : NULL;
    if (!run || run->row + run->count != index || row->parent != last_of(run)) {
        size_t at = after ? after : runs->count;
        if (!ARRAY_RESERVE(runs, 1, error))
            return false;
        run = &runs->items[at];
        memmove(run + 1, run, (runs->count++ - at) * sizeof *run);
        *run = (struct run){sequence, .row = index, .first = (int32_t)sequence->tentative.count,
                            .parent = row->parent, .working_after = sequence->working_after};
    }
    if (!sequence_add(sequence, row->parent, row->token, error))
        return false;
    run->count++;
    sequence->working_after = last_of(run);
    return true;
}

bool runs_add(struct runs *runs, const struct row *rows, uint32_t count, sl_error *error)
{
    for (uint32_t i = 0; i < count; i++)
        if (!add_row(runs, &rows[i], i, error))
            return false;
    for (size_t i = 0; i < runs->count; i++) {
        struct run *run = &runs->items[i];
        if (!sequence_path_branches(run->sequence, last_of(run)))
            continue;
        run->tree_slots = allocate(sequence_depth(run->sequence, last_of(run)), sizeof(uint32_t), error);
        if (!run->tree_slots)
            return false;
        sequence_path(run->sequence, last_of(run), run->sequence->length, run->tree_slots);
    }
    return true;
}

void runs_undo(const struct runs *runs)
{
    for (size_t i = 0; i < runs->count; i++) {
        struct sequence *sequence = runs->items[i].sequence;
        sequence_truncate(sequence, (size_t)runs->items[i].first);
        if (!sequence->tentative.count)
            sequence_trim_pages(sequence);
    }
}

void runs_free(struct runs *runs)
{
    for (size_t i = 0; i < runs->count; i++)
        free(runs->items[i].tree_slots);
    free(runs->items);
}

/* Scratch */

enum { SCRATCH_ALIGNMENT = 64 };

static buffer *scratch_take(struct scratch *scratch, uint64_t bytes)
{
    buffer *memory = scratch->base ? buffer_at(scratch->base, scratch->used) : NULL;
    scratch->used += round_up(bytes, SCRATCH_ALIGNMENT);
    scratch->peak = MAX(scratch->peak, scratch->used);
    return memory;
}

void *pass_host(struct pass *pass, uint64_t count, size_t size)
{
    return scratch_take(&pass->host_scratch, count * size);
}

buffer *pass_bytes(struct pass *pass, uint64_t bytes)
{
    return scratch_take(&pass->device_scratch, bytes);
}

struct rows pass_rows(struct pass *pass, uint32_t count, uint32_t width)
{
    buffer *data = pass_bytes(pass, sizeof(float) * count * width);
    return (struct rows){data, count, width, .stride = width};
}

buffer *pass_workspace(struct pass *pass, uint32_t count, uint32_t width)
{
    return pass_bytes(pass, count * matmul_input_bytes(width));
}

struct matmul_input pass_input(struct pass *pass, uint32_t count, uint32_t width)
{
    struct rows rows = pass_rows(pass, count, width);
    return (struct matmul_input){rows, .workspace = pass_workspace(pass, count, width)};
}

/* Operations on rows */

void pass_read(struct pass *pass, float *to, struct rows rows)
{
    pass->device->read(pass->device, to, rows.data, sizeof(float) * rows.count * rows.width);
    device_finish(pass->device);
}

void pass_rms_norm(struct pass *pass, struct rows output, struct rows input, struct vector gain)
{
    pass->device->rms_norm(pass->device, output, input, model_vector(pass->model, gain),
                           pass->config->rms_norm_eps);
}

void pass_norm_input(struct pass *pass, struct vector gain)
{
    if (gain.length)
        pass_rms_norm(pass, pass->normed.rows, pass->hidden, gain);
    else
        pass->device->copy(pass->device, pass->normed.rows.data, pass->hidden.data,
                           sizeof(float) * pass->count * pass->hidden.width);
    pass->normed.quantized = 0;
}

struct rows pass_broadcast(const struct pass *pass, struct vector vector, uint32_t count)
{
    return (struct rows){(buffer *)model_vector(pass->model, vector), count, vector.length, .stride = 0};
}

void pass_group_norm(struct pass *pass, struct rows output, struct rows input, uint32_t width,
                     struct vector gain)
{
    pass_rms_norm(pass, rows_split(output, width), rows_split(input, width), (struct vector){0});
    if (gain.length)
        pass->device->glu(pass->device, output, pass_broadcast(pass, gain, output.count), output,
                          ACTIVATION_NONE);
}

void pass_add_bias(struct pass *pass, struct rows rows, struct vector biases, uint64_t index)
{
    if (!biases.length)
        return;
    buffer *bias = buffer_at(model_vector(pass->model, biases), sizeof(float) * index * rows.width);
    pass->device->add(pass->device, rows, (struct rows){bias, .count = 1, .width = rows.width}, 1);
}

/* Projections */

/* The slabs that are already in memory go to the device together, so its threads synchronize once. */
struct slab_batch {
    struct matmul matmuls[MATMUL_BATCH];
    uint32_t count;
};

static void batch_add(struct slab_batch *batch, struct matmul_input *input, struct projection projection,
                      uint32_t row, struct slab_data data)
{
    struct weights weights = matrix_slab(projection.matrix, row, data.ranges);
    batch->matmuls[batch->count++] =
        (struct matmul){weights, input, .output = rows_columns(projection.output, row, weights.rows)};
}

static void batch_flush(struct pass *pass, struct slab_batch *batch)
{
    if (batch->count)
        pass->device->matmul(pass->device, batch->matmuls, batch->count);
    store_return(pass->model->store);
    batch->count = 0;
}

/* Runs the batch first if it is full, or if the slab has to be waited for. */
static bool take_slab(struct pass *pass, struct slab_batch *batch, uint32_t slab, struct slab_data *data)
{
    *data = (struct slab_data){0};
    if (batch->count && batch->count < MATMUL_BATCH &&
        !store_take(pass->model->store, slab, false, data, pass->error))
        return false;
    if (data->ranges[0])
        return true;
    batch_flush(pass, batch);
    return store_take(pass->model->store, slab, true, data, pass->error);
}

bool project(struct pass *pass, struct matmul_input *input, const struct projection *projections,
             size_t count)
{
    struct slab_batch batch;
    batch.count = 0;
    for (size_t i = 0; i < count; i++) {
        const struct matrix *matrix = projections[i].matrix;
        for (uint32_t row = 0; row < matrix->rows; row += matrix->slab_rows) {
            struct slab_data data;
            if (!take_slab(pass, &batch, matrix->first_slab + row / matrix->slab_rows, &data))
                return false;
            batch_add(&batch, input, projections[i], row, data);
        }
    }
    batch_flush(pass, &batch);

    for (size_t i = 0; i < count; i++)
        pass_add_bias(pass, projections[i].output, projections[i].matrix->bias, 0);
    return true;
}

bool project_if_resident(struct pass *pass, struct matmul_input *input, const struct matrix *matrix,
                         struct rows output)
{
    struct slab_batch batch;
    batch.count = 0;
    for (uint32_t row = 0; row < matrix->rows; row += matrix->slab_rows) {
        struct slab_data data = store_peek(pass->model->store, matrix->first_slab + batch.count);
        if (!data.ranges[0] || batch.count == MATMUL_BATCH)
            return false;
        batch_add(&batch, input, (struct projection){matrix, output}, row, data);
    }
    pass->device->matmul(pass->device, batch.matmuls, batch.count);
    pass_add_bias(pass, output, matrix->bias, 0);
    return true;
}

/* The heads whose matmuls go to the device together. */
enum { HEAD_BATCH = 16 };

buffer *pass_head_workspace(struct pass *pass, uint32_t heads, uint32_t width)
{
    return pass_workspace(pass, pass->count * MIN(heads, HEAD_BATCH), width);
}

static struct rows rows_of_head(struct rows all, uint32_t heads, uint32_t head)
{
    return (struct rows){rows_range(all, head, 1).data, all.count / heads, all.width,
                         .stride = all.stride * heads};
}

/* Runs `count` heads from `first` on, at most HEAD_BATCH, whose matrices are all in `slab`. */
static void matmul_heads(struct pass *pass, const struct head_projection *p, struct weights slab,
                         uint32_t first, uint32_t count)
{
    struct matmul_input inputs[HEAD_BATCH];
    struct matmul matmuls[HEAD_BATCH];
    for (uint32_t i = 0; i < count; i++) {
        uint32_t head = first + i, row = head * (p->stack->rows / p->heads) % p->stack->slab_rows;
        struct weights weights = weights_range(slab, row + p->first, p->rows);
        struct rows input = rows_of_head(p->input, p->heads, head),
                    output = rows_of_head(p->output, p->heads, head);
        if (p->transposed) {
            struct transposed_matmul matmul = {weights, input, output};
            pass->device->matmul_transposed(pass->device, &matmul);
        } else {
            buffer *workspace = buffer_at(p->workspace, matmul_input_bytes(input.width) * pass->count * i);
            inputs[i] = (struct matmul_input){input, .workspace = workspace};
            matmuls[i] = (struct matmul){weights, &inputs[i], .output = output};
        }
    }
    if (!p->transposed)
        pass->device->matmul(pass->device, matmuls, count);
}

bool project_heads(struct pass *pass, const struct head_projection *p)
{
    const struct matrix *stack = p->stack;
    uint32_t slab_heads = stack->slab_rows / (stack->rows / p->heads);
    for (uint32_t first = 0, index = 0; first < p->heads; first += slab_heads, index++) {
        struct slab_data data;
        if (!store_take(pass->model->store, stack->first_slab + index, true, &data, pass->error))
            return false;
        struct weights slab = matrix_slab(stack, index * stack->slab_rows, data.ranges);
        uint32_t end = MIN(first + slab_heads, p->heads);
        for (uint32_t head = first; head < end; head += HEAD_BATCH)
            matmul_heads(pass, p, slab, head, MIN(end - head, HEAD_BATCH));
        store_return(pass->model->store);
    }
    return true;
}
