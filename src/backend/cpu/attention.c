/* The CPU's paged KV cache, and attention over it. kernels.h has the layout of a page. What a slot holds
 * depends only on its own token, so slots can be moved and gathered. */
#include "backend/cpu/cpu.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* One slot of one head. */
struct kv_slot {
    uint8_t *page;
    uint32_t slot; /* within the page */
};

static struct kv_slot kv_slot_of(buffer *const *pages, struct kv_shape kv, uint32_t head, uint32_t slot)
{
    return (struct kv_slot){cpu_memory(pages[slot / PAGE_TOKENS]) + kv.offset + head * kv_head_bytes(kv),
                            slot % PAGE_TOKENS};
}

typedef float f32x4 __attribute__((vector_size(16), aligned(4), may_alias));

/* Below 16 bits, the cache holds keys and values after a Hadamard transform. That spreads an outlier over all
 * the columns, so that it does not set its group's scale. The transform is orthogonal and its own inverse:
 * applying it to the queries leaves the scores unchanged, and applying it to the output undoes it. */
static void hadamard(float *row, struct kv_shape kv)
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

static enum kv_side last_side(struct kv_shape kv)
{
    return kv.mla ? KV_KEYS : KV_VALUES;
}

/* One slot's key or value, outside its page. */
struct kv_vector {
    uint16_t halves[HEAD_DIM_LIMIT]; /* the columns, or below 16 bits the scales of the codes */
    int8_t codes[HEAD_DIM_LIMIT];
};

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
    if (side == KV_KEYS)
        return (struct f16_span){(uint16_t *)matrix + at.slot, width, PAGE_TOKENS};
    return (struct f16_span){(uint16_t *)matrix + at.slot * width, width, 1};
}

/* A key's codes fill whole words, PAGE_TOKENS apart. A value's take the same bits of consecutive words. */
static uint32_t *first_word(struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = (uint32_t *)(at.page + kv_side_offset(kv, side));
    return words + (side == KV_KEYS ? at.slot : at.slot * kv.bits / 32 * kv_padded_dim(kv));
}

static void read_codes(int8_t *codes, struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    const uint32_t *words = first_word(at, kv, side);
    for (uint32_t i = 0; i < kv_padded_dim(kv); i++) {
        uint32_t top = side == KV_KEYS ? words[i * kv.bits / 32 * PAGE_TOKENS] << i * kv.bits % 32
                                       : words[i] << at.slot * kv.bits % 32;
        codes[i] = (int8_t)((int32_t)top >> (32 - kv.bits));
    }
}

static void write_codes(const int8_t *codes, struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    uint32_t *words = first_word(at, kv, side), mask = (1U << kv.bits) - 1, width = kv_padded_dim(kv);
    if (side == KV_KEYS) {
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

static void vector_read(struct kv_vector *vector, struct kv_slot at, struct kv_shape kv, enum kv_side side)
{
    struct f16_span halves = halves_of(at, kv, side);
    for (size_t i = 0; i < halves.count; i++)
        vector->halves[i] = halves.first[i * halves.stride];
    if (kv.bits < 16)
        read_codes(vector->codes, at, kv, side);
}

static void vector_write(const struct kv_vector *vector, struct kv_slot at, struct kv_shape kv,
                         enum kv_side side)
{
    struct f16_span halves = halves_of(at, kv, side);
    for (size_t i = 0; i < halves.count; i++)
        halves.first[i * halves.stride] = vector->halves[i];
    if (kv.bits < 16)
        write_codes(vector->codes, at, kv, side);
}

static void slot_copy(struct kv_slot to, struct kv_slot from, struct kv_shape kv)
{
    struct kv_vector vector = {0};
    for (enum kv_side side = KV_KEYS; side <= last_side(kv); side++) {
        vector_read(&vector, from, kv, side);
        vector_write(&vector, to, kv, side);
    }
}

static void cpu_kv_move(struct device *device, buffer *const *pages, struct kv_shape kv, uint32_t to,
                        uint32_t from)
{
    (void)device;
    for (uint32_t head = 0; head < kv.heads; head++)
        slot_copy(kv_slot_of(pages, kv, head, to), kv_slot_of(pages, kv, head, from), kv);
}

static void vector_encode(const struct kernel_set *kernels, struct kv_vector *vector, const float *head,
                          struct kv_shape kv)
{
    float row[HEAD_DIM_LIMIT];
    uint32_t width = kv_padded_dim(kv);
    memcpy(row, head, kv.head_dim * sizeof *row);
    memset(row + kv.head_dim, 0, (width - kv.head_dim) * sizeof *row);
    hadamard(row, kv);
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

/* MLA. A page holds only the keys' side, so attention transposes it into the values' layout as it reads. */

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

static void transpose_halves(uint16_t *values, const uint16_t *keys, size_t width)
{
    for (size_t column = 0; column < width; column += SQUARE)
        for (size_t slot = 0; slot < PAGE_TOKENS; slot += SQUARE) {
            u16x8 a[SQUARE], b[SQUARE];
#pragma GCC unroll 8
            for (size_t i = 0; i < SQUARE; i++)
                a[i] = *(const u16x8 *)(keys + (column + i) * PAGE_TOKENS + slot);
            interleave(b, a);
            interleave(a, b);
            interleave(b, a);
#pragma GCC unroll 8
            for (size_t i = 0; i < SQUARE; i++)
                *(u16x8 *)(values + (slot + i) * width + column) = b[i];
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

static inline void transpose_codes(uint32_t *values, const uint32_t *keys, size_t width, unsigned bits)
{
    size_t side = 32 / bits;
    for (size_t column = 0; column < width; column += side)
        for (size_t slot = 0; slot < PAGE_TOKENS; slot += side) {
            uint32_t words[SQUARE];
            memcpy(words, keys + column / side * PAGE_TOKENS + slot, side * sizeof *words);
            transpose_square(words, bits);
            memcpy(values + slot / side * width + column, words, side * sizeof *words);
        }
}

static void keys_as_values(uint8_t *values, const uint8_t *keys, struct kv_shape kv)
{
    if (kv.bits == 16)
        transpose_halves((uint16_t *)values, (const uint16_t *)keys, kv_padded_dim(kv));
    else if (kv.bits == 8)
        transpose_codes((uint32_t *)values, (const uint32_t *)keys, kv_padded_dim(kv), 8);
    else
        transpose_codes((uint32_t *)values, (const uint32_t *)keys, kv_padded_dim(kv), 4);
    size_t scales = kv_code_bytes(kv);
    memcpy(values + scales, keys + scales, kv_side_bytes(kv) - scales);
}

/* Attention. A task is a block of one sequence's queries that share a KV head. It reads each page once for
 * all of them, even where they lie on different branches of a draft tree. */

struct attention_tasks {
    struct cpu_device *cpu;
    const struct attention *attention;
    uint32_t block_queries;
};

/* Neighbouring spans of one sequence. Their queries for one KV head are numbered token by token. */
struct seq_group {
    const struct attn_span *first, *end;
    uint32_t queries;
};

struct attn_query {
    const struct attn_span *span;
    uint32_t position;
    size_t row; /* in the attention's queries, output and softmax_state */
};

/* One task's queries. */
struct query_block {
    const struct attention_tasks *tasks;
    struct cpu_workspace *workspace;
    uint32_t head, count;
    struct attn_query queries[QUERY_LIMIT];
};

static uint32_t gqa_group(const struct attention *a)
{
    return a->heads / a->kv.heads;
}

/* The group that starts at `first`. Past the last span, it has no queries. */
static struct seq_group seq_group_at(const struct attention *a, const struct attn_span *first)
{
    struct seq_group seq = {first, first, 0};
    for (; seq.end < a->spans + a->span_count && seq.end->pages == first->pages; seq.end++)
        seq.queries += seq.end->count * gqa_group(a);
    return seq;
}

static uint8_t slot_within(uint32_t position, uint32_t page_start)
{
    return (uint8_t)MIN(saturating_sub(position, page_start), PAGE_TOKENS);
}

static const uint8_t *page_at(const struct query_block *block, uint32_t start)
{
    const struct kv_chunk *chunk = block->tasks->attention->chunk;
    struct kv_shape kv = block->tasks->attention->kv;
    if (!chunk)
        return kv_slot_of(block->queries->span->pages, kv, block->head, start).page;
    return cpu_memory(chunk->layer_pages[(start - chunk->position) / PAGE_TOKENS]) +
           block->head * kv_head_bytes(kv);
}

static bool branches_in(const struct attn_span *span, uint32_t page_start)
{
    return span->tree_slots && page_start + PAGE_TOKENS > span->fork;
}

/* Copies a page, and gathers a tree branch's own slots into the places of their positions. */
static const uint8_t *gather_branch(const struct query_block *block, const struct attn_span *span,
                                    uint32_t start)
{
    struct kv_shape kv = block->tasks->attention->kv;
    uint8_t *copy = block->workspace->gathered_page;
    memcpy(copy, page_at(block, start), kv_head_bytes(kv));
    uint32_t end = MIN(start + PAGE_TOKENS, span->position + span->count);
    for (uint32_t p = MAX(start, span->fork); p < end; p++)
        if (span->tree_slots[p - span->fork] != p)
            slot_copy((struct kv_slot){copy, p - start},
                      kv_slot_of(span->pages, kv, block->head, span->tree_slots[p - span->fork]), kv);
    return copy;
}

static const uint8_t *values_of(const struct query_block *block, const uint8_t *keys)
{
    struct kv_shape kv = block->tasks->attention->kv;
    if (!kv.mla)
        return keys + kv_side_offset(kv, KV_VALUES);
    uint8_t *copy = block->workspace->gathered_page + kv_side_offset(kv, KV_VALUES);
    keys_as_values(copy, keys, kv);
    return copy;
}

/* Queries share the page, except that a tree branch with slots of its own in it needs its own copy. */
static void attend_page(const struct query_block *block, uint32_t start, const uint8_t *next_page)
{
    for (uint32_t first = 0, end; first < block->count; first = end) {
        const struct attn_span *span = block->queries[first].span;
        bool on_branch = branches_in(span, start);
        for (end = first + 1; end < block->count; end++)
            if (block->queries[end].span != span &&
                (on_branch || branches_in(block->queries[end].span, start)))
                break;
        const uint8_t *keys = on_branch ? gather_branch(block, span, start) : page_at(block, start);
        block->tasks->cpu->kernels->attend_page(&block->workspace->softmax, first, end, keys,
                                                values_of(block, keys), next_page);
    }
}

static void attend_pages(const struct query_block *block)
{
    struct softmax_state *state = &block->workspace->softmax;
    struct visible_range visible[QUERY_LIMIT], all = {UINT32_MAX, 0};
    for (uint32_t q = 0; q < block->count; q++) {
        visible[q] =
            attention_visible(block->tasks->attention, block->queries[q].span, block->queries[q].position);
        all = visible_union(all, visible[q]);
    }
    for (uint32_t start = (uint32_t)round_down(all.start, PAGE_TOKENS); start < all.end;
         start += PAGE_TOKENS) {
        for (uint32_t q = 0; q < block->count; q++) {
            state->first[q] = slot_within(visible[q].start, start);
            state->end[q] = slot_within(visible[q].end, start);
        }
        attend_page(block, start,
                    page_at(block, start + PAGE_TOKENS < all.end ? start + PAGE_TOKENS : start));
    }
}

/* A row of attention->softmax_state is a query's acc [kv_padded_dim], then its sum [SUM_LANES], then its
 * max. */
static void begin_query(const struct query_block *block, uint32_t q)
{
    const struct attention *a = block->tasks->attention;
    struct softmax_state *state = &block->workspace->softmax;
    uint32_t dim = a->kv.head_dim, width = kv_padded_dim(a->kv);
    float *query = state->queries + q * width, *acc = state->acc + q * width;
    block->tasks->cpu->kernels->scale(query, row_at(a->queries, block->queries[q].row), a->scale, NULL, dim);
    memset(query + dim, 0, (width - dim) * sizeof *query);
    hadamard(query, a->kv);
    if (block->queries[q].span->streamed) {
        const float *saved = row_at(a->softmax_state, block->queries[q].row);
        memcpy(acc, saved, width * sizeof *acc);
        memcpy(state->sum[q], saved + width, sizeof *state->sum);
        state->max[q] = saved[width + SUM_LANES];
    } else {
        memset(acc, 0, width * sizeof *acc);
        memset(state->sum[q], 0, sizeof *state->sum);
        /* A sink counts as the first key: its logit is the maximum so far, and its weight is 1. */
        state->max[q] = a->sinks ? ((const float *)a->sinks)[block->queries[q].row % a->heads] : -FLT_MAX;
        state->sum[q][0] = a->sinks ? 1 : 0;
    }
}

static void end_query(const struct query_block *block, uint32_t q)
{
    const struct attention *a = block->tasks->attention;
    struct softmax_state *state = &block->workspace->softmax;
    uint32_t width = kv_padded_dim(a->kv);
    float *acc = state->acc + q * width;
    if (a->chunk) {
        float *saved = row_at(a->softmax_state, block->queries[q].row);
        memcpy(saved, acc, width * sizeof *acc);
        memcpy(saved + width, state->sum[q], sizeof *state->sum);
        saved[width + SUM_LANES] = state->max[q];
    } else {
        hadamard(acc, a->kv);
        block->tasks->cpu->kernels->scale(row_at(a->output, block->queries[q].row), acc,
                                          1 / sum_partials(state->sum[q]), NULL, a->kv.head_dim);
    }
}

/* Fills the block with the queries from number `index` on, counted from the start of `span`. */
static void list_queries(struct query_block *block, const struct attn_span *span, uint32_t index)
{
    const struct attention *a = block->tasks->attention;
    uint32_t group = gqa_group(a);
    for (uint32_t q = 0; q < block->count; q++, index++) {
        for (; index >= span->count * group; span++)
            index -= span->count * group;
        size_t row = span->row + index / group;
        block->queries[q] = (struct attn_query){span, span->position + index / group,
                                                row * a->heads + block->head * group + index % group};
    }
}

static uint32_t blocks_of(const struct attention_tasks *tasks, struct seq_group seq)
{
    return (uint32_t)divide_up(seq.queries, tasks->block_queries);
}

/* Tasks are numbered by sequence, then KV head, then block of queries. */
static void attend_task(void *context, uint32_t task, unsigned thread)
{
    const struct attention_tasks *tasks = context;
    const struct attention *a = tasks->attention;
    struct seq_group seq = seq_group_at(a, a->spans);
    for (; task >= blocks_of(tasks, seq) * a->kv.heads; seq = seq_group_at(a, seq.end))
        task -= blocks_of(tasks, seq) * a->kv.heads;

    struct cpu_workspace *workspace = &tasks->cpu->workspaces[thread];
    uint32_t blocks = blocks_of(tasks, seq), first = task % blocks * tasks->block_queries;
    struct query_block block = {tasks, workspace, .head = task / blocks,
                                .count = MIN(tasks->block_queries, seq.queries - first)};
    workspace->softmax.kv = a->kv;
    workspace->softmax.queries = workspace->queries;
    workspace->softmax.acc = workspace->acc;
    list_queries(&block, seq.first, first);
    for (uint32_t q = 0; q < block.count; q++)
        begin_query(&block, q);
    attend_pages(&block);
    for (uint32_t q = 0; q < block.count; q++)
        end_query(&block, q);
}

static uint32_t count_tasks(const struct attention_tasks *tasks)
{
    const struct attention *a = tasks->attention;
    uint32_t blocks = 0;
    for (struct seq_group seq = seq_group_at(a, a->spans); seq.queries; seq = seq_group_at(a, seq.end))
        blocks += blocks_of(tasks, seq);
    return blocks * a->kv.heads;
}

/* Blocks shrink until every thread has one. They stay multiples of four, which the kernel takes at once. */
static void cpu_attend(struct device *device, const struct attention *attention)
{
    struct attention_tasks tasks = {cpu_of(device), attention, .block_queries = QUERY_LIMIT};
    while (tasks.block_queries > 1 && count_tasks(&tasks) < tasks.cpu->threads) {
        uint32_t half = tasks.block_queries / 2;
        tasks.block_queries = tasks.block_queries > 4 ? (uint32_t)round_up(half, 4) : half;
    }
    pool_run(tasks.cpu->pool, count_tasks(&tasks), attend_task, &tasks);
    work_count_attention(&device->done, attention);
}

void cpu_provide_attention(struct device *device)
{
    device->kv_store = cpu_kv_store;
    device->kv_move = cpu_kv_move;
    device->attend = cpu_attend;
}
