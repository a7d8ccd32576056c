/* The arithmetic of the CPU's attention, for a block of one sequence's queries that share a KV head. A block
 * reads each page once for all of them, even where they lie on different branches of a draft tree.
 *
 * The context is cut by position into segments. Each has a softmax of its own, and they are folded into the
 * total in order. So it changes no bit which thread computes a segment. A block lives in one thread's
 * workspace, and attention.c decides which steps each task takes. */
#pragma once

#include "backend/cpu/cpu.h"

/* Four KV heads then give 16 threads a segment each from 512 tokens on. Shorter segments would cost more in
 * folding. Any multiple of PAGE_TOKENS works, with a new ARITHMETIC_REVISION. */
enum { SEGMENT_TOKENS = 2 * PAGE_TOKENS };

/* The segments from `first` up to `end`. */
struct segment_range {
    uint32_t first, end;
};

/* There is always at least one, in which a streamed sequence resumes. */
static inline struct segment_range segments_of(struct visible_range visible)
{
    uint32_t first = visible.start / SEGMENT_TOKENS;
    return (struct segment_range){first, MAX((uint32_t)divide_up(visible.end, SEGMENT_TOKENS), first + 1)};
}

struct attn_query {
    const struct attn_span *span;
    size_t row; /* in the attention's queries, output and softmax_state */
    struct visible_range visible;
};

struct query_block {
    const struct attention *attention;
    const struct kernel_set *kernels;
    struct cpu_workspace *workspace;
    uint32_t head, count;

    /* query_block_open sets these. */
    struct visible_range visible; /* to any of the queries */
    struct attn_query queries[QUERY_LIMIT];
};

static inline uint32_t gqa_group(const struct attention *a)
{
    return a->heads / a->kv.heads;
}

/* Lists the queries from number `index` on. A KV head's are numbered token by token from the start of `span`.
 */
void query_block_open(struct query_block *block, const struct attn_span *span, uint32_t index);

/* Starts the total: empty, with a sink, or as the last chunk left it. */
void query_block_begin_total(const struct query_block *block);

/* Readies the queries and the segment's sums. A call's `first` segment goes on from where the last chunk
 * stopped. */
void query_block_begin_segments(const struct query_block *block, bool first);

void query_block_attend(const struct query_block *block, uint32_t segment);

/* Folds the segment into the total and clears it, unless a chunk ends inside it. */
void query_block_fold(const struct query_block *block, uint32_t segment);

/* Writes the output, or after a chunk the softmax_state. */
void query_block_finish(const struct query_block *block);

/* These move the segment's sums or the total's to and from rows of softmax_sums_width, one for each query. */
void query_block_save(const struct query_block *block, const struct softmax_sums *sums, struct rows to);
void query_block_load(const struct query_block *block, struct softmax_sums *sums, struct rows from);
