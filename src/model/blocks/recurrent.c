#include "model/blocks/recurrent.h"

static uint64_t conv_state_bytes(const struct layer *layer)
{
    return sizeof(float) * (layer->config->recurrent.conv_kernel - 1) * layer->recurrent.conv_width;
}

void recurrent_bind(struct binder *binder, struct layer *layer)
{
    const struct recurrent_config *cfg = &layer->config->recurrent;
    const struct ssm_shape *ssm = &cfg->ssm;
    struct recurrent_weights *w = &layer->recurrent;
    w->output_width = ssm->value_heads ? ssm->value_heads * ssm->value_dim : binder->config->hidden_size;
    w->conv_width = 2 * ssm->key_heads * ssm->key_dim + w->output_width;
    w->input_width = w->conv_width + (ssm->rule == SSM_GATED_DELTA ? 2 : 1) * ssm->value_heads;

    w->convolution = bind_convolution(binder, TENSOR_RECURRENT_CONVOLUTION, w->conv_width, cfg->conv_kernel);
    if (cfg->conv_bias)
        w->convolution_bias = bind_biases(binder, TENSOR_RECURRENT_CONVOLUTION, 1, w->conv_width, 1);

    uint64_t ssm_floats = (uint64_t)ssm->key_dim * w->output_width;
    struct kv_layout *kv = &binder->layout->kv;
    w->state_offset = kv->state_bytes;
    w->log_offset = kv->log_row_bytes;
    kv->state_bytes += conv_state_bytes(layer) + sizeof(float) * ssm_floats;
    kv->log_row_bytes += sizeof(float) * w->input_width;
    binder->layout->work.state += (double)(binder->uses * ssm_floats);
}

struct rows recurrent_decays(const struct layer *layer, struct rows inputs)
{
    return rows_columns(inputs, layer->recurrent.conv_width, layer->config->recurrent.ssm.value_heads);
}

/* Mamba has no betas. For it these are the decays again, and its scan never reads them. */
struct rows recurrent_betas(const struct layer *layer, struct rows inputs)
{
    uint32_t heads = layer->config->recurrent.ssm.value_heads;
    return rows_columns(inputs, layer->recurrent.input_width - heads, heads);
}

struct recurrent_scratch recurrent_take_scratch(struct pass *pass, const struct layer *layer)
{
    const struct recurrent_weights *w = &layer->recurrent;
    bool scans = layer->config->recurrent.ssm.value_heads != 0;
    struct recurrent_scratch s;
    s.inputs = pass_rows(pass, pass->count, w->input_width);
    s.gates = pass_rows(pass, pass->count, w->output_width);
    s.outputs = pass_input(pass, pass->count, w->output_width);
    s.convolved = scans ? pass_rows(pass, pass->count, w->conv_width) : s.outputs.rows;
    return s;
}

void recurrent_measure(struct pass *pass, const struct layer *layer)
{
    recurrent_take_scratch(pass, layer);
}

/* One layer's recurrence for one sequence. It writes to the scratch's rows from `row` on. */
struct recurrence {
    const struct model *model;
    const struct layer *layer;
    const struct sequence *sequence;
    const struct recurrent_scratch *scratch;
    uint32_t row;
};

/* Runs the recurrence over `inputs`, from the committed state or the working one, into the working one. */
static void advance(const struct recurrence *r, struct rows inputs, bool from_committed)
{
    const struct recurrent_config *cfg = &r->layer->config->recurrent;
    const struct recurrent_weights *w = &r->layer->recurrent;
    struct device *device = r->model->device;
    struct conv1d conv = {
        .input = rows_columns(inputs, 0, w->conv_width),
        .output = rows_range(r->scratch->convolved, r->row, inputs.count),
        .kernel_size = cfg->conv_kernel,
        .weights = model_vector(r->model, w->convolution),
        .bias = model_vector(r->model, w->convolution_bias),
        .then_silu = cfg->ssm.value_heads != 0,
        .from = buffer_at(from_committed ? r->sequence->committed : r->sequence->working, w->state_offset),
        .to = buffer_at(r->sequence->working, w->state_offset),
    };
    device->conv1d(device, &conv);
    if (!cfg->ssm.value_heads)
        return;

    /* DeltaNet's columns are queries, keys, values. Mamba's are values (x), keys (B), queries (C). */
    uint32_t keys = cfg->ssm.key_heads * cfg->ssm.key_dim, values = w->output_width;
    bool delta = cfg->ssm.rule == SSM_GATED_DELTA;
    struct ssm_scan scan = {
        .shape = cfg->ssm,
        .queries = rows_columns(conv.output, delta ? 0 : values + keys, keys),
        .keys = rows_columns(conv.output, delta ? keys : values, keys),
        .values = rows_columns(conv.output, delta ? 2 * keys : 0, values),
        .decay = recurrent_decays(r->layer, inputs),
        .beta = recurrent_betas(r->layer, inputs),
        .decay_bias = model_vector(r->model, w->decay_bias),
        .rates = model_vector(r->model, w->rates),
        .skips = model_vector(r->model, w->skips),
        .output = rows_range(r->scratch->outputs.rows, r->row, inputs.count),
        .from = buffer_at(conv.from, conv_state_bytes(r->layer)),
        .to = buffer_at(conv.to, conv_state_bytes(r->layer)),
    };
    device->ssm_scan(device, &scan);
}

/* The logged inputs of one tentative row. A layer's part of the log is [draft_limit, input_width]. */
static struct rows logged_inputs(const struct recurrence *r, uint32_t tentative)
{
    const struct recurrent_weights *w = &r->layer->recurrent;
    struct rows log = {buffer_at(r->sequence->log, w->log_offset * r->sequence->draft_limit),
                       .width = w->input_width, .stride = w->input_width};
    return rows_range(log, tentative, 1);
}

static void replay(const struct recurrence *r, int32_t last)
{
    uint32_t path[DRAFT_LIMIT];
    sequence_path(r->sequence, last, 0, path);
    for (uint32_t i = 0; i < sequence_depth(r->sequence, last); i++)
        advance(r, logged_inputs(r, path[i]), i == 0);
}

static bool check_logged(const struct sequence *sequence, int32_t last, sl_error *error)
{
    return last < (int64_t)sequence->draft_limit ||
           FAIL(error, SL_ERROR_ARGUMENT,
                "a failed pass lost the state after row %d; commit none and start again", last);
}

bool recurrent_scan(struct pass *pass, const struct layer *layer, const struct recurrent_scratch *s)
{
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++) {
        struct recurrence r = {pass->model, layer, run->sequence, .scratch = s, .row = run->row};
        struct rows inputs = rows_range(s->inputs, run->row, run->count);
        uint64_t logged = MIN(run->count, saturating_sub(run->sequence->draft_limit, (uint64_t)run->first));
        if (logged)
            pass->device->copy(pass->device, logged_inputs(&r, (uint32_t)run->first).data, inputs.data,
                               sizeof(float) * logged * inputs.width);
        if (run->parent != run->working_after) {
            if (!check_logged(run->sequence, run->parent, pass->error))
                return false;
            replay(&r, run->parent);
        }
        advance(&r, inputs, run->parent == COMMITTED);
    }
    return true;
}

bool recurrent_replay(struct model *model, struct sequence *sequence, int32_t last, sl_error *error)
{
    if (!check_logged(sequence, last, error))
        return false;
    const struct layer *layers = model->layout->layers, *end = layers + model->config->layer_count;
    struct pass pass = {.count = 1};
    for (const struct layer *layer = layers; layer < end; layer++) {
        pass.device_scratch.used = 0;
        if (layer_recurs(layer->config))
            recurrent_measure(&pass, layer);
    }
    if (!model_fit_scratch(model, MAX(pass.device_scratch.peak, model->device_scratch.size),
                           MAX(model->host_scratch.size, 1), error))
        return false;
    for (const struct layer *layer = layers; layer < end; layer++) {
        if (!layer_recurs(layer->config))
            continue;
        pass.device_scratch = model->device_scratch;
        struct recurrent_scratch s = recurrent_take_scratch(&pass, layer);
        replay(&(struct recurrence){model, layer, sequence, .scratch = &s}, last);
    }
    return true;
}
