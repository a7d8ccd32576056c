#include "model/blocks/recurrent.h"

uint32_t recurrent_value_width(const struct description *d)
{
    return d->memory.value_heads ? d->memory.value_heads * d->memory.value_size : d->width;
}

uint32_t recurrent_width(const struct description *d)
{
    return 2 * d->memory.key_heads * d->memory.key_size + recurrent_value_width(d);
}

uint32_t recurrent_log_width(const struct description *d)
{
    return recurrent_width(d) + (d->memory.rule == RULE_DELTA ? 2 : 1) * d->memory.value_heads;
}

static uint64_t window_bytes(const struct description *d)
{
    return sizeof(float) * saturating_sub(d->taps, 1) * recurrent_width(d);
}

uint64_t recurrent_state_bytes(const struct description *d)
{
    return window_bytes(d) + sizeof(float) * d->memory.key_size * recurrent_value_width(d);
}

struct rows recurrent_head_columns(const struct description *d, struct rows inputs, bool strengths)
{
    return rows_columns(inputs, recurrent_width(d) + strengths * d->memory.value_heads,
                        d->memory.value_heads);
}

void recurrent_bind(struct binder *binder, struct recurrent_weights *w)
{
    const struct description *d = binder->description;
    w->convolution = bind_convolution(binder, TENSOR_RECURRENT_CONVOLUTION, recurrent_width(d), d->taps);
    if (d->convolution_bias)
        w->convolution_bias = bind_biases(binder, TENSOR_RECURRENT_CONVOLUTION, 1, recurrent_width(d), 1);
    w->index = binder->blueprint->recurrent_layers++;
}

struct recurrent_work recurrent_scratch(struct pass *pass)
{
    const struct description *d = pass->description;
    struct recurrent_work work;
    work.inputs = pass_rows(pass, pass->count, recurrent_log_width(d));
    work.gates = pass_rows(pass, pass->count, recurrent_value_width(d));
    work.outputs = pass_operand(pass, pass->count, recurrent_value_width(d));
    work.convolved =
        d->memory.value_heads ? pass_rows(pass, pass->count, recurrent_width(d)) : work.outputs.rows;
    return work;
}

void recurrent_measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    recurrent_scratch(pass);
}

/* The delta rule's columns are queries, keys and values, and Mamba's are the other way round. */
static struct recurrence memory_of(const struct model *model, const struct recurrent_weights *w,
                                   struct rows inputs, struct rows convolved)
{
    const struct description *d = model->description;
    uint32_t keys = d->memory.key_heads * d->memory.key_size, values = recurrent_value_width(d);
    bool delta = d->memory.rule == RULE_DELTA;
    return (struct recurrence){
        .shape = d->memory,
        .queries = rows_columns(convolved, delta ? 0 : values + keys, keys),
        .keys = rows_columns(convolved, delta ? keys : values, keys),
        .values = rows_columns(convolved, delta ? 2 * keys : 0, values),
        .decay = recurrent_head_columns(d, inputs, false),
        .strength = recurrent_head_columns(d, inputs, delta),
        .decay_bias = model_vector(model, w->decay_bias),
        .rates = model_vector(model, w->rates),
        .skips = model_vector(model, w->skips),
    };
}

/* Advances the working state, or the committed one into it, over `inputs`. Works in the rows from `row` on.
 */
static void scan(const struct sequence *sequence, const struct recurrent_weights *w, struct rows inputs,
                 bool from_committed, const struct recurrent_work *work, uint32_t row)
{
    const struct model *model = sequence->model;
    const struct description *d = model->description;
    uint64_t offset = w->index * recurrent_state_bytes(d);
    struct convolution convolution = {
        .input = rows_columns(inputs, 0, recurrent_width(d)),
        .output = rows_range(work->convolved, row, inputs.count),
        .taps = d->taps,
        .weights = model_vector(model, w->convolution),
        .bias = d->convolution_bias ? model_vector(model, w->convolution_bias) : NULL,
        .then_silu = d->memory.value_heads != 0,
        .from = buffer_at(from_committed ? sequence->committed : sequence->working, offset),
        .to = buffer_at(sequence->working, offset),
    };
    model->device->convolve(model->device, &convolution);
    if (!d->memory.value_heads)
        return;
    struct recurrence memory = memory_of(model, w, inputs, convolution.output);
    memory.output = rows_range(work->outputs.rows, row, inputs.count);
    memory.from = buffer_at(convolution.from, window_bytes(d));
    memory.to = buffer_at(convolution.to, window_bytes(d));
    model->device->recur(model->device, &memory);
}

static struct rows log_row(const struct sequence *sequence, const struct recurrent_weights *w, uint32_t node)
{
    uint32_t width = recurrent_log_width(sequence->model->description);
    return rows_range((struct rows){sequence->log, 0, width, width}, w->index * sequence->draft_limit + node,
                      1);
}

static void replay(const struct sequence *sequence, const struct recurrent_weights *w, int32_t last,
                   const struct recurrent_work *work, uint32_t row)
{
    uint32_t path[DRAFT_LIMIT];
    sequence_path(sequence, last, 0, path);
    for (uint32_t i = 0; i < sequence_depth(sequence, last); i++)
        scan(sequence, w, log_row(sequence, w, path[i]), i == 0, work, row);
}

static bool has_log(const struct sequence *sequence, int32_t last, sl_error *error)
{
    return last < (int64_t)sequence->draft_limit ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "a failed pass lost the state after row %d; commit none and start again", last);
}

static bool scan_run(struct pass *pass, const struct recurrent_weights *w, const struct recurrent_work *work,
                     const struct run *run)
{
    const struct sequence *sequence = run->sequence;
    struct rows inputs = rows_range(work->inputs, run->row, run->count);
    uint64_t logged = MIN(run->count, saturating_sub(sequence->draft_limit, (uint64_t)run->node));
    if (logged)
        pass->device->copy(pass->device, log_row(sequence, w, (uint32_t)run->node).data, inputs.data,
                           sizeof(float) * logged * inputs.width);
    if (run->parent != run->working_after) {
        if (!has_log(sequence, run->parent, pass->error))
            return false;
        replay(sequence, w, run->parent, work, run->row);
    }
    scan(sequence, w, inputs, run->parent == COMMITTED, work, run->row);
    return true;
}

bool recurrent_scan(struct pass *pass, const struct recurrent_weights *w, const struct recurrent_work *work)
{
    for (uint32_t i = 0; i < pass->run_count; i++)
        if (!scan_run(pass, w, work, &pass->runs[i]))
            return false;
    return true;
}

bool recurrent_replay(struct sequence *sequence, int32_t last, sl_error *error)
{
    if (!has_log(sequence, last, error))
        return false;
    struct model *model = sequence->model;
    struct pass pass = {model->blueprint, model->description, .count = 1};
    recurrent_scratch(&pass);
    if (!model_fit_scratch(model, MAX(pass.device_scratch.peak, model->device_scratch.size),
                           MAX(model->host_scratch.size, 1), error))
        return false;
    pass.device_scratch = model->device_scratch;
    struct recurrent_work work = recurrent_scratch(&pass);
    for (uint32_t i = 0; i < model->description->layer_count; i++)
        if (layer_recurs(model->blueprint->layers[i].is))
            replay(sequence, &model->blueprint->layers[i].recurrent, last, &work, 0);
    return true;
}
