#include "kv/aux_hidden.h"
#include "model/blocks/per_layer_embed.h"
#include "model/rope.h"
#include "model/steps.h"

#include <stdlib.h>

/* What lasts for the whole pass. */
static void take_scratch(struct pass *pass)
{
    const struct description *d = pass->description;
    pass->hidden = pass_rows(pass, pass->count, d->width);
    pass->update = pass_rows(pass, pass->count, d->width);
    pass->normed = pass_operand(pass, pass->count, d->width);
    pass->inputs = pass_rows(pass, pass->count, d->layer_count * d->input_width);
    for (size_t reach = 0; reach < REACHES; reach++)
        if (pass->blueprint->page_bytes[reach])
            pass->turns[reach] = pass_rows(pass, pass->count, d->ropes[reach].columns);
}

static struct rows take_logits(struct pass *pass, uint32_t count, float **host)
{
    *host = pass_host(pass, pass->blueprint->vocabulary, sizeof **host);
    return pass_rows(pass, count, pass->blueprint->vocabulary);
}

static void rewind_scratch(struct pass *pass, const struct pass *earlier)
{
    pass->device_scratch.used = earlier->device_scratch.used;
    pass->host_scratch.used = earlier->host_scratch.used;
}

/* Scratch is sized by taking it without any memory behind it, so the size cannot drift from the use. */
static struct pass measure(const struct blueprint *blueprint, uint32_t rows, uint32_t logit_rows)
{
    struct pass pass = {blueprint, &blueprint->description, .count = rows};
    take_scratch(&pass);
    const struct pass before = pass;
    uint64_t measured = 0;
    for (const struct layer *layer = blueprint->layers;
         layer < blueprint->layers + pass.description->layer_count; layer++)
        for (size_t half = 0; half < HALVES; half++) {
            unsigned kind = layer->is.blocks[half];
            unsigned shape = (kind * REACHES + layer->is.reach) * 2 + layer->is.borrows;
            if (kind != BLOCK_NONE && !(measured >> shape & 1))
                blocks[kind]->measure(&pass, layer);
            measured |= UINT64_C(1) << shape;
            rewind_scratch(&pass, &before);
        }
    if (pass.description->input_width) {
        input_block.measure(&pass, blueprint->layers);
        rewind_scratch(&pass, &before);
    }
    float *host;
    take_logits(&pass, MAX(logit_rows, 1), &host);
    return pass;
}

uint64_t forward_bytes(const struct blueprint *blueprint, uint32_t rows, uint32_t logit_rows)
{
    struct pass pass = measure(blueprint, rows, logit_rows);
    return ledger_cost(pass.device_scratch.peak) + ledger_cost(pass.host_scratch.peak);
}

uint64_t forward_host_bytes(const struct blueprint *blueprint, uint32_t rows)
{
    return ledger_cost(measure(blueprint, rows, 1).host_scratch.peak);
}

static void write_turns(struct pass *pass, enum reach reach)
{
    const struct rope *rope = &pass->description->ropes[reach];
    float turns[HEAD_SIZE_LIMIT];
    for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
        for (uint32_t i = 0; i < run->count; i++) {
            rope_turns(rope, pass->model->frequencies[reach],
                       run->sequence->nodes.items[run->node].position + i, turns);
            pass->device->write(pass->device, rows_range(pass->turns[reach], run->row + i, 1).data, turns,
                                rope->columns * sizeof *turns);
        }
}

static bool run_block(struct pass *pass, const struct layer *layer, const struct block *block,
                      struct vector post_norm)
{
    const struct description *d = pass->description;
    const struct pass before = *pass;
    if (!block->run(pass, layer))
        return false;
    rewind_scratch(pass, &before);
    if (post_norm.length)
        pass->device->normalize(pass->device, pass->update, pass->update,
                                model_vector(pass->model, post_norm),
                                d->post_norm_epsilon ? d->post_norm_epsilon : d->norm_epsilon);
    pass->device->add(pass->device, pass->hidden, pass->update, d->residual_scale);
    return true;
}

static bool run_half(struct pass *pass, const struct layer *layer, enum half half)
{
    if (layer->is.blocks[half] == BLOCK_NONE)
        return true;
    pass_normalize_input(pass, layer->norms[half]);
    return run_block(pass, layer, blocks[layer->is.blocks[half]], layer->post_norms[half]);
}

static bool finish_layer(struct pass *pass, const struct layer *layer)
{
    if (!run_half(pass, layer, FEED_FORWARD) ||
        (pass->description->input_width && !run_block(pass, layer, &input_block, layer->input.post_norm)))
        return false;
    if (layer->scale.length)
        pass->device->scale_by(pass->device, pass->hidden, model_vector(pass->model, layer->scale));
    if (layer->loop_norm.length)
        pass_normalize(pass, pass->hidden, pass->hidden, layer->loop_norm);
    return true;
}

static void anticipate(struct pass *pass, const struct layer *layer)
{
    const struct layer *next = pass_next_feed_forward(pass, layer);
    if (!next || layer->is.blocks[MIXER] == BLOCK_NONE)
        return;
    const struct block *block = blocks[next->is.blocks[FEED_FORWARD]];
    const struct pass before = *pass;
    if (block->anticipate)
        block->anticipate(pass, next);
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
            move_row(pass, pass->inputs, kept++, row);
        }
    pass->count = pass->hidden.count = pass->update.count = pass->normed.rows.count = pass->inputs.count =
        kept;
}

static bool compute_logits(struct pass *pass)
{
    struct rows rows = take_logits(pass, pass->count, &pass->model->host_logits);
    pass_normalize_input(pass, pass->blueprint->final_norm);
    if (!project(pass, &pass->normed, &(struct projection){&pass->blueprint->output, rows}, 1))
        return false;
    if (pass->description->logit_scale != 1)
        pass->device->scale(pass->device, rows, pass->description->logit_scale);
    if (pass->description->logit_cap)
        pass->device->cap(pass->device, rows, pass->description->logit_cap);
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
    uint32_t count = device->sift && wanted && wanted <= SIFT_MOST_WANTED
                         ? device->sift(device, row, wanted, model->listed_tokens, model->host_logits)
                         : 0;
    return count ? (struct shortlist){model->host_logits, model->listed_tokens, count}
                 : (struct shortlist){forward_logits(model, index), NULL, row.width};
}

void forward_prepare(struct pass *pass)
{
    take_scratch(pass);
    for (enum reach reach = 0; reach < REACHES; reach++)
        if (pass->blueprint->page_bytes[reach])
            write_turns(pass, reach);
}

struct pass forward_measure(const struct blueprint *blueprint, uint32_t rows)
{
    return measure(blueprint, rows, 0);
}

bool forward_block(struct pass *pass, const struct layer *layer, enum half half, const struct block *block)
{
    return run_block(pass, layer, block, layer->post_norms[half]);
}

static bool run_layers(struct pass *pass, const struct row *rows, const struct checkpoint *checkpoint)
{
    forward_prepare(pass);
    if (!embed(pass, rows) || (pass->description->input_width && !inputs_embed(pass, rows)))
        return false;

    for (uint32_t i = 0; i < pass->description->layer_count; i++) {
        const struct layer *layer = &pass->blueprint->layers[i];
        if (checkpoint && !checkpoint->proceed(checkpoint->context, i, pass->error))
            return false;
        taps_take(pass, i, pass->hidden);
        bool last = i + 1 == pass->description->layer_count && !taps_want_end(pass);
        if (!last || pass->count == 1)
            anticipate(pass, layer);
        if (!run_half(pass, layer, MIXER))
            return false;
        if (last)
            keep_wanted(pass, rows);
        if (!pass->count)
            return true;
        if (!finish_layer(pass, layer))
            return false;
    }
    if (taps_want_end(pass)) {
        pass_normalize_input(pass, pass->blueprint->final_norm);
        taps_take(pass, pass->description->layer_count, pass->normed.rows);
        keep_wanted(pass, rows);
    }
    return !pass->count || compute_logits(pass);
}

bool forward_knows(const struct blueprint *blueprint, sl_token token, sl_error *error)
{
    return (token >= 0 && (uint32_t)token < blueprint->vocabulary) ||
           FAIL(error, SL_ERROR_FORMAT,
                "token %d is beyond the model's %u embeddings; use the tokenizer that came with it", token,
                blueprint->vocabulary);
}

bool forward(struct model *model, const struct row *rows, uint32_t count, const struct checkpoint *checkpoint,
             sl_error *error)
{
    uint32_t logit_rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        if (!forward_knows(model->blueprint, rows[i].token, error))
            return false;
        logit_rows += rows[i].wants_logits;
    }

    /* Scratch first: what the last pass no longer needs may be what the sequences need to grow. */
    struct pass needs = measure(model->blueprint, count, logit_rows);
    struct runs runs = {0};
    bool ok = model_fit_scratch(model, needs.device_scratch.peak, needs.host_scratch.peak, error) &&
              runs_add(&runs, rows, count, error);
    if (ok && count) {
        struct pass pass = {model->blueprint,
                            model->description,
                            model,
                            model->device,
                            error,
                            model->device_scratch,
                            model->host_scratch,
                            count,
                            runs.items,
                            .run_count = (uint32_t)runs.count};
        store_begin_pass(model->store);
        ok = run_layers(&pass, rows, checkpoint);
        store_end_pass(model->store);
        ok = model->device->check(model->device, error) && ok;
    }
    if (!ok)
        runs_undo(&runs);
    runs_free(&runs);
    return ok;
}
