#include "kv/sequence.h"

#include "kv/aux_hidden.h"
#include "kv/paging.h"
#include "model/blocks/recurrent.h"

#include <stdlib.h>

static uint64_t state_bytes(const struct model_layout *layout)
{
    return page_bytes(layout, PAGE_STATE);
}

static uint64_t log_bytes(const struct model_layout *layout, uint32_t draft_limit)
{
    return sizeof(float) * layout->recurrent_layers * draft_limit * recurrent_log_width(&layout->config);
}

uint64_t sequence_bytes(const struct model_layout *layout, uint64_t tokens, uint32_t pass_rows,
                        uint32_t draft_limit)
{
    return paging_bytes(layout, tokens + draft_limit, pass_rows) + 2 * ledger_cost(state_bytes(layout)) +
           ledger_cost(log_bytes(layout, draft_limit));
}

static bool take(struct device *device, buffer **memory, uint64_t bytes, sl_error *error)
{
    *memory = bytes ? device->allocate(device, bytes, error) : NULL;
    return *memory || !bytes;
}

struct sequence *sequence_create(struct model *model, uint32_t draft_limit, sl_error *error)
{
    struct sequence *sequence = allocate(1, sizeof *sequence, error);
    if (!sequence)
        return NULL;
    *sequence = (struct sequence){model, model->sequences, .working_after = COMMITTED,
                                  .draft_limit = MIN(draft_limit, DRAFT_LIMIT)};
    model->sequences = sequence;
    sequence->aux.on = draft_limit && model->layout->aux_layers.count;
    if (take(model->device, &sequence->committed, state_bytes(model->layout), error) &&
        take(model->device, &sequence->working, state_bytes(model->layout), error) &&
        take(model->device, &sequence->log, log_bytes(model->layout, sequence->draft_limit), error))
        return sequence;
    sequence_free(sequence);
    return NULL;
}

void sequence_free(struct sequence *sequence)
{
    if (!sequence)
        return;
    struct device *device = sequence->model->device;
    const struct model_layout *layout = sequence->model->layout;
    for (enum attn_kind attn_kind = 0; attn_kind < ATTN_KINDS; attn_kind++) {
        paging_release(sequence, attn_kind, SIZE_MAX);
        free(sequence->pages[attn_kind].items);
        free(sequence->entries[attn_kind].items);
    }
    aux_hidden_stop(sequence);
    struct sequence **link = &sequence->model->sequences;
    while (*link != sequence)
        link = &(*link)->next;
    *link = sequence->next;
    device->release(device, sequence->committed, state_bytes(layout));
    device->release(device, sequence->working, state_bytes(layout));
    device->release(device, sequence->log, log_bytes(layout, sequence->draft_limit));
    free(sequence->tentative.items);
    free(sequence);
}

void sequence_stop_drafting(struct sequence *sequence)
{
    struct model *model = sequence->model;
    sequence_truncate(sequence, 0);
    model->device->release(model->device, sequence->log, log_bytes(model->layout, sequence->draft_limit));
    sequence->log = NULL;
    sequence->draft_limit = 0;
    aux_hidden_stop(sequence);
    for (enum attn_kind attn_kind = 0; attn_kind < ATTN_KINDS; attn_kind++)
        paging_trim(sequence, attn_kind);
}

bool sequence_add(struct sequence *sequence, int32_t parent, sl_error *error)
{
    size_t count = sequence->tentative.count;
    if (parent < COMMITTED || parent >= (int64_t)count)
        return FAIL(error, SL_ERROR_ARGUMENT, "a row names a parent, %d, that has not run", parent);
    uint32_t depth = sequence_depth(sequence, parent);
    if (count >= sequence->draft_limit && depth != count)
        return FAIL(error, SL_ERROR_ARGUMENT, "a tree has more than the %u rows that its sequence allows",
                    sequence->draft_limit);
    return paging_ensure(sequence, ATTN_FULL, sequence->length + count, error) &&
           paging_ensure(sequence, ATTN_SLIDING, sequence->length + count, error) &&
           aux_hidden_ensure(sequence, sequence->length + count, error) &&
           ARRAY_PUSH(&sequence->tentative, ((struct tentative_row){parent, sequence->length + depth}),
                      error);
}

void sequence_truncate(struct sequence *sequence, size_t count)
{
    sequence->tentative.count = MIN(sequence->tentative.count, count);
    if (sequence->working_after >= (int64_t)count)
        sequence->working_after = COMMITTED;
}

void sequence_path(const struct sequence *sequence, int32_t last, uint32_t offset, uint32_t *path)
{
    for (int32_t row = last; row != COMMITTED; row = sequence->tentative.items[row].parent)
        path[sequence_depth(sequence, row) - 1] = (uint32_t)row + offset;
}

/* A slot is never below its position, so moving from the top of the path down overwrites nothing needed. */
static void straighten(struct sequence *sequence, int32_t last)
{
    struct model *model = sequence->model;
    const struct model_config *cfg = model->config;
    uint32_t slots[DRAFT_LIMIT] = {0};
    sequence_path(sequence, last, sequence->length, slots);
    for (const struct layer *layer = model->layout->layers; layer < model->layout->layers + cfg->layer_count;
         layer++) {
        if (!layer_attends(layer->config) || layer->config.shares_kv)
            continue;
        struct kv_shape kv = layout_kv(model->layout, layer->config.attn_kind, layer->attention.page_offset);
        for (uint32_t i = 0; i < sequence_depth(sequence, last); i++)
            if (slots[i] != sequence->length + i)
                model->device->kv_move(model->device, sequence->pages[layer->config.attn_kind].items, kv,
                                       sequence->length + i, slots[i]);
    }
}

static bool commit_recurrences(struct sequence *sequence, int32_t last, sl_error *error)
{
    if (last == COMMITTED || !sequence->committed)
        return true;
    if (last != sequence->working_after && !recurrent_replay(sequence, last, error))
        return false;
    buffer *before = sequence->committed;
    sequence->committed = sequence->working;
    sequence->working = before;
    return true;
}

bool sequence_commit(struct sequence *sequence, int32_t last, sl_error *error)
{
    int64_t count = (int64_t)sequence->tentative.count;
    bool partial = last != COMMITTED && last != count - 1;
    if (last < COMMITTED || last >= count || (partial && count > sequence->draft_limit))
        return FAIL(error, SL_ERROR_ARGUMENT, "row %d of this sequence cannot be committed", last);
    if (!commit_recurrences(sequence, last, error))
        return false;
    uint32_t depth = sequence_depth(sequence, last);
    if (depth != (uint32_t)(last + 1))
        straighten(sequence, last);
    aux_hidden_commit(sequence, last);
    sequence->length += depth;
    sequence_truncate(sequence, 0);
    paging_release(sequence, ATTN_SLIDING, paging_first_seen(sequence->model->layout, sequence->length));
    return true;
}
