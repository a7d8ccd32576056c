#include "kv/aux_hidden.h"
#include "model/blocks/per_layer_embed.h"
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
    for (size_t attn_kind = 0; attn_kind < ATTN_KINDS; attn_kind++)
        if (pass->layout->page_bytes[attn_kind])
            pass->rope_cos_sin[attn_kind] = pass_rows(pass, pass->count, cfg->ropes[attn_kind].dims);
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
    uint64_t measured = 0;
    for (const struct layer *layer = layout->layers; layer < layout->layers + pass.config->layer_count;
         layer++)
        for (size_t half = 0; half < SUBLAYERS; half++) {
            unsigned kind = layer->config.blocks[half];
            unsigned shape = (kind * ATTN_KINDS + layer->config.attn_kind) * 2 + layer->config.shares_kv;
            if (kind != BLOCK_NONE && !(measured >> shape & 1))
                blocks[kind]->measure(&pass, layer);
            measured |= UINT64_C(1) << shape;
            rewind_scratch(&pass, &before);
        }
    if (pass.config->per_layer_embed_size) {
        per_layer_embed_block.measure(&pass, layout->layers);
        rewind_scratch(&pass, &before);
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

static void write_rope_table(struct pass *pass, enum attn_kind attn_kind)
{
    const struct rope *rope = &pass->config->ropes[attn_kind];
    float turns[HEAD_DIM_LIMIT];
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
        for (uint32_t i = 0; i < run->count; i++) {
            rope_cos_sin(rope, pass->model->frequencies[attn_kind],
                         run->sequence->tentative.items[run->node].position + i, turns);
            pass->device->write(pass->device, rows_range(pass->rope_cos_sin[attn_kind], run->row + i, 1).data,
                                turns, rope->dims * sizeof *turns);
        }
}

static bool run_block(struct pass *pass, const struct layer *layer, const struct block *block,
                      struct vector post_norm)
{
    const struct model_config *cfg = pass->config;
    const struct pass before = *pass;
    if (!block->run(pass, layer))
        return false;
    rewind_scratch(pass, &before);
    if (post_norm.length)
        pass->device->rms_norm(pass->device, pass->update, pass->update, model_vector(pass->model, post_norm),
                               cfg->post_norm_eps ? cfg->post_norm_eps : cfg->rms_norm_eps);
    pass->device->add(pass->device, pass->hidden, pass->update, cfg->residual_scale);
    return true;
}

static bool run_sublayer(struct pass *pass, const struct layer *layer, enum sublayer sublayer)
{
    if (layer->config.blocks[sublayer] == BLOCK_NONE)
        return true;
    pass_norm_input(pass, layer->norms[sublayer]);
    return run_block(pass, layer, blocks[layer->config.blocks[sublayer]], layer->post_norms[sublayer]);
}

static bool finish_layer(struct pass *pass, const struct layer *layer)
{
    if (!run_sublayer(pass, layer, FEED_FORWARD) ||
        (pass->config->per_layer_embed_size &&
         !run_block(pass, layer, &per_layer_embed_block, layer->per_layer.post_norm)))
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
    if (!next || layer->config.blocks[MIXER] == BLOCK_NONE)
        return;
    const struct block *block = blocks[next->config.blocks[FEED_FORWARD]];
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
    for (enum attn_kind attn_kind = 0; attn_kind < ATTN_KINDS; attn_kind++)
        if (pass->layout->page_bytes[attn_kind])
            write_rope_table(pass, attn_kind);
}

struct pass forward_measure(const struct model_layout *layout, uint32_t rows)
{
    return measure(layout, rows, 0);
}

bool forward_block(struct pass *pass, const struct layer *layer, enum sublayer sublayer,
                   const struct block *block)
{
    return run_block(pass, layer, block, layer->post_norms[sublayer]);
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
        if (!run_sublayer(pass, layer, MIXER))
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
        struct pass pass = {model->layout,
                            model->config,
                            model,
                            model->device,
                            error,
                            model->device_scratch,
                            model->host_scratch,
                            count,
                            runs.items,
                            .run_count = (uint32_t)runs.count};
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
