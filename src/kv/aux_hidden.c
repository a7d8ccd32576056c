#include "kv/aux_hidden.h"

#include <stdlib.h>

uint64_t aux_hidden_bytes(const struct kv_layout *layout, uint64_t tokens, uint32_t rows)
{
    uint64_t held = MIN(tokens, (uint64_t)layout->aux_window + rows + PAGE_TOKENS);
    return divide_up(held, PAGE_TOKENS) * ledger_cost(page_bytes(layout, PAGE_AUX_HIDDEN));
}

static uint32_t aux_window_start(const struct sequence *sequence)
{
    return (uint32_t)saturating_sub(sequence->length, sequence->cache->layout->aux_window);
}

uint32_t aux_hidden_floor(const struct sequence *sequence)
{
    return sequence->aux.on ? MAX(sequence->aux.first, aux_window_start(sequence)) : sequence->length;
}

static buffer *slot_at(const struct sequence *sequence, size_t slot)
{
    return buffer_at(sequence->aux.pages.items[slot / PAGE_TOKENS]->data,
                     slot % PAGE_TOKENS * sequence->cache->layout->aux_slot_bytes);
}

void aux_hidden_read(const struct sequence *sequence, uint32_t first, struct rows output)
{
    struct device *device = sequence->cache->device;
    for (uint32_t row = 0, count; row < output.count; row += count) {
        count = MIN(output.count - row, PAGE_TOKENS - (first + row) % PAGE_TOKENS);
        struct weights stored = {DTYPE_BF16, slot_at(sequence, first + row), count, .columns = output.width};
        device->dequantize(device, &(struct dequantize){stored, rows_range(output, row, count)}, 1);
    }
}

static void release_pages_below(struct sequence *sequence, size_t end)
{
    for (size_t i = sequence->aux.first / PAGE_TOKENS; i < end; i++) {
        page_release(sequence->cache, sequence->aux.pages.items[i]);
        sequence->aux.pages.items[i] = NULL;
    }
}

void aux_hidden_stop(struct sequence *sequence)
{
    release_pages_below(sequence, sequence->aux.pages.count);
    free(sequence->aux.pages.items);
    sequence->aux = (struct aux_hidden){0};
}

bool aux_hidden_ensure(struct sequence *sequence, size_t slot, sl_error *error)
{
    struct aux_hidden *aux = &sequence->aux;
    if (!aux->on)
        return true;
    if (slot / PAGE_TOKENS == aux->pages.count && !ARRAY_PUSH(&aux->pages, NULL, error))
        return false;
    struct page **page = &aux->pages.items[slot / PAGE_TOKENS];
    if (!*page)
        *page = page_create(sequence->cache, PAGE_AUX_HIDDEN, error);
    return *page != NULL;
}

void aux_hidden_write(const struct sequence *sequence, uint32_t row, uint32_t index, struct rows hidden)
{
    struct device *device = sequence->cache->device;
    buffer *to =
        buffer_at(slot_at(sequence, sequence->length + row), index * dtype_bytes(DTYPE_BF16, hidden.width));
    device->to_bf16(device, to, hidden.data, hidden.width);
}

void aux_hidden_move(const struct sequence *sequence, uint32_t to, uint32_t from)
{
    struct kv_cache *cache = sequence->cache;
    cache->device->copy(cache->device, slot_at(sequence, to), slot_at(sequence, from),
                        cache->layout->aux_slot_bytes);
}

void aux_hidden_slide(struct sequence *sequence)
{
    uint32_t start = (uint32_t)round_down(aux_window_start(sequence), PAGE_TOKENS);
    release_pages_below(sequence, start / PAGE_TOKENS);
    sequence->aux.first = MAX(sequence->aux.first, start);
}

struct page *aux_hidden_page(const struct sequence *sequence, size_t index)
{
    const struct aux_hidden *aux = &sequence->aux;
    return index < aux->pages.count && index * PAGE_TOKENS >= aux->first ? aux->pages.items[index] : NULL;
}

bool aux_hidden_resume(struct sequence *sequence, sl_error *error)
{
    struct aux_hidden *aux = &sequence->aux;
    aux->first = sequence->length;
    while (aux->on && aux->pages.count * PAGE_TOKENS < sequence->length)
        if (!ARRAY_PUSH(&aux->pages, NULL, error))
            return false;
    return true;
}

bool aux_hidden_wants_earlier(const struct sequence *sequence)
{
    return sequence->aux.on && sequence->aux.first > aux_window_start(sequence);
}

void aux_hidden_prepend(struct sequence *sequence, struct page *page)
{
    struct aux_hidden *aux = &sequence->aux;
    aux->first = (uint32_t)round_down(aux->first - 1, PAGE_TOKENS);
    aux->pages.items[aux->first / PAGE_TOKENS] = page;
}
