#include "backend/cpu/kv_cache.h"

#include <math.h>
#include <string.h>

typedef float quad __attribute__((vector_size(16), aligned(4), may_alias));

void slot_rotate(float *row, struct kv_shape kv)
{
    if (kv.bits == 16)
        return;
    uint32_t width = kv_padded_dim(kv), order = width & -width;
    float norm = 1 / sqrtf((float)order);
    quad *quads = (quad *)row;
    for (uint32_t i = 0; i < width / 4; i++) {
        quad x = quads[i] * norm;
        x = (quad){x[1], x[0], x[3], x[2]} + x * (quad){1, -1, 1, -1};
        quads[i] = (quad){x[2], x[3], x[0], x[1]} + x * (quad){1, 1, -1, -1};
    }
    for (uint32_t step = 1; step < order / 4; step *= 2)
        for (uint32_t start = 0; start < width / 4; start += 2 * step)
            for (uint32_t i = start; i < start + step; i++) {
                quad a = quads[i], b = quads[i + step];
                quads[i] = a + b;
                quads[i + step] = a - b;
            }
}

static enum kv_side last_side(struct kv_shape kv)
{
    return kv.mla ? KV_KEYS : KV_VALUES;
}

/* One slot's key or value, out of its page. */
struct entry {
    uint16_t halves[HEAD_DIM_LIMIT]; /* the columns, or else the scales of the codes */
    int8_t codes[HEAD_DIM_LIMIT];
};

/* An entry's halves within a page. */
struct halves {
    uint16_t *first;
    size_t count, stride;
};

static struct halves halves_of(struct kv_slot place, struct kv_shape kv, enum kv_side side)
{
    uint8_t *matrix = place.page + kv_side_offset(kv, side);
    uint32_t width = kv_padded_dim(kv);
    if (kv.bits < 16)
        return (struct halves){(uint16_t *)(matrix + kv_code_bytes(kv)) + place.slot, width / KV_GROUP,
                               PAGE_TOKENS};
    if (side == KV_KEYS)
        return (struct halves){(uint16_t *)matrix + place.slot, width, PAGE_TOKENS};
    return (struct halves){(uint16_t *)matrix + place.slot * width, width, 1};
}

/* A key's codes fill whole words, a page's width apart. A value's have the same bits of each word of a row.
 */
static uint32_t *first_word(struct kv_slot place, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = (uint32_t *)(place.page + kv_side_offset(kv, side));
    return words + (side == KV_KEYS ? place.slot : place.slot * kv.bits / 32 * kv_padded_dim(kv));
}

static void read_codes(int8_t *codes, struct kv_slot place, struct kv_shape kv, enum kv_side side)
{
    const uint32_t *words = first_word(place, kv, side);
    for (uint32_t i = 0; i < kv_padded_dim(kv); i++) {
        uint32_t top = side == KV_KEYS ? words[i * kv.bits / 32 * PAGE_TOKENS] << i * kv.bits % 32
                                       : words[i] << place.slot * kv.bits % 32;
        codes[i] = (int8_t)((int32_t)top >> (32 - kv.bits));
    }
}

static void write_codes(const int8_t *codes, struct kv_slot place, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = first_word(place, kv, side), mask = (1U << kv.bits) - 1, width = kv_padded_dim(kv);
    if (side == KV_KEYS) {
        for (const int8_t *end = codes + width; codes < end; words += PAGE_TOKENS) {
            uint32_t word = 0;
            for (uint32_t bit = 0; bit < 32; bit += kv.bits)
                word = word << kv.bits | ((uint8_t)*codes++ & mask);
            *words = word;
        }
        return;
    }
    uint32_t shift = 32 - kv.bits - place.slot * kv.bits % 32;
    for (uint32_t i = 0; i < width; i++)
        words[i] = (words[i] & ~(mask << shift)) | ((uint8_t)codes[i] & mask) << shift;
}

static void entry_read(struct entry *entry, struct kv_slot place, struct kv_shape kv, enum kv_side side)
{
    struct halves halves = halves_of(place, kv, side);
    for (size_t i = 0; i < halves.count; i++)
        entry->halves[i] = halves.first[i * halves.stride];
    if (kv.bits < 16)
        read_codes(entry->codes, place, kv, side);
}

static void entry_write(const struct entry *entry, struct kv_slot place, struct kv_shape kv,
                        enum kv_side side)
{
    struct halves halves = halves_of(place, kv, side);
    for (size_t i = 0; i < halves.count; i++)
        halves.first[i * halves.stride] = entry->halves[i];
    if (kv.bits < 16)
        write_codes(entry->codes, place, kv, side);
}

void slot_copy(struct kv_slot to, struct kv_slot from, struct kv_shape kv)
{
    struct entry entry = {0};
    for (enum kv_side side = KV_KEYS; side <= last_side(kv); side++) {
        entry_read(&entry, from, kv, side);
        entry_write(&entry, to, kv, side);
    }
}

void cpu_kv_move(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to, uint32_t from)
{
    (void)device;
    for (uint32_t head = 0; head < kv.heads; head++)
        slot_copy(kv_slot_of(pages, kv, head, to), kv_slot_of(pages, kv, head, from), kv);
}

static void encode(const struct kernel_set *kernels, struct entry *entry, const float *head,
                   struct kv_shape kv)
{
    float row[HEAD_DIM_LIMIT];
    uint32_t width = kv_padded_dim(kv);
    memcpy(row, head, kv.head_dim * sizeof *row);
    memset(row + kv.head_dim, 0, (width - kv.head_dim) * sizeof *row);
    slot_rotate(row, kv);
    if (kv.bits == 16)
        kernels->to_halves(entry->halves, row, width);
    else
        kernels->to_codes(entry->codes, entry->halves, row, width, kv.bits);
}

struct job {
    const struct kernel_set *kernels;
    const struct attention *attention;
    struct rows sides[2];
};

/* Slots share words, so a head's pages belong to one task. */
static void remember_head(void *context, uint32_t head, unsigned thread)
{
    (void)thread;
    const struct job *job = context;
    const struct attention *a = job->attention;
    struct entry entry = {0};
    for (const struct attn_span *span = a->spans; span < a->spans + a->span_count; span++)
        for (uint32_t i = 0; i < span->count; i++)
            for (enum kv_side side = KV_KEYS; side <= last_side(a->kv); side++) {
                encode(job->kernels, &entry, row_at(job->sides[side], span->row + i) + head * a->kv.head_dim,
                       a->kv);
                entry_write(&entry, kv_slot_of(span->pages, a->kv, head, span->slot + i), a->kv, side);
            }
}

void cpu_kv_store(struct device *device, const struct attention *attention, struct rows keys,
                  struct rows values)
{
    struct job job = {cpu_of(device)->kernels, attention, {keys, values}};
    pool_run(cpu_of(device)->pool, attention->kv.heads, remember_head, &job);
}
