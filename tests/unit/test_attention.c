/* The CPU's attention matches a plain softmax in doubles, and gives the same bits however it is chunked,
 * threaded, streamed or branched. */
#include "backend/cpu/kernels.h"
#include "base/arith.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A branch that forks at FORK keeps its tokens in every other slot, so it crosses the end of a page. */
enum { TOKENS = 140, FORK = 112, PAGES = 3, KV_HEADS = 2 };

struct test_shape {
    uint32_t head_dim, group, window;
    bool sinks, mla, chunked, gathered;
};

static const struct test_shape shapes[] = {
    {64, .group = 1},
    {128, .group = 2, .sinks = true},
    {7, .group = 3},
    {50, .group = 5, .window = 1},
    {80, .group = 1, .window = 70, .sinks = true},
    {96, .group = 7, .window = 9},
    {24, .group = 3, .window = 50, .chunked = true},
    {32, .group = 2, .gathered = true},
    {512, .group = 1, .window = 3},
    {576, .group = 1, .window = 5, .mla = true},
    {40, .group = 6, .mla = true},
};

static const float sinks[] = {-200, 3, 0.5F, 6};

struct problem {
    struct test_shape shape;
    uint32_t bits;
    struct rows queries, keys, values; /* a row for each token */
};

/* One way to compute a problem's attention. */
struct test_path {
    const char *kernels;
    unsigned threads;
    uint32_t prefill_chunk;
    bool tree_slots, streamed;
};

static float *at(struct rows rows, size_t row)
{
    return (float *)rows.data + row * rows.stride;
}

/* Numbers that a half holds exactly. */
static struct rows random_rows(uint32_t count, uint32_t width, uint64_t seed)
{
    float *data = calloc((size_t)count * width, sizeof *data);
    for (size_t i = 0; i < (size_t)count * width; i++)
        data[i] = roundf(random_float(&seed) * 1024) / 512;
    return (struct rows){cpu_buffer(data), count, width, width};
}

static struct problem problem_of(struct test_shape shape, uint32_t bits)
{
    uint64_t seed = shape.head_dim;
    struct problem p = {shape, bits,
                        .queries = random_rows(TOKENS, KV_HEADS * shape.group * shape.head_dim, seed)};
    p.keys = random_rows(TOKENS, KV_HEADS * shape.head_dim, seed + 1);
    p.values = shape.mla ? p.keys : random_rows(TOKENS, KV_HEADS * shape.head_dim, seed + 2);
    return p;
}

static void problem_free(struct problem *p)
{
    free(p->queries.data);
    if (p->values.data != p->keys.data)
        free(p->values.data);
    free(p->keys.data);
}

static size_t answer_bytes(const struct problem *p)
{
    return sizeof(float) * TOKENS * p->queries.width;
}

static void expect_head(const struct problem *p, uint32_t token, uint32_t head, double *out)
{
    uint32_t size = p->shape.head_dim, column = head / p->shape.group * size;
    double total = p->shape.sinks ? exp((double)sinks[head]) : 0;
    memset(out, 0, size * sizeof *out);
    for (uint32_t seen = 0; seen <= token; seen++) {
        if (p->shape.window && token - seen >= p->shape.window)
            continue;
        if (p->shape.window && p->shape.chunked && token / p->shape.window != seen / p->shape.window)
            continue;
        double score = 0;
        for (uint32_t i = 0; i < size; i++)
            score += (double)at(p->queries, token)[head * size + i] * at(p->keys, seen)[column + i];
        double weight = exp(score / sqrt(size));
        total += weight;
        for (uint32_t i = 0; i < size; i++)
            out[i] += weight * at(p->values, seen)[column + i];
    }
    for (uint32_t i = 0; i < size; i++)
        out[i] /= total;
}

static double *truth_of(const struct problem *p)
{
    double *truth = calloc((size_t)TOKENS * p->queries.width, sizeof *truth), *out = truth;
    for (uint32_t token = 0; token < TOKENS; token++)
        for (uint32_t head = 0; head < KV_HEADS * p->shape.group; head++, out += p->shape.head_dim)
            expect_head(p, token, head, out);
    return truth;
}

/* The root mean square of the error, relative to that of the truth. */
static double error_of(const struct problem *p, const float *answer, const double *truth)
{
    double wrong = 0, whole = 0;
    for (size_t i = 0; i < (size_t)TOKENS * p->queries.width; i++) {
        wrong += pow(answer[i] - truth[i], 2);
        whole += truth[i] * truth[i];
    }
    return sqrt(wrong / whole);
}

/* Streams the pages that lie before the span's rows and its fork, one at a time. */
static void stream_old_pages(struct device *device, const struct attention *attention, struct attn_span *span)
{
    for (; span->streamed + PAGE_TOKENS <= MIN(span->position, FORK); span->streamed += PAGE_TOKENS) {
        const buffer *layer_page = buffer_at(span->pages[span->streamed / PAGE_TOKENS], attention->kv.offset);
        struct attention streamed = *attention;
        streamed.chunk = &(struct kv_chunk){&layer_page, span->streamed, 1};
        device->attend(device, &streamed);
    }
}

static float *solve(const struct problem *p, struct test_path path, sl_work *done)
{
    sl_error error;
    struct ledger ledger = {.budget = GIB};
    struct device *device = cpu_open(path.kernels, path.threads, &ledger, &error);
    assert_ok(device, &error);
    uint32_t size = p->shape.head_dim, heads = KV_HEADS * p->shape.group, tree_slots[TOKENS - FORK];
    struct kv_shape kv = {
        KV_HEADS, size, p->bits, .offset = 128, .mla = p->shape.mla, .gathered = p->shape.gathered};
    buffer *pages[PAGES];
    for (size_t i = 0; i < PAGES; i++)
        pages[i] = calloc(1, kv.offset + KV_HEADS * kv_head_bytes(kv));
    for (uint32_t i = 0; i < COUNT_OF(tree_slots); i++)
        tree_slots[i] = FORK + 2 * i + 1;

    float *answer = calloc(1, answer_bytes(p));
    buffer *softmax_state =
        cpu_buffer(calloc((size_t)TOKENS * heads * softmax_state_width(kv), sizeof(float)));
    struct attn_span span;
    struct attention attention = {
        .kv = kv,
        .heads = heads,
        .window = p->shape.window,
        .chunked = p->shape.chunked,
        .scale = 1 / sqrtf((float)size),
        .spans = &span,
        .span_count = 1,
        .queries = rows_split(p->queries, size),
        .output = {cpu_buffer(answer), TOKENS * heads, size, size},
        .softmax_state = {softmax_state, TOKENS * heads, softmax_state_width(kv), softmax_state_width(kv)},
        .sinks = p->shape.sinks ? cpu_buffer(sinks) : NULL,
    };
    for (uint32_t token = 0; token < TOKENS; token += span.count) {
        uint32_t count = MIN(path.prefill_chunk, (path.tree_slots ? FORK : TOKENS) - token);
        span = (struct attn_span){pages, .row = token, .count = count, .position = token, .slot = token};
        if (path.tree_slots && token >= FORK)
            span = (struct attn_span){pages,
                                      .row = token,
                                      .count = 1,
                                      .position = token,
                                      .slot = tree_slots[token - FORK],
                                      .fork = FORK,
                                      .tree_slots = tree_slots};
        device->kv_store(device, &attention, p->keys, p->values);
        if (path.streamed)
            stream_old_pages(device, &attention, &span);
        device->attend(device, &attention);
    }
    if (done)
        *done = device->done;
    for (size_t i = 0; i < PAGES; i++)
        free(pages[i]);
    free(softmax_state);
    device->close(device);
    return answer;
}

static const struct test_path plain = {.threads = 1, .prefill_chunk = TOKENS};

static void assert_accurate(const struct problem *p, const float *answer, const double *truth)
{
    static const double limits[] = {[16] = 2e-6, [8] = 0.01, [4] = 0.15};
    double error = error_of(p, answer, truth);
    if (!(error < limits[p->bits]))
        fail_msg("%u bits, head size %u: an error of %g", p->bits, p->shape.head_dim, error);
}

static void assert_same(const struct problem *p, struct test_path path, const float *expected)
{
    float *answer = solve(p, path, NULL);
    assert_memory_equal(answer, expected, answer_bytes(p));
    free(answer);
}

static void assert_same_on_every_path(const struct problem *p, const float *expected)
{
    static const struct test_path paths[] = {
        {.threads = 3, .prefill_chunk = 1},
        {.threads = 1, .prefill_chunk = 3, .streamed = true},
        {.threads = 2, .prefill_chunk = 33, .tree_slots = true},
        {.threads = 8, .prefill_chunk = 56, .tree_slots = true, .streamed = true},
        {.threads = 1, .prefill_chunk = 64, .tree_slots = true, .streamed = true},
    };
    for (size_t path = 0; path < COUNT_OF(paths); path++)
        assert_same(p, paths[path], expected);
    for (size_t set = 1; kernel_set_at(set); set++)
        assert_same(p, (struct test_path){kernel_set_at(set)->name, 1, .prefill_chunk = 11}, expected);
}

static void matches_a_softmax_in_doubles_with_the_same_bits_on_every_path(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct problem p = problem_of(shapes[i], 16);
        double *truth = truth_of(&p);
        for (; p.bits >= 4; p.bits /= 2) {
            float *answer = solve(&p, plain, NULL);
            assert_accurate(&p, answer, truth);
            assert_same_on_every_path(&p, answer);
            free(answer);
        }
        free(truth);
        problem_free(&p);
    }
}

/* A query multiplies a masked slot by zero, so a NaN or an infinity there would reach it. */
static void an_extreme_token_does_not_affect_earlier_ones(void **state)
{
    (void)state;
    static const float extremes[] = {NAN, INFINITY, -INFINITY, 3e38F, 1e-40F, 0};
    for (uint32_t bits = 16; bits >= 4; bits /= 2) {
        struct problem p = problem_of(shapes[0], bits);
        float *expected = solve(&p, plain, NULL);
        for (size_t i = 0; i < COUNT_OF(extremes); i++) {
            for (uint32_t column = 0; column < p.keys.width; column++)
                at(p.keys, TOKENS - 1)[column] = at(p.values, TOKENS - 1)[column] = extremes[i];
            float *answer = solve(&p, plain, NULL);
            assert_memory_equal(answer, expected, answer_bytes(&p) / TOKENS * (TOKENS - 1));
            free(answer);
        }
        free(expected);
        problem_free(&p);
    }
}

static void work_is_counted(void **state)
{
    (void)state;
    struct problem p = problem_of((struct test_shape){64, .group = 3}, 16);
    sl_work whole, in_steps;
    free(solve(&p, plain, &whole));
    free(solve(&p, (struct test_path){NULL, 1, 1, .streamed = true}, &in_steps));
    uint64_t pairs = TOKENS * (TOKENS + 1) / 2, slot_bytes = sizeof(uint16_t) * KV_HEADS * 2 * 64;
    assert_int_equal(whole.memory_bytes, TOKENS * slot_bytes);
    assert_int_equal(in_steps.memory_bytes, pairs * slot_bytes);
    assert_int_equal(whole.float_multiply_adds, pairs * KV_HEADS * 3 * 2 * 64);
    assert_int_equal(in_steps.float_multiply_adds, whole.float_multiply_adds);
    problem_free(&p);
}

/* Long contexts. Two sequences of different lengths attend in one call, each with its last few tokens. */

enum { LONG_PAGES = 23, LONG_TOKENS = LONG_PAGES * PAGE_TOKENS, SEQUENCES = 2, LAST_TOKENS = 3 };
static const uint32_t lengths[SEQUENCES] = {LONG_TOKENS - 63, 386};

struct long_case {
    struct attention attention;
    buffer *pages[SEQUENCES][LONG_PAGES];
    struct rows entries, queries; /* an entry is both a key and a value */
};

static struct attention attention_over(const struct long_case *c, struct attn_span *spans, uint32_t count)
{
    struct attention a = c->attention;
    a.spans = spans;
    a.span_count = count;
    return a;
}

static struct device *open_device(const char *kernels, unsigned threads, struct ledger *ledger)
{
    sl_error error;
    *ledger = (struct ledger){.budget = cpu_bytes(threads)};
    struct device *device = cpu_open(kernels, threads, ledger, &error);
    assert_ok(device, &error);
    return device;
}

static void long_case_open(struct long_case *c, struct attention shape)
{
    struct ledger ledger;
    struct device *device = open_device(NULL, 1, &ledger);
    c->attention = shape;
    c->attention.scale = 1 / sqrtf((float)shape.kv.head_dim);
    c->entries = random_rows(LONG_TOKENS, shape.kv.heads * shape.kv.head_dim, 1);
    c->queries = random_rows(SEQUENCES * LAST_TOKENS * shape.heads, shape.kv.head_dim, 2);
    for (uint32_t s = 0; s < SEQUENCES; s++) {
        for (size_t i = 0; i < LONG_PAGES; i++)
            c->pages[s][i] = calloc(1, kv_part_bytes(shape.kv));
        struct attn_span span = {c->pages[s], .row = s, .count = lengths[s]};
        struct attention a = attention_over(c, &span, 1);
        device->kv_store(device, &a, c->entries, c->entries);
    }
    device->close(device);
}

static void long_case_close(struct long_case *c)
{
    for (uint32_t s = 0; s < SEQUENCES; s++)
        for (size_t i = 0; i < LONG_PAGES; i++)
            free(c->pages[s][i]);
    free(c->entries.data);
    free(c->queries.data);
}

struct long_path {
    unsigned threads;
    uint32_t chunk_pages; /* zero if nothing is streamed */
    bool by_token;        /* a call for each token, and not one for all */
    const char *kernels;
};

static void stream_chunks(struct device *device, struct attention a, struct attn_span *span, uint32_t pages)
{
    a.spans = span;
    a.span_count = 1;
    for (uint32_t page = 0, end = span->position / PAGE_TOKENS; page < end; page += pages) {
        struct kv_chunk chunk = {(const buffer *const *)span->pages + page, page * PAGE_TOKENS,
                                 MIN(pages, end - page)};
        a.chunk = &chunk;
        device->attend(device, &a);
        span->streamed = (page + chunk.count) * PAGE_TOKENS;
    }
}

/* The output overwrites the queries, as it does in MLA. */
static struct rows solve_long(const struct long_case *c, struct long_path path)
{
    struct ledger ledger;
    struct device *device = open_device(path.kernels, path.threads, &ledger);
    struct attn_span spans[SEQUENCES * LAST_TOKENS];
    uint32_t step = path.by_token ? 1 : LAST_TOKENS, count = 0;
    struct attention a = attention_over(c, spans, 0);
    a.queries = a.output = random_rows(c->queries.count, c->queries.width, 2);
    a.softmax_state = random_rows(c->queries.count, softmax_state_width(a.kv), 3);
    for (uint32_t row = 0; row < COUNT_OF(spans); row += step, count++) {
        uint32_t s = row / LAST_TOKENS, position = lengths[s] - LAST_TOKENS + row % LAST_TOKENS;
        spans[count] = (struct attn_span){c->pages[s], row, step, position, .slot = position};
        if (path.chunk_pages)
            stream_chunks(device, a, &spans[count], path.chunk_pages);
    }
    a.span_count = path.by_token ? 1 : count;
    for (; a.spans < spans + count; a.spans += a.span_count)
        device->attend(device, &a);
    free(a.softmax_state.data);
    device->close(device);
    return a.output;
}

static void assert_head_accurate(const struct long_case *c, struct rows answer, uint32_t row, uint32_t head)
{
    const struct attention *a = &c->attention;
    uint32_t s = row / LAST_TOKENS, position = lengths[s] - LAST_TOKENS + row % LAST_TOKENS;
    uint32_t size = a->kv.head_dim, column = head / (a->heads / a->kv.heads) * size;
    const float *query = at(c->queries, row * a->heads + head);
    double total = a->sinks ? exp((double)sinks[head]) : 0, sums[HEAD_DIM_LIMIT] = {0};
    for (uint32_t seen = window_start(position, a->window, a->chunked); seen <= position; seen++) {
        const float *entry = at(c->entries, s + seen) + column;
        double score = 0;
        for (uint32_t i = 0; i < size; i++)
            score += (double)query[i] * entry[i];
        double weight = exp(score / sqrt(size));
        total += weight;
        for (uint32_t i = 0; i < size; i++)
            sums[i] += weight * entry[i];
    }
    for (uint32_t i = 0; i < size; i++)
        assert_true(fabs(at(answer, row * a->heads + head)[i] - sums[i] / total) < 2e-5);
}

static void long_contexts_give_the_same_bits_however_they_are_split(void **state)
{
    (void)state;
    /* The last is so wide that its segments take several rounds. */
    const struct attention long_shapes[] = {
        {{2, 32, .bits = 16}, .heads = 4, .sinks = cpu_buffer(sinks)},
        {{2, 32, .bits = 4}, .heads = 40},
        {{1, 16, .bits = 16}, .heads = 3, .window = 300},
        {{1, 16, .bits = 16}, .heads = 3, .window = 384, .chunked = true},
        {{1, 576, .bits = 16, .mla = true}, .heads = 30},
    };
    static const struct long_path paths[] = {
        {.threads = 2, .by_token = true},  {.threads = 5},
        {.threads = 16, .by_token = true}, {.threads = 1, .chunk_pages = 3},
        {.threads = 7, .chunk_pages = 5},  {.threads = 2, .chunk_pages = 19, .by_token = true},
        {.threads = 16, .chunk_pages = 1},
    };
    for (size_t i = 0; i < COUNT_OF(long_shapes); i++) {
        struct long_case c;
        long_case_open(&c, long_shapes[i]);
        struct rows expected = solve_long(&c, (struct long_path){.threads = 1});
        for (uint32_t row = 0; c.attention.kv.bits == 16 && row < SEQUENCES * LAST_TOKENS; row++)
            assert_head_accurate(&c, expected, row, c.attention.heads - 1);
        /* After the paths come the other kernel sets, which are too slow for the wide shape. */
        for (size_t j = 0; j < COUNT_OF(paths) || (!c.attention.kv.mla && kernel_set_at(j - COUNT_OF(paths)));
             j++) {
            struct long_path path =
                j < COUNT_OF(paths)
                    ? paths[j]
                    : (struct long_path){5, .kernels = kernel_set_at(j - COUNT_OF(paths))->name};
            struct rows answer = solve_long(&c, path);
            assert_memory_equal(answer.data, expected.data, sizeof(float) * answer.count * answer.width);
            free(answer.data);
        }
        free(expected.data);
        long_case_close(&c);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matches_a_softmax_in_doubles_with_the_same_bits_on_every_path),
        cmocka_unit_test(long_contexts_give_the_same_bits_however_they_are_split),
        cmocka_unit_test(an_extreme_token_does_not_affect_earlier_ones),
        cmocka_unit_test(work_is_counted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
