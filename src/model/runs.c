#include "model/runs.h"

#include "kv/sequence.h"

#include <stdlib.h>

static int32_t last_node(const struct run *run)
{
    return run->node + (int32_t)run->count - 1;
}

static bool add_row(struct runs *runs, const struct row *row, uint32_t index, sl_error *error)
{
    struct sequence *sequence = row->sequence;
    const struct run *last = runs->count ? &runs->items[runs->count - 1] : NULL;
    if (!last || last->sequence != sequence || row->parent != last_node(last)) {
        struct run run = {
            sequence, index, 0, (int32_t)sequence->tentative.count, row->parent, sequence->working_after,
            NULL};
        if (!ARRAY_PUSH(runs, run, error))
            return false;
    }
    if (!sequence_add(sequence, row->parent, error))
        return false;
    struct run *run = &runs->items[runs->count - 1];
    run->count++;
    sequence->working_after = last_node(run);
    return true;
}

static bool find_detour(struct run *run, sl_error *error)
{
    if (!sequence_path_branches(run->sequence, last_node(run)))
        return true;
    run->tree_slots = allocate(sequence_depth(run->sequence, last_node(run)), sizeof *run->tree_slots, error);
    if (run->tree_slots)
        sequence_path(run->sequence, last_node(run), run->sequence->length, run->tree_slots);
    return run->tree_slots != NULL;
}

bool runs_add(struct runs *runs, const struct row *rows, uint32_t count, sl_error *error)
{
    for (uint32_t i = 0; i < count; i++)
        if (!add_row(runs, &rows[i], i, error))
            return false;
    for (size_t i = 0; i < runs->count; i++)
        if (!find_detour(&runs->items[i], error))
            return false;
    return true;
}

void runs_undo(const struct runs *runs)
{
    for (size_t i = 0; i < runs->count; i++) {
        struct sequence *sequence = runs->items[i].sequence;
        sequence_truncate(sequence, (size_t)runs->items[i].node);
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
