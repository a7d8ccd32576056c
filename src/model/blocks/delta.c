/* Gated DeltaNet: a short convolution, and then a recurrence in place of attention. */
#include "model/blocks/delta.h"

#include "model/blocks/block.h"

static uint64_t window_bytes(const struct description *d)
{
    return sizeof(float) * saturating_sub(d->delta_taps, 1) * delta_input_width(d);
}

uint64_t delta_state_bytes(const struct description *d)
{
    return window_bytes(d) + sizeof(float) * d->delta_key_size * delta_value_width(d);
}

/* The convolution's input, then a decay and a strength for each value head. */
uint32_t delta_log_width(const struct description *d)
{
    return delta_input_width(d) + 2 * d->delta_value_heads;
}

static struct rows per_head_columns(const struct description *d, struct rows inputs, uint32_t which)
{
    return rows_columns(inputs, delta_input_width(d) + which * d->delta_value_heads, d->delta_value_heads);
}

static void bind(struct binder *binder, struct layer *layer)
{
    const struct description *d = binder->description;
    struct delta_weights *w = &layer->delta;
    w->input = bind_matrix(binder, TENSOR_DELTA_INPUT, delta_input_width(d), d->width);
    w->decay = bind_matrix(binder, TENSOR_DELTA_DECAY, d->delta_value_heads, d->width);
    w->strength = bind_matrix(binder, TENSOR_DELTA_STRENGTH, d->delta_value_heads, d->width);
    w->gate = bind_matrix(binder, TENSOR_DELTA_GATE, delta_value_width(d), d->width);
    w->output = bind_matrix(binder, TENSOR_DELTA_OUTPUT, d->width, delta_value_width(d));
    w->convolution = bind_convolution(binder, TENSOR_DELTA_CONVOLUTION, delta_input_width(d), d->delta_taps);
    w->decay_bias = bind_vector(binder, TENSOR_DELTA_DECAY_BIAS, d->delta_value_heads);
    w->log_rate = bind_vector(binder, TENSOR_DELTA_LOG_RATE, d->delta_value_heads);
    w->norm = bind_vector(binder, TENSOR_DELTA_NORM, d->delta_value_size);
    w->index = binder->blueprint->recurrent_layers++;
}

struct work {
    struct rows inputs, convolved, gates;
    struct operand mixed;
};

static struct work take_scratch(struct pass *pass)
{
    const struct description *d = pass->description;
    struct work work;
    work.inputs = pass_rows(pass, pass->count, delta_log_width(d));
    work.convolved = pass_rows(pass, pass->count, delta_input_width(d));
    work.gates = pass_rows(pass, pass->count, delta_value_width(d));
    work.mixed = pass_operand(pass, pass->count, delta_value_width(d));
    return work;
}

static void measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    take_scratch(pass);
}

/* Advances the working state, or the committed one into it, over `inputs`. Works in the rows from `row` on.
 */
static void scan(const struct sequence *sequence, const struct delta_weights *w, struct rows inputs,
                 bool from_committed, const struct work *work, uint32_t row)
{
    const struct model *model = sequence->model;
    const struct description *d = model->description;
    uint64_t offset = w->index * delta_state_bytes(d);
    const buffer *from = buffer_at(from_committed ? sequence->committed : sequence->working, offset);
    buffer *to = buffer_at(sequence->working, offset);
    struct rows convolved = rows_range(work->convolved, row, inputs.count);

    model->device->convolve(
        model->device, &(struct convolution){rows_columns(inputs, 0, convolved.width), convolved,
                                             d->delta_taps, model_vector(model, w->convolution), from, to});
    model->device->recur(model->device, &(struct delta_rule){
                                            .key_heads = d->delta_key_heads,
                                            .value_heads = d->delta_value_heads,
                                            .key_size = d->delta_key_size,
                                            .value_size = d->delta_value_size,
                                            .input = convolved,
                                            .decay = per_head_columns(d, inputs, 0),
                                            .strength = per_head_columns(d, inputs, 1),
                                            .decay_bias = model_vector(model, w->decay_bias),
                                            .log_rate = model_vector(model, w->log_rate),
                                            .output = rows_range(work->mixed.rows, row, inputs.count),
                                            .from = buffer_at(from, window_bytes(d)),
                                            .to = buffer_at(to, window_bytes(d)),
                                        });
}

static struct rows log_row(const struct sequence *sequence, const struct delta_weights *w, uint32_t node)
{
    uint32_t width = delta_log_width(sequence->model->description);
    return rows_range((struct rows){sequence->log, 0, width, width}, w->index * sequence->draft_limit + node,
                      1);
}

static void replay(const struct sequence *sequence, const struct delta_weights *w, int32_t last,
                   const struct work *work, uint32_t row)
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

static bool scan_run(struct pass *pass, const struct delta_weights *w, const struct work *work,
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

static bool run(struct pass *pass, const struct layer *layer)
{
    const struct description *d = pass->description;
    const struct delta_weights *w = &layer->delta;
    struct work work = take_scratch(pass);
    struct projection inputs[] = {
        {&w->input, rows_columns(work.inputs, 0, delta_input_width(d))},
        {&w->decay, per_head_columns(d, work.inputs, 0)},
        {&w->strength, per_head_columns(d, work.inputs, 1)},
        {&w->gate, work.gates},
    };
    if (!project(pass, &pass->normed, inputs, COUNT_OF(inputs)))
        return false;
    for (uint32_t i = 0; i < pass->run_count; i++)
        if (!scan_run(pass, w, &work, &pass->runs[i]))
            return false;

    struct rows heads = rows_split(work.mixed.rows, d->delta_value_size);
    pass_normalize(pass, heads, heads, w->norm);
    pass->device->gate(pass->device, work.mixed.rows, work.gates, work.mixed.rows, ACTIVATION_SILU);
    return project(pass, &work.mixed, &(struct projection){&w->output, pass->update}, 1);
}

const struct block delta_block = {.bind = bind, .measure = measure, .run = run};

bool delta_replay(struct sequence *sequence, int32_t last, sl_error *error)
{
    if (!has_log(sequence, last, error))
        return false;
    struct model *model = sequence->model;
    struct pass pass = {model->blueprint, model->description, .count = 1};
    take_scratch(&pass);
    if (!model_fit_scratch(model, MAX(pass.device_scratch.peak, model->device_scratch.size),
                           MAX(model->host_scratch.size, 1), error))
        return false;
    pass.device_scratch = model->device_scratch;
    struct work work = take_scratch(&pass);
    for (uint32_t i = 0; i < model->description->layer_count; i++)
        if (model->blueprint->layers[i].is.blocks[MIXER] == BLOCK_DELTA)
            replay(sequence, &model->blueprint->layers[i].delta, last, &work, 0);
    return true;
}
