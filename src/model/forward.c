/* The forward pass of every family:
 *
 *     hidden = embed(tokens)                             [rows, hidden_size]
 *     for each layer:
 *         hidden += mixer(RMSNorm(hidden))               attention, MLA or a recurrence
 *         hidden += feed_forward(RMSNorm(hidden))        an MLP or MoE
 *     logits = RMSNorm(hidden) @ output^T                [rows that want logits, vocab_size]
 *
 * run_model is that loop. A layer's config says which blocks it has. A model with several residual streams
 * reads and writes `hidden` in other ways: see struct residual. */
#include "kv/aux_hidden.h"
#include "model/blocks/attention/attention.h"
#include "model/blocks/recurrence.h"
#include "model/rope.h"

/* Scratch */

/* The arrays that last for the whole pass. */
static void take_pass_scratch(struct pass *pass)
{
    const struct model_config *cfg = pass->config;
    pass->hidden = pass_rows(pass, pass->count, streams_width(cfg));
    pass->stream_weights = pass_rows(
        pass, pass->count, cfg->residual.kind == RESIDUAL_ADDITIVE ? 0 : stream_weight_count(&cfg->residual));
    pass->ngram_embeddings = pass_rows(pass, pass->count, pass->layout->ngram_width);
    pass->selected = pass_rows(pass, pass->count, pass->layout->selected_width);
    pass->candidates = pass_rows(pass, pass->count, pass->layout->candidate_width);
    pass->tokens = pass_host(pass, pass->count, sizeof *pass->tokens);
    pass->update = pass_rows(pass, pass->count, cfg->hidden_size);
    pass->normed = pass_input(pass, pass->count, cfg->hidden_size);
    pass->per_layer_inputs = pass_rows(pass, pass->count, cfg->layer_count * cfg->per_layer_embed_size);
    for (unsigned rope = 0; rope < pass->layout->rope_count; rope++)
        pass->rope_cos_sin[rope] = pass_rows(pass, pass->count, rope_width(pass->layout->ropes[rope].rope));
}

static struct rows take_logits(struct pass *pass, uint32_t count, float **host_row)
{
    *host_row = pass_host(pass, pass->layout->vocab_size, sizeof **host_row);
    return pass_rows(pass, count, pass->layout->vocab_size);
}

/* Scratch is sized by taking it with no memory behind it, so the size cannot drift from the use. */
struct pass forward_measure(const struct model_layout *layout, uint32_t rows, uint32_t logit_rows)
{
    struct pass pass = {layout, &layout->config, .count = rows};
    take_pass_scratch(&pass);
    struct scratch_mark mark = pass_mark(&pass);
    for (uint32_t i = 0; i < layout->config.layer_count; i++) {
        const struct layer *layer = &layout->layers[i];
        const struct sublayer *sublayers[] = {&layer->ngram_step, &layer->sublayers[MIXER],
                                              &layer->sublayers[FEED_FORWARD], &layer->per_layer_step};
        for (size_t k = 0; k < COUNT_OF(sublayers); k++) {
            if (!sublayers[k]->block)
                continue;
            if (sublayers[k]->residual->measure)
                sublayers[k]->residual->measure(&pass);
            pass_rewind(&pass, mark);
            sublayers[k]->block->measure(&pass, layer);
            pass_rewind(&pass, mark);
        }
    }
    float *host_row;
    take_logits(&pass, MAX(logit_rows, 1), &host_row);
    return pass;
}

uint64_t forward_bytes(const struct model_layout *layout, uint32_t rows, uint32_t logit_rows)
{
    struct pass pass = forward_measure(layout, rows, logit_rows);
    return ledger_cost(pass.device_scratch.peak) + ledger_cost(pass.host_scratch.peak);
}

uint64_t forward_host_bytes(const struct model_layout *layout, uint32_t rows)
{
    return ledger_cost(forward_measure(layout, rows, 1).host_scratch.peak + moe_mailbox_bytes(layout, rows));
}

static void write_rope_table(struct pass *pass, unsigned index)
{
    const struct rope_table *table = &pass->layout->ropes[index];
    const struct rope *rope = table->rope;
    float lines[16 * HEAD_DIM_LIMIT];
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
        for (uint32_t done = 0, count; done < run->count; done += count) {
            count = MIN(run->count - done, COUNT_OF(lines) / rope->dims);
            for (uint32_t i = 0; i < count; i++) {
                float *cos_sin = lines + (size_t)i * rope->dims;
                uint32_t position = (uint32_t)saturating_sub(run_position(run) + done + i, table->lag);
                rope_cos_sin(rope, pass->model->frequencies[index], position, cos_sin);
                for (uint32_t sine = rope->dims / 2; table->inverse && sine < rope->dims; sine++)
                    cos_sin[sine] = -cos_sin[sine];
            }
            pass->device->write(pass->device, rows_range(pass->rope_cos_sin[index], run->row + done, 1).data,
                                lines, sizeof *lines * count * rope->dims);
        }
}

void forward_prepare(struct pass *pass)
{
    take_pass_scratch(pass);
    for (unsigned rope = 0; rope < pass->layout->rope_count; rope++)
        if (pass->rope_cos_sin[rope].width)
            write_rope_table(pass, rope);
}

/* Layers */

bool forward_read(struct pass *pass, const struct sublayer *sublayer)
{
    struct scratch_mark mark = pass_mark(pass);
    bool ok = !sublayer->residual->read || sublayer->residual->read(pass, sublayer);
    pass_rewind(pass, mark);
    return ok;
}

bool forward_block(struct pass *pass, const struct layer *layer, const struct sublayer *sublayer,
                   const struct block *block)
{
    struct scratch_mark mark = pass_mark(pass);
    if (!block->run(pass, layer))
        return false;
    pass_rewind(pass, mark);
    if (sublayer->residual->write)
        sublayer->residual->write(pass, sublayer);
    return true;
}

static bool run_sublayer(struct pass *pass, const struct layer *layer, const struct sublayer *sublayer)
{
    return !sublayer->block ||
           (forward_read(pass, sublayer) && forward_block(pass, layer, sublayer, sublayer->block));
}

/* Lets the next feed-forward block start its reads, which then overlap this layer's mixer. */
static void prefetch_feed_forward(struct pass *pass, const struct layer *layer)
{
    const struct layer *next = layout_next_feed_forward(pass->layout, layer);
    if (!layer->sublayers[MIXER].block || !next || !next->sublayers[FEED_FORWARD].block->prefetch)
        return;
    struct scratch_mark mark = pass_mark(pass);
    next->sublayers[FEED_FORWARD].block->prefetch(pass, next);
    pass_rewind(pass, mark);
}

static void move_row(struct pass *pass, struct rows rows, uint32_t to, uint32_t from)
{
    if (to != from && rows.width)
        pass->device->copy(pass->device, rows_range(rows, to, 1).data, rows_range(rows, from, 1).data,
                           sizeof(float) * rows.width);
}

/* Shrinks the pass to the rows that want logits. */
static void keep_logit_rows(struct pass *pass, const struct row *rows)
{
    struct rows *arrays[] = {&pass->hidden, &pass->normed.rows, &pass->per_layer_inputs,
                             &pass->stream_weights};
    uint32_t kept = 0;
    for (uint32_t row = 0; row < pass->count; row++) {
        if (!rows[row].wants_logits)
            continue;
        for (size_t i = 0; i < COUNT_OF(arrays); i++)
            move_row(pass, *arrays[i], kept, row);
        pass->tokens[kept++] = pass->tokens[row];
    }
    pass->count = pass->update.count = kept;
    for (size_t i = 0; i < COUNT_OF(arrays); i++)
        arrays[i]->count = kept;
}

/* Only a mixer looks at other rows. So with `is_last`, the rows that want no logits stop after it. */
static bool run_layer(struct pass *pass, const struct layer *layer, const struct row *rows, bool is_last)
{
    if (!run_sublayer(pass, layer, &layer->ngram_step))
        return false;
    if (!is_last || pass->count == 1)
        prefetch_feed_forward(pass, layer);
    if (!run_sublayer(pass, layer, &layer->sublayers[MIXER]))
        return false;
    if (is_last)
        keep_logit_rows(pass, rows);
    if (!pass->count)
        return true;
    if (!run_sublayer(pass, layer, &layer->sublayers[FEED_FORWARD]) ||
        !run_sublayer(pass, layer, &layer->per_layer_step))
        return false;
    if (layer->scale.length)
        pass->device->scale_by(pass->device, pass->hidden, model_vector(pass->model, layer->scale));
    if (layer->loop_norm.length)
        pass_rms_norm(pass, pass->hidden, pass->hidden, layer->loop_norm);
    return true;
}

/* Saves the hidden states after `depth` layers in their sequences, if a trained head reads those. */
static void save_aux_hidden(struct pass *pass, uint32_t depth, struct rows hidden)
{
    const struct aux_layers *aux = &pass->layout->aux_layers;
    for (uint32_t index = 0; index < aux->count; index++) {
        if (aux->depths[index] != depth)
            continue;
        if (!aux->streams && hidden.width > pass->update.width) {
            streams_mean(pass, pass->update, hidden);
            hidden = pass->update;
        }
        for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
            for (uint32_t i = 0; i < run->count && run->sequence->aux.on; i++)
                aux_hidden_write(run->sequence, (uint32_t)run->first + i, index,
                                 rows_range(hidden, run->row + i, 1));
    }
}

/* Whether a trained head reads the hidden states after the final norm, which every row must then reach. */
static bool saves_final_hidden(const struct pass *pass)
{
    const struct aux_layers *aux = &pass->layout->aux_layers;
    bool head_reads = false, sequence_keeps = false;
    for (uint32_t index = 0; index < aux->count; index++)
        head_reads |= aux->depths[index] == pass->config->layer_count;
    for (uint32_t run = 0; run < pass->run_count; run++)
        sequence_keeps |= pass->runs[run].sequence->aux.on;
    return head_reads && sequence_keeps;
}

static bool compute_logits(struct pass *pass)
{
    struct rows logits = take_logits(pass, pass->count, &pass->model->host_logits);
    if (!project_one(pass, &pass->normed, &pass->layout->output, logits))
        return false;
    if (pass->config->logit_scale != 1)
        pass->device->scale(pass->device, logits, pass->config->logit_scale);
    if (pass->config->logit_softcap)
        pass->device->softcap(pass->device, logits, pass->config->logit_softcap);
    pass->model->logits = logits;
    return true;
}

static bool run_model(struct pass *pass, const struct row *rows, const struct layer_callback *on_layer)
{
    uint32_t layer_count = pass->config->layer_count;
    bool saves_final = saves_final_hidden(pass);
    forward_prepare(pass);
    for (uint32_t i = 0; i < pass->count; i++)
        pass->tokens[i] = rows[i].token;
    if (!embed(pass, rows))
        return false;
    for (uint32_t i = 0; i < layer_count; i++) {
        if (on_layer && !on_layer->proceed(on_layer->context, i, pass->error))
            return false;
        save_aux_hidden(pass, i, pass->hidden);
        if (!run_layer(pass, &pass->layout->layers[i], rows, i + 1 == layer_count && !saves_final))
            return false;
    }
    if (pass->count && !forward_read(pass, &pass->layout->final))
        return false;
    if (saves_final) {
        save_aux_hidden(pass, layer_count,
                        pass->layout->aux_layers.unnormed ? pass->hidden : pass->normed.rows);
        keep_logit_rows(pass, rows);
    }
    return !pass->count || compute_logits(pass);
}

bool forward_check_token(const struct model_layout *layout, sl_token token, sl_error *error)
{
    return (token >= 0 && (uint32_t)token < layout->vocab_size) ||
           FAIL(error, SL_ERROR_FORMAT,
                "token %d is beyond the model's %u embeddings; use the tokenizer that came with it", token,
                layout->vocab_size);
}

static bool run_pass(struct model *model, const struct row *rows, uint32_t count, bool host_waits,
                     const struct layer_callback *on_layer, sl_error *error)
{
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!forward_check_token(model->layout, rows[i].token, error))
            return false;
        logit_rows += rows[i].wants_logits;
    }

    /* Scratch is fitted first, since what it gives back may be the room that the sequences need to grow. */
    struct pass needs = forward_measure(model->layout, count, logit_rows);
    bool shares = model->cpu && !loader_fits_all(store_experts(model->store));
    uint64_t mailbox_bytes = shares ? moe_mailbox_bytes(model->layout, count) : 0;
    struct runs runs = {0};
    bool ok =
        model_fit_scratch(model, needs.device_scratch.peak, needs.host_scratch.peak + mailbox_bytes, error) &&
        runs_add(&runs, rows, count, error);
    if (ok && count) {
        struct pass pass = {
            .layout = model->layout,
            .config = model->config,
            .model = model,
            .device = model->device,
            .error = error,
            .device_scratch = model->device_scratch,
            .host_scratch = model->host_scratch,
            .count = count,
            .runs = runs.items,
            .run_count = (uint32_t)runs.count,
            .host_waits = host_waits,
        };
        pass.mailbox = shares ? pass_host(&pass, mailbox_bytes, 1) : NULL;
        store_begin_pass(model->store);
        ok = run_model(&pass, rows, on_layer);
        moe_finish_cpu(&pass);
        store_end_pass(model->store);
        ok = model->device->check(model->device, error) && ok;
    }
    if (!ok || model->device->gave_up)
        runs_undo(&runs);
    runs_free(&runs);
    return ok;
}

bool forward(struct model *model, const struct row *rows, uint32_t count,
             const struct layer_callback *on_layer, sl_error *error)
{
    bool ok = run_pass(model, rows, count, false, on_layer, error), again = ok && model->device->gave_up;
    model->device->gave_up = false;
    return again ? run_pass(model, rows, count, true, on_layer, error) : ok;
}

/* After the pass */

const float *forward_logits(struct model *model, uint32_t index)
{
    if (!model->device->caps.own_memory)
        return row_at(model->logits, index);
    pass_read(&(struct pass){.device = model->device}, model->host_logits,
              rows_range(model->logits, index, 1));
    return model->host_logits;
}

struct shortlist forward_shortlist(struct model *model, uint32_t index, uint32_t wanted)
{
    struct device *device = model->device;
    struct rows row = rows_range(model->logits, index, 1);
    if (device->top_k && wanted && wanted <= TOP_K_LIMIT) {
        uint32_t count = device->top_k(device, row, wanted, model->top_tokens, model->host_logits);
        if (count)
            return (struct shortlist){model->host_logits, model->top_tokens, count};
    }
    return (struct shortlist){forward_logits(model, index), NULL, row.width};
}

/* Moves the keys, values and hidden states of a tree's path from their slots to their positions. A row's slot
 * is never below its position, so moving from the root down overwrites nothing that is still needed. */
static void compact_path(struct model *model, const struct sequence *sequence, int32_t last)
{
    uint32_t slots[DRAFT_LIMIT] = {0};
    sequence_path(sequence, last, sequence->length, slots);
    const struct layer *layers = model->layout->layers;
    for (uint32_t i = 0; i < sequence_depth(sequence, last); i++) {
        uint32_t position = sequence->length + i;
        if (slots[i] == position)
            continue;
        for (const struct layer *layer = layers; layer < layers + model->config->layer_count; layer++)
            if (layer_attends(layer->config))
                attention_move_slot(model->device, layer, sequence, position, slots[i]);
        if (sequence->aux.on)
            aux_hidden_move(sequence, position, slots[i]);
    }
}

bool forward_commit(struct model *model, struct sequence *sequence, int32_t last, sl_error *error)
{
    int64_t count = (int64_t)sequence->tentative.count;
    bool partial = last != COMMITTED && last != count - 1;
    if (last < COMMITTED || last >= count || (partial && count > sequence->draft_limit))
        return FAIL(error, SL_ERROR_ARGUMENT, "row %d of this sequence cannot be committed", last);
    bool needs_replay = sequence->working && last != COMMITTED && last != sequence->working_after;
    if (needs_replay && !recurrences_replay(model, sequence, last, error))
        return false;
    if (sequence_path_branches(sequence, last))
        compact_path(model, sequence, last);
    sequence_advance(sequence, last);
    return true;
}
