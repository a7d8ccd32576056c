#include "kv/aux_hidden.h"
#include "model/blocks/per_layer_embed.h"
#include "model/blocks/recurrent.h"
#include "model/rope.h"
#include "model/steps.h"

#include <stdlib.h>

/* What lasts for the whole pass. */
static void take_scratch(struct pass *pass)
{
    const struct model_config *cfg = pass->config;
    pass->hidden = pass_rows(pass, pass->count, cfg->hidden_size);
    pass->update = pass_rows(pass, pass->count, cfg->hidden_size);
    pass->normed = pass_operand(pass, pass->count, cfg->hidden_size);
    pass->per_layer_inputs = pass_rows(pass, pass->count, cfg->layer_count * cfg->per_layer_embed_size);
    for (unsigned rope = 0; rope < pass->layout->rope_count; rope++)
        pass->rope_cos_sin[rope] = pass_rows(pass, pass->count, pass->layout->ropes[rope]->dims);
}

static struct rows take_logits(struct pass *pass, uint32_t count, float **host)
{
    *host = pass_host(pass, pass->layout->vocab_size, sizeof **host);
    return pass_rows(pass, count, pass->layout->vocab_size);
}

static void rewind_scratch(struct pass *pass, const struct pass *earlier)
{
    pass->device_scratch.used = earlier->device_scratch.used;
    pass->host_scratch.used = earlier->host_scratch.used;
}

/* Scratch is sized by taking it without any memory behind it, so the size cannot drift from the use. */
static struct pass measure(const struct model_layout *layout, uint32_t rows, uint32_t logit_rows)
{
    struct pass pass = {layout, &layout->config, .count = rows};
    take_scratch(&pass);
    const struct pass before = pass;
    for (const struct layer *layer = layout->layers; layer < layout->layers + layout->config.layer_count;
         layer++) {
        const struct block *steps[] = {layer->sublayers[MIXER].block, layer->sublayers[FEED_FORWARD].block,
                                       layer->per_layer_step.block};
        for (size_t i = 0; i < COUNT_OF(steps); i++) {
            if (steps[i])
                steps[i]->measure(&pass, layer);
            rewind_scratch(&pass, &before);
        }
    }
    float *host;
    take_logits(&pass, MAX(logit_rows, 1), &host);
    return pass;
}

uint64_t forward_bytes(const struct model_layout *layout, uint32_t rows, uint32_t logit_rows)
{
    struct pass pass = measure(layout, rows, logit_rows);
    return ledger_cost(pass.device_scratch.peak) + ledger_cost(pass.host_scratch.peak);
}

uint64_t forward_host_bytes(const struct model_layout *layout, uint32_t rows)
{
    return ledger_cost(measure(layout, rows, 1).host_scratch.peak);
}

static void write_rope_table(struct pass *pass, unsigned index)
{
    const struct rope *rope = pass->layout->ropes[index];
    float turns[HEAD_DIM_LIMIT];
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
        for (uint32_t i = 0; i < run->count; i++) {
            rope_cos_sin(rope, pass->model->frequencies[index],
                         run->sequence->tentative.items[run->node].position + i, turns);
            pass->device->write(pass->device, rows_range(pass->rope_cos_sin[index], run->row + i, 1).data,
                                turns, rope->dims * sizeof *turns);
        }
}

bool forward_block(struct pass *pass, const struct layer *layer, const struct sublayer *sublayer,
                   const struct block *block)
{
    const struct pass before = *pass;
    if (!block->run(pass, layer))
        return false;
    rewind_scratch(pass, &before);
    sublayer->residual->write(pass, sublayer);
    return true;
}

static bool run_sublayer(struct pass *pass, const struct layer *layer, const struct sublayer *sublayer)
{
    if (!sublayer->block)
        return true;
    if (sublayer->residual->read)
        sublayer->residual->read(pass, sublayer);
    return forward_block(pass, layer, sublayer, sublayer->block);
}

static bool finish_layer(struct pass *pass, const struct layer *layer)
{
    if (!run_sublayer(pass, layer, &layer->sublayers[FEED_FORWARD]) ||
        !run_sublayer(pass, layer, &layer->per_layer_step))
        return false;
    if (layer->scale.length)
        pass->device->scale_by(pass->device, pass->hidden, model_vector(pass->model, layer->scale));
    if (layer->loop_norm.length)
        pass_rms_norm(pass, pass->hidden, pass->hidden, layer->loop_norm);
    return true;
}

static void prefetch(struct pass *pass, const struct layer *layer)
{
    const struct layer *next = pass_next_feed_forward(pass, layer);
    if (!next || layer->config->blocks[MIXER] == BLOCK_NONE)
        return;
    const struct block *block = next->sublayers[FEED_FORWARD].block;
    const struct pass before = *pass;
    if (block->prefetch)
        block->prefetch(pass, next);
    rewind_scratch(pass, &before);
}

static void move_row(struct pass *pass, struct rows rows, uint32_t to, uint32_t from)
{
    if (to != from && rows.width)
        pass->device->copy(pass->device, rows_range(rows, to, 1).data, rows_range(rows, from, 1).data,
                           sizeof(float) * rows.width);
}

/* After the last mixer, only the rows that want logits matter. */
static void keep_wanted(struct pass *pass, const struct row *rows)
{
    uint32_t kept = 0;
    for (uint32_t row = 0; row < pass->count; row++)
        if (rows[row].wants_logits) {
            move_row(pass, pass->hidden, kept, row);
            move_row(pass, pass->per_layer_inputs, kept++, row);
        }
    pass->count = pass->hidden.count = pass->update.count = pass->normed.rows.count =
        pass->per_layer_inputs.count = kept;
}

static bool compute_logits(struct pass *pass)
{
    struct rows rows = take_logits(pass, pass->count, &pass->model->host_logits);
    pass_norm_input(pass, pass->layout->final_norm);
    if (!project(pass, &pass->normed, &(struct projection){&pass->layout->output, rows}, 1))
        return false;
    if (pass->config->logit_scale != 1)
        pass->device->scale(pass->device, rows, pass->config->logit_scale);
    if (pass->config->logit_softcap)
        pass->device->softcap(pass->device, rows, pass->config->logit_softcap);
    pass->model->logits = rows;
    return true;
}

const float *forward_logits(struct model *model, uint32_t index)
{
    pass_read(&(struct pass){.device = model->device}, model->host_logits,
              rows_range(model->logits, index, 1));
    return model->host_logits;
}

struct shortlist forward_shortlist(struct model *model, uint32_t index, uint32_t wanted)
{
    struct device *device = model->device;
    struct rows row = rows_range(model->logits, index, 1);
    uint32_t count = device->top_k && wanted && wanted <= TOP_K_LIMIT
                         ? device->top_k(device, row, wanted, model->listed_tokens, model->host_logits)
                         : 0;
    return count ? (struct shortlist){model->host_logits, model->listed_tokens, count}
                 : (struct shortlist){forward_logits(model, index), NULL, row.width};
}

void forward_prepare(struct pass *pass)
{
    take_scratch(pass);
    for (unsigned rope = 0; rope < pass->layout->rope_count; rope++)
        write_rope_table(pass, rope);
}

struct pass forward_measure(const struct model_layout *layout, uint32_t rows)
{
    return measure(layout, rows, 0);
}

/* Keeps the pass's hidden states for a trained head, if it reads those after so many layers. */
static void aux_hidden_capture(const struct pass *pass, uint32_t depth, struct rows hidden)
{
    const struct aux_layers *layers = &pass->layout->aux_layers;
    for (uint32_t index = 0; index < layers->count; index++) {
        if (layers->depths[index] != depth)
            continue;
        for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
            for (uint32_t i = 0; i < run->count && run->sequence->aux.on; i++)
                aux_hidden_write(run->sequence, (uint32_t)run->node + i, index,
                                 rows_range(hidden, run->row + i, 1));
    }
}

/* Whether a head reads the state after the final norm, which all rows must then reach. */
static bool aux_hidden_needs_final(const struct pass *pass)
{
    const struct aux_layers *layers = &pass->layout->aux_layers;
    bool read = false, kept = false;
    for (uint32_t index = 0; index < layers->count; index++)
        read |= layers->depths[index] == pass->config->layer_count;
    for (uint32_t run = 0; read && run < pass->run_count; run++)
        kept |= pass->runs[run].sequence->aux.on;
    return kept;
}

static bool run_layers(struct pass *pass, const struct row *rows, const struct layer_callback *on_layer)
{
    forward_prepare(pass);
    if (!embed(pass, rows) || (pass->config->per_layer_embed_size && !per_layer_embed(pass, rows)))
        return false;

    for (uint32_t i = 0; i < pass->config->layer_count; i++) {
        const struct layer *layer = &pass->layout->layers[i];
        if (on_layer && !on_layer->proceed(on_layer->context, i, pass->error))
            return false;
        aux_hidden_capture(pass, i, pass->hidden);
        bool last = i + 1 == pass->config->layer_count && !aux_hidden_needs_final(pass);
        if (!last || pass->count == 1)
            prefetch(pass, layer);
        if (!run_sublayer(pass, layer, &layer->sublayers[MIXER]))
            return false;
        if (last)
            keep_wanted(pass, rows);
        if (!pass->count)
            return true;
        if (!finish_layer(pass, layer))
            return false;
    }
    if (aux_hidden_needs_final(pass)) {
        pass_norm_input(pass, pass->layout->final_norm);
        aux_hidden_capture(pass, pass->config->layer_count, pass->normed.rows);
        keep_wanted(pass, rows);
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

bool forward(struct model *model, const struct row *rows, uint32_t count,
             const struct layer_callback *on_layer, sl_error *error)
{
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!forward_check_token(model->layout, rows[i].token, error))
            return false;
        logit_rows += rows[i].wants_logits;
    }

    /* Scratch first: what the last pass no longer needs may be what the sequences need to grow. */
    struct pass needs = measure(model->layout, count, logit_rows);
    struct runs runs = {0};
    bool ok = model_fit_scratch(model, needs.device_scratch.peak, needs.host_scratch.peak, error) &&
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
        };
        store_begin_pass(model->store);
        ok = run_layers(&pass, rows, on_layer);
        store_end_pass(model->store);
        ok = model->device->check(model->device, error) && ok;
    }
    if (!ok)
        runs_undo(&runs);
    runs_free(&runs);
    return ok;
}

/* Moves a branch's keys and values to their positions. A slot is never below its position, so moving from the
 * top of the path down overwrites nothing that is needed. */
static void move_path(struct model *model, const struct sequence *sequence, int32_t last)
{
    uint32_t slots[DRAFT_LIMIT] = {0};
    sequence_path(sequence, last, sequence->length, slots);
    const struct layer *layers = model->layout->layers;
    for (const struct layer *layer = layers; layer < layers + model->config->layer_count; layer++) {
        if (!layer_attends(layer->config) || layer->config->attention.shares_kv)
            continue;
        const struct attention_weights *w = &layer->attention;
        for (uint32_t i = 0; i < sequence_depth(sequence, last); i++)
            if (slots[i] != sequence->length + i)
                model->device->kv_move(model->device, sequence->tables[w->group].buffers.items, w->kv,
                                       sequence->length + i, slots[i]);
    }
}

bool forward_commit(struct model *model, struct sequence *sequence, int32_t last, sl_error *error)
{
    int64_t count = (int64_t)sequence->tentative.count;
    bool partial = last != COMMITTED && last != count - 1;
    if (last < COMMITTED || last >= count || (partial && count > sequence->draft_limit))
        return FAIL(error, SL_ERROR_ARGUMENT, "row %d of this sequence cannot be committed", last);
    bool state_is_elsewhere = sequence->working && last != COMMITTED && last != sequence->working_after;
    if (state_is_elsewhere && !recurrent_replay(model, sequence, last, error))
        return false;
    if (sequence_path_branches(sequence, last))
        move_path(model, sequence, last);
    sequence_advance(sequence, last);
    return true;
}
