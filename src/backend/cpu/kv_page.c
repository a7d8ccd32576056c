#include "backend/cpu/kv_page.h"

#include <math.h>
#include <string.h>

typedef float f32x4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef uint32_t u32x4 __attribute__((vector_size(16), aligned(4), may_alias));

void kv_hadamard(float *row, struct kv_shape kv)
{
    if (kv.bits == 16)
        return;
    uint32_t width = kv_padded_dim(kv), order = width & -width;
    float norm = 1 / sqrtf((float)order);
    f32x4 *vectors = (f32x4 *)row;
    for (uint32_t i = 0; i < width / 4; i++) {
        f32x4 x = vectors[i] * norm;
        x = (f32x4){x[1], x[0], x[3], x[2]} + x * (f32x4){1, -1, 1, -1};
        vectors[i] = (f32x4){x[2], x[3], x[0], x[1]} + x * (f32x4){1, 1, -1, -1};
    }
    for (uint32_t step = 1; step < order / 4; step *= 2)
        for (uint32_t start = 0; start < width / 4; start += 2 * step)
            for (uint32_t i = start; i < start + step; i++) {
                f32x4 a = vectors[i], b = vectors[i + step];
                vectors[i] = a + b;
                vectors[i + step] = a - b;
            }
}

/* One slot's key or value, outside its page. */
struct kv_vector {
    uint16_t halves[HEAD_DIM_LIMIT]; /* the columns, or below 16 bits the scales of the codes */
    int8_t codes[HEAD_DIM_LIMIT];
};

static bool is_transposed(struct kv_shape kv, enum kv_side side)
{
    return side == KV_KEYS && !keys_lie_as_values(kv);
}

/* Where a kv_vector's halves lie in a page. */
struct f16_span {
    uint16_t *first;
    size_t count, stride;
};

static struct f16_span halves_of(struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    uint8_t *matrix = at.page + kv_side_offset(kv, side);
    uint32_t width = kv_padded_dim(kv);
    if (kv.bits < 16)
        return (struct f16_span){(uint16_t *)(matrix + kv_code_bytes(kv)) + at.slot, width / KV_GROUP,
                                 PAGE_TOKENS};
    if (is_transposed(kv, side))
        return (struct f16_span){(uint16_t *)matrix + at.slot, width, PAGE_TOKENS};
    return (struct f16_span){(uint16_t *)matrix + at.slot * width, width, 1};
}

/* A key's codes fill whole words, PAGE_TOKENS apart. A value's take the same bits of consecutive words. */
static uint32_t *first_word(struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = (uint32_t *)(at.page + kv_side_offset(kv, side));
    return words + (is_transposed(kv, side) ? at.slot : at.slot * kv.bits / 32 * kv_padded_dim(kv));
}

static void write_codes(const int8_t *codes, struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = first_word(at, kv, side), mask = (1U << kv.bits) - 1, width = kv_padded_dim(kv);
    if (is_transposed(kv, side)) {
        for (const int8_t *end = codes + width; codes < end; words += PAGE_TOKENS) {
            uint32_t word = 0;
            for (uint32_t bit = 0; bit < 32; bit += kv.bits)
                word = word << kv.bits | ((uint8_t)*codes++ & mask);
            *words = word;
        }
        return;
    }
    uint32_t shift = 32 - kv.bits - at.slot * kv.bits % 32;
    for (uint32_t i = 0; i < width; i++)
        words[i] = (words[i] & ~(mask << shift)) | ((uint8_t)codes[i] & mask) << shift;
}

static void vector_write(const struct kv_vector *vector, struct kv_slot at, struct kv_shape kv,
                         enum kv_side side)
{
    struct f16_span halves = halves_of(at, kv, side);
    /* A transposed key touches a cache line for each column. Prefetches overlap those misses better than
     * stores, which complete in order. */
    for (size_t i = 0; halves.stride > 1 && i < halves.count; i++)
        __builtin_prefetch(halves.first + i * halves.stride, 1);
    for (size_t i = 0; i < halves.count; i++)
        halves.first[i * halves.stride] = vector->halves[i];
    if (kv.bits < 16)
        write_codes(vector->codes, at, kv, side);
}

static void copy_halves(struct f16_span to, struct f16_span from)
{
    if (to.stride == 1)
        memmove(to.first, from.first, to.count * sizeof *to.first);
    else
        for (size_t i = 0; i < to.count; i++)
            to.first[i * to.stride] = from.first[i * to.stride];
}

static void copy_codes(struct kv_slot to, struct kv_slot from, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = first_word(to, kv, side), width = kv_padded_dim(kv);
    const uint32_t *source = first_word(from, kv, side);
    if (is_transposed(kv, side)) {
        for (size_t i = 0; i < width * kv.bits / 32; i++)
            words[i * PAGE_TOKENS] = source[i * PAGE_TOKENS];
        return;
    }
    uint32_t up = from.slot * kv.bits % 32, down = to.slot * kv.bits % 32,
             mask = ~0U << (32 - kv.bits) >> down;
    for (size_t i = 0; i < width; i += 4) {
        u32x4 *four = (u32x4 *)(words + i);
        *four = (*four & ~mask) | (*(const u32x4 *)(source + i) << up >> down & mask);
    }
}

void kv_slot_copy(struct kv_slot to, struct kv_slot from, struct kv_shape kv)
{
    for (enum kv_side side = KV_KEYS; side <= last_side(kv); side++) {
        copy_halves(halves_of(to, kv, side), halves_of(from, kv, side));
        if (kv.bits < 16)
            copy_codes(to, from, kv, side);
    }
}

static void cpu_kv_move(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to,
                        uint32_t from)
{
    (void)device;
    for (uint32_t head = 0; head < kv.heads; head++)
        kv_slot_copy(kv_slot_of(pages, kv, head, to), kv_slot_of(pages, kv, head, from), kv);
}

static void vector_encode(const struct kernel_set *kernels, struct kv_vector *vector, const float *head,
                          struct kv_shape kv)
{
    float row[HEAD_DIM_LIMIT];
    uint32_t width = kv_padded_dim(kv);
    memcpy(row, head, kv.head_dim * sizeof *row);
    memset(row + kv.head_dim, 0, (width - kv.head_dim) * sizeof *row);
    kv_hadamard(row, kv);
    if (kv.bits == 16)
        kernels->to_halves(vector->halves, row, width);
    else
        kernels->quantize_kv(vector->codes, vector->halves, row, width, kv.bits);
}

struct kv_store_tasks {
    const struct kernel_set *kernels;
    const struct attention *attention;
    struct rows sides[2];
};

/* A task takes a whole head, because neighbouring slots share words. */
static void kv_store_task(void *context, uint32_t head, unsigned thread)
{
    (void)thread;
    const struct kv_store_tasks *tasks = context;
    const struct attention *a = tasks->attention;
    struct kv_vector vector = {0};
    for (const struct attn_span *span = a->spans; span < a->spans + a->span_count; span++)
        for (uint32_t i = 0; i < span->count; i++)
            for (enum kv_side side = KV_KEYS; side <= last_side(a->kv); side++) {
                const float *row = row_at(tasks->sides[side], span->row + i);
                vector_encode(tasks->kernels, &vector, row + head * a->kv.head_dim, a->kv);
                vector_write(&vector, kv_slot_of(span->pages, a->kv, head, span->slot + i), a->kv, side);
            }
}

static void cpu_kv_store(struct device *device, const struct attention *attention, struct rows keys,
                         struct rows values)
{
    struct kv_store_tasks tasks = {cpu_of(device)->kernels, attention, {keys, values}};
    pool_run(cpu_of(device)->pool, attention->kv.heads, kv_store_task, &tasks);
}

/* Gathering. A task fills one head of one page, because neighbouring slots share words. */

struct gather_tasks {
    const struct kv_gather *gather;
    uint32_t pages; /* of each row */
};

/* Attention reads quantized values to the end of their word. It weighs those past a row's end by zero, which
 * would not hide a scale that is a NaN. */
static void clear_scales(uint8_t *page, uint32_t slot, struct kv_shape kv)
{
    for (; kv.bits < 16 && slot * kv.bits % 32; slot++) {
        struct f16_span scales = halves_of((struct kv_slot){page, slot}, kv, last_side(kv));
        for (size_t i = 0; i < scales.count; i++)
            scales.first[i * scales.stride] = 0;
    }
}

static void gather_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct gather_tasks *tasks = context;
    const struct kv_gather *g = tasks->gather;
    struct kv_shape kv = gathered_shape(g->from.kv);
    uint32_t head = task % kv.heads, page = task / kv.heads % tasks->pages,
             row = task / kv.heads / tasks->pages;
    uint32_t start = g->rows[row].slot, end = start + g->rows[row].selected + g->rows[row].following;
    uint64_t head_offset = head * kv_head_bytes(kv);
    uint8_t *to = cpu_memory(g->to) + row * g->row_bytes + page * kv_part_bytes(kv) + head_offset;
    for (uint32_t slot = MAX(start, page * PAGE_TOKENS); slot < MIN(end, (page + 1) * PAGE_TOKENS); slot++) {
        struct kv_place from = kv_view_find(&g->from, gather_entry(g, row, head, slot - start));
        if (from.part)
            kv_slot_copy((struct kv_slot){to, slot % PAGE_TOKENS},
                         (struct kv_slot){from.part + head_offset, from.slot}, kv);
    }
    if (end / PAGE_TOKENS == page)
        clear_scales(to, end % PAGE_TOKENS, kv);
}

static void cpu_kv_gather(struct device *device, const struct kv_gather *gather)
{
    struct gather_tasks tasks = {gather, (uint32_t)divide_up(gather_slots(gather), PAGE_TOKENS)};
    pool_run(cpu_of(device)->pool, gather->count * tasks.pages * gather->from.kv.heads, gather_task, &tasks);
}

void cpu_provide_kv_pages(struct device *device)
{
    device->kv_store = cpu_kv_store;
    device->kv_move = cpu_kv_move;
    device->kv_gather = cpu_kv_gather;
}

/* Transposing */

enum { SQUARE = 8 };

typedef uint16_t u16x8 __attribute__((vector_size(2 * SQUARE), aligned(2), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (u16x8){__VA_ARGS__})
#endif

/* Interleaves the top half of a square's rows with the bottom half. Three rounds transpose the square. */
static inline void interleave(u16x8 *out, const u16x8 *in)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < SQUARE / 2; i++) {
        out[2 * i] = SHUFFLE(in[i], in[i + SQUARE / 2], 0, 8, 1, 9, 2, 10, 3, 11);
        out[2 * i + 1] = SHUFFLE(in[i], in[i + SQUARE / 2], 4, 12, 5, 13, 6, 14, 7, 15);
    }
}

static void transpose_halves(uint16_t *keys, const uint16_t *values, size_t width)
{
    for (size_t column = 0; column < width; column += SQUARE)
        for (size_t slot = 0; slot < PAGE_TOKENS; slot += SQUARE) {
            u16x8 a[SQUARE], b[SQUARE];
#pragma GCC unroll 8
            for (size_t i = 0; i < SQUARE; i++)
                a[i] = *(const u16x8 *)(values + (slot + i) * width + column);
            interleave(b, a);
            interleave(a, b);
            interleave(b, a);
#pragma GCC unroll 8
            for (size_t i = 0; i < SQUARE; i++)
                *(u16x8 *)(keys + (column + i) * PAGE_TOKENS + slot) = b[i];
        }
}

/* Transposes a square of 32 / bits words, each of as many codes. It swaps the off-diagonal quarters, then the
 * quarters of each quarter, and so on. */
static inline void transpose_square(uint32_t *words, unsigned bits)
{
    static const uint32_t masks[] = {0x0000ffff, 0x00ff00ff, 0x0f0f0f0f};
#pragma GCC unroll 3
    for (unsigned level = 0; level < 3; level++) {
        unsigned shift = 16 >> level, apart = shift / bits;
#pragma GCC unroll 8
        for (unsigned i = 0; i < SQUARE; i++)
            if (apart && i < 32 / bits && !(i & apart)) {
                uint32_t swapped = (words[i] ^ words[i + apart] >> shift) & masks[level];
                words[i] ^= swapped;
                words[i + apart] ^= swapped << shift;
            }
    }
}

static inline void transpose_codes(uint32_t *keys, const uint32_t *values, size_t width, unsigned bits)
{
    size_t side = 32 / bits;
    for (size_t column = 0; column < width; column += side)
        for (size_t slot = 0; slot < PAGE_TOKENS; slot += side) {
            uint32_t words[SQUARE];
            memcpy(words, values + slot / side * width + column, side * sizeof *words);
            transpose_square(words, bits);
            memcpy(keys + column / side * PAGE_TOKENS + slot, words, side * sizeof *words);
        }
}

void kv_transpose(uint8_t *keys, const uint8_t *values, struct kv_shape kv)
{
    if (kv.bits == 16)
        transpose_halves((uint16_t *)keys, (const uint16_t *)values, kv_padded_dim(kv));
    else if (kv.bits == 8)
        transpose_codes((uint32_t *)keys, (const uint32_t *)values, kv_padded_dim(kv), 8);
    else
        transpose_codes((uint32_t *)keys, (const uint32_t *)values, kv_padded_dim(kv), 4);
    size_t scales = kv_code_bytes(kv);
    memcpy(keys + scales, values + scales, kv_side_bytes(kv) - scales);
}
