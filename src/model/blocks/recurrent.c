#include "model/blocks/recurrent.h"

uint32_t recurrent_value_width(const struct model_config *cfg)
{
    return cfg->ssm.value_heads ? cfg->ssm.value_heads * cfg->ssm.value_dim : cfg->hidden_size;
}

uint32_t recurrent_width(const struct model_config *cfg)
{
    return 2 * cfg->ssm.key_heads * cfg->ssm.key_dim + recurrent_value_width(cfg);
}

uint32_t recurrent_log_width(const struct model_config *cfg)
{
    return recurrent_width(cfg) + (cfg->ssm.rule == SSM_GATED_DELTA ? 2 : 1) * cfg->ssm.value_heads;
}

static uint64_t window_bytes(const struct model_config *cfg)
{
    return sizeof(float) * saturating_sub(cfg->conv_kernel, 1) * recurrent_width(cfg);
}

uint64_t recurrent_state_bytes(const struct model_config *cfg)
{
    return window_bytes(cfg) + sizeof(float) * cfg->ssm.key_dim * recurrent_value_width(cfg);
}

struct rows recurrent_head_columns(const struct model_config *cfg, struct rows inputs, bool betas)
{
    return rows_columns(inputs, recurrent_width(cfg) + betas * cfg->ssm.value_heads, cfg->ssm.value_heads);
}

void recurrent_bind(struct binder *binder, struct recurrent_weights *w)
{
    const struct model_config *cfg = binder->config;
    w->convolution =
        bind_convolution(binder, TENSOR_RECURRENT_CONVOLUTION, recurrent_width(cfg), cfg->conv_kernel);
    if (cfg->convolution_bias)
        w->convolution_bias = bind_biases(binder, TENSOR_RECURRENT_CONVOLUTION, 1, recurrent_width(cfg), 1);
    w->index = binder->layout->recurrent_layers++;
}

struct recurrent_work recurrent_scratch(struct pass *pass)
{
    const struct model_config *cfg = pass->config;
    struct recurrent_work work;
    work.inputs = pass_rows(pass, pass->count, recurrent_log_width(cfg));
    work.gates = pass_rows(pass, pass->count, recurrent_value_width(cfg));
    work.outputs = pass_operand(pass, pass->count, recurrent_value_width(cfg));
    work.convolved =
        cfg->ssm.value_heads ? pass_rows(pass, pass->count, recurrent_width(cfg)) : work.outputs.rows;
    return work;
}

void recurrent_measure(struct pass *pass, const struct layer *layer)
{
    (void)layer;
    recurrent_scratch(pass);
}

/* The delta rule's columns are queries, keys and values, and Mamba's are the other way round. */
static struct ssm_scan memory_of(const struct model *model, const struct recurrent_weights *w,
                                 struct rows inputs, struct rows convolved)
{
    const struct model_config *cfg = model->config;
    uint32_t keys = cfg->ssm.key_heads * cfg->ssm.key_dim, values = recurrent_value_width(cfg);
    bool delta = cfg->ssm.rule == SSM_GATED_DELTA;
    return (struct ssm_scan){
        .shape = cfg->ssm,
        .queries = rows_columns(convolved, delta ? 0 : values + keys, keys),
        .keys = rows_columns(convolved, delta ? keys : values, keys),
        .values = rows_columns(convolved, delta ? 2 * keys : 0, values),
        .decay = recurrent_head_columns(cfg, inputs, false),
        .beta = recurrent_head_columns(cfg, inputs, delta),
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
    const struct model_config *cfg = model->config;
    uint64_t offset = w->index * recurrent_state_bytes(cfg);
    struct conv1d conv = {
        .input = rows_columns(inputs, 0, recurrent_width(cfg)),
        .output = rows_range(work->convolved, row, inputs.count),
        .kernel_size = cfg->conv_kernel,
        .weights = model_vector(model, w->convolution),
        .bias = cfg->convolution_bias ? model_vector(model, w->convolution_bias) : NULL,
        .then_silu = cfg->ssm.value_heads != 0,
        .from = buffer_at(from_committed ? sequence->committed : sequence->working, offset),
        .to = buffer_at(sequence->working, offset),
    };
    model->device->conv1d(model->device, &conv);
    if (!cfg->ssm.value_heads)
        return;
    struct ssm_scan memory = memory_of(model, w, inputs, conv.output);
    memory.output = rows_range(work->outputs.rows, row, inputs.count);
    memory.from = buffer_at(conv.from, window_bytes(cfg));
    memory.to = buffer_at(conv.to, window_bytes(cfg));
    model->device->ssm_scan(model->device, &memory);
}

static struct rows log_row(const struct sequence *sequence, const struct recurrent_weights *w, uint32_t node)
{
    uint32_t width = recurrent_log_width(sequence->model->config);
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
    struct pass pass = {model->layout, model->config, .count = 1};
    recurrent_scratch(&pass);
    if (!model_fit_scratch(model, MAX(pass.device_scratch.peak, model->device_scratch.size),
                           MAX(model->host_scratch.size, 1), error))
        return false;
    pass.device_scratch = model->device_scratch;
    struct recurrent_work work = recurrent_scratch(&pass);
    for (uint32_t i = 0; i < model->config->layer_count; i++)
        if (layer_recurs(model->layout->layers[i].config))
            replay(sequence, &model->layout->layers[i].recurrent, last, &work, 0);
    return true;
}
