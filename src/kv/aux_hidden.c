#include "kv/aux_hidden.h"

#include <stdlib.h>

uint64_t taps_bytes(const struct blueprint *blueprint, uint64_t tokens, uint32_t rows)
{
    uint64_t held = MIN(tokens, (uint64_t)blueprint->tapping.window + rows + PAGE_TOKENS);
    return divide_up(held, PAGE_TOKENS) * ledger_cost(page_bytes(blueprint, PAGE_TAPS));
}

static uint32_t window_start(const struct sequence *sequence, uint32_t length)
{
    return (uint32_t)saturating_sub(length, sequence->model->blueprint->tapping.window);
}

uint32_t taps_floor(const struct sequence *sequence)
{
    return sequence->taps.on ? MAX(sequence->taps.first, window_start(sequence, sequence->length))
                             : sequence->length;
}

static buffer *slot_at(const struct sequence *sequence, size_t slot)
{
    return buffer_at(sequence->taps.pages.items[slot / PAGE_TOKENS]->data,
                     slot % PAGE_TOKENS * taps_slot_bytes(sequence->model->blueprint));
}

void taps_read(const struct sequence *sequence, uint32_t first, struct rows output)
{
    struct device *device = sequence->model->device;
    for (uint32_t row = 0, count; row < output.count; row += count) {
        count = MIN(output.count - row, PAGE_TOKENS - (first + row) % PAGE_TOKENS);
        device->decode(
            device, rows_range(output, row, count),
            (struct weights){DTYPE_BF16, slot_at(sequence, first + row), count, .columns = output.width});
    }
}

static void release(struct sequence *sequence, size_t end)
{
    for (size_t i = sequence->taps.first / PAGE_TOKENS; i < end; i++) {
        page_release(sequence->model, sequence->taps.pages.items[i]);
        sequence->taps.pages.items[i] = NULL;
    }
}

void taps_stop(struct sequence *sequence)
{
    release(sequence, sequence->taps.pages.count);
    free(sequence->taps.pages.items);
    sequence->taps = (struct taps){0};
}

bool taps_ensure(struct sequence *sequence, size_t slot, sl_error *error)
{
    struct taps *taps = &sequence->taps;
    if (!taps->on)
        return true;
    if (slot / PAGE_TOKENS == taps->pages.count && !ARRAY_PUSH(&taps->pages, NULL, error))
        return false;
    struct page **page = &taps->pages.items[slot / PAGE_TOKENS];
    if (!*page)
        *page = page_create(sequence->model, PAGE_TAPS, error);
    return *page != NULL;
}

void taps_take(struct pass *pass, uint32_t depth, struct rows hidden)
{
    const struct tapping *tapping = &pass->blueprint->tapping;
    for (uint32_t tap = 0; tap < tapping->count; tap++) {
        if (tapping->depths[tap] != depth)
            continue;
        uint64_t offset = tap * dtype_bytes(DTYPE_BF16, hidden.width);
        for (const struct run *run = pass->runs; run < pass->runs + pass->run_count; run++)
            for (uint32_t i = 0; i < run->count && run->sequence->taps.on; i++) {
                buffer *slot = slot_at(run->sequence, run->sequence->length + (uint32_t)run->node + i);
                pass->device->shorten(pass->device, buffer_at(slot, offset),
                                      rows_range(hidden, run->row + i, 1).data, hidden.width);
            }
    }
}

bool taps_want_end(const struct pass *pass)
{
    const struct tapping *tapping = &pass->blueprint->tapping;
    bool tapped = false, taken = false;
    for (uint32_t tap = 0; tap < tapping->count; tap++)
        tapped |= tapping->depths[tap] == pass->description->layer_count;
    for (uint32_t run = 0; tapped && run < pass->run_count; run++)
        taken |= pass->runs[run].sequence->taps.on;
    return taken;
}

void taps_commit(struct sequence *sequence, int32_t last)
{
    struct device *device = sequence->model->device;
    uint32_t depth = sequence_depth(sequence, last), slots[DRAFT_LIMIT];
    if (!sequence->taps.on)
        return;
    if (depth != (uint32_t)(last + 1)) {
        sequence_path(sequence, last, sequence->length, slots);
        for (uint32_t i = 0; i < depth; i++)
            if (slots[i] != sequence->length + i)
                device->copy(device, slot_at(sequence, sequence->length + i), slot_at(sequence, slots[i]),
                             taps_slot_bytes(sequence->model->blueprint));
    }
    uint32_t start = (uint32_t)round_down(window_start(sequence, sequence->length + depth), PAGE_TOKENS);
    release(sequence, start / PAGE_TOKENS);
    sequence->taps.first = MAX(sequence->taps.first, start);
}

struct page *taps_page(const struct sequence *sequence, size_t index)
{
    const struct taps *taps = &sequence->taps;
    return index < taps->pages.count && index * PAGE_TOKENS >= taps->first ? taps->pages.items[index] : NULL;
}

bool taps_resume(struct sequence *sequence, sl_error *error)
{
    struct taps *taps = &sequence->taps;
    taps->first = sequence->length;
    while (taps->on && taps->pages.count * PAGE_TOKENS < sequence->length)
        if (!ARRAY_PUSH(&taps->pages, NULL, error))
            return false;
    return true;
}

bool taps_want_earlier(const struct sequence *sequence)
{
    return taps_floor(sequence) > window_start(sequence, sequence->length) && sequence->taps.on;
}

void taps_prepend(struct sequence *sequence, struct page *page)
{
    struct taps *taps = &sequence->taps;
    taps->first = (uint32_t)round_down(taps->first - 1, PAGE_TOKENS);
    taps->pages.items[taps->first / PAGE_TOKENS] = page;
}
