/* The GPU's operations agree with the CPU's, exactly for quantized weights and otherwise within rounding, and
 * are batch-invariant. This runs on a GPU if there is one, and is built a second time with the emulator. */
#include "operations/operations.h"
#include "random_weights.h"

#include "backend/gpu.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { CPU = BASELINE, GPU = SUBJECT };

static struct gpu_info *gpu;

static int open_devices(void **state)
{
    (void)state;
    sl_error error;
    gpu = gpu_open(&error);
    for (struct test_device *b = devices; gpu && b < devices + DEVICES; b++) {
        b->device =
            b == devices ? cpu_open(NULL, 1, &b->ledger, &error) : gpu_device(gpu, &b->ledger, &error);
        test_device_start(b, &error);
    }
    if (!gpu)
        print_message("%s\n", error.message);
    return 0;
}

static int close_devices(void **state)
{
    test_devices_close(state);
    gpu_close(gpu);
    return 0;
}

/* Frees both results. */
static void assert_close(float *const results[DEVICES], size_t count, double tolerance, const char *what)
{
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow(results[GPU][i] - results[CPU][i], 2);
        size += pow(results[CPU][i], 2);
    }
    if (!(sqrt(error / size) <= tolerance))
        fail_msg("%s: off by %g", what, sqrt(error / size));
    free(results[CPU]);
    free(results[GPU]);
}

/* Matmuls */

static struct weights make_weights(enum dtype type, uint32_t rows, uint32_t columns)
{
    uint64_t seed = type;
    return random_weights((struct weights){type, NULL, rows, columns, .scales.grouping = test_grouping(type)},
                          ORDINARY, &seed);
}

/* Enough columns that each kernel loops, and ends with a partial iteration. */
static uint32_t columns_for(enum dtype type)
{
    uint32_t block = dtypes[type].block_length;
    if (block == 1)
        return type == DTYPE_F16 ? 301 : 296;
    return block == 256 ? 1280 : 576 + block + type % 2 * 512;
}

enum { ROWS = 70 };

static float *run_matmul(unsigned which, struct weights host, uint32_t count, unsigned misalignment)
{
    struct test_device *b = fresh(which);
    struct matmul_input input = {random_rows(b, count, host.columns, 1),
                                 take(b, count * matmul_input_bytes(host.columns)), 0};
    struct matmul matmul = {put_weights(b, host, misalignment), &input, random_rows(b, count, host.rows, 2)};
    b->device->matmul(b->device, &matmul, 1);
    return get(b, matmul.output);
}

/* The first count is the largest. It frees the weights. */
static void check_matmul(struct weights weights, const uint32_t *counts, size_t count_count)
{
    float *all[DEVICES] = {run_matmul(CPU, weights, *counts, 0), run_matmul(GPU, weights, *counts, 0)};
    for (unsigned i = 1; i < count_count; i++) {
        float *few = run_matmul(GPU, weights, counts[i], i * (i - 1) / 2);
        if (memcmp(few, all[GPU], sizeof(float) * weights.rows * counts[i]) != 0)
            fail_msg("%s: %u inputs give other bits", dtypes[weights.type].name, counts[i]);
        free(few);
    }
    assert_close(all, (size_t)*counts * weights.rows, dtype_is_float(weights.type) ? 5e-6 : 0,
                 dtypes[weights.type].name);
    free_weights(weights);
}

static void test_matmul(void **state)
{
    (void)state;
    fresh(GPU);
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++) {
        /* A few types of each kind fill the widest tile and start another. */
        const uint32_t counts[] = {type % 3 ? 37 : 131, 1, 3, 9};
        check_matmul(make_weights(type, ROWS, columns_for(type)), counts, COUNT_OF(counts));
    }
}

/* A matvec takes such rows in several chunks. */
static void test_long_rows(void **state)
{
    (void)state;
    fresh(GPU);
    const enum dtype types[] = {DTYPE_Q8_0, DTYPE_Q6_K, DTYPE_AFFINE_4, DTYPE_FP4_16, DTYPE_FP8};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        check_matmul(make_weights(types[i], 9, 8192 + MAX(dtypes[types[i]].block_length, 64)), &(uint32_t){2},
                     1);
}

/* Floats have a kernel for many tiles and one for few, and two matvecs. Each must give the same bits. */
static void test_float_kernels(void **state)
{
    (void)state;
    fresh(GPU);
    const uint32_t sms = MIN(gpu->sm_count, 160), counts[] = {65, 9, 2};
    const enum dtype types[] = {DTYPE_F32, DTYPE_F16, DTYPE_BF16};
    for (size_t i = 0; i < COUNT_OF(types); i++)
        check_matmul(make_weights(types[i], 64 * sms + 6, i == 2 ? 72 : 328), counts, COUNT_OF(counts));
    check_matmul(make_weights(DTYPE_BF16, 5, 10240 + 296), counts + 1, 2);
}

/* MXFP8, a scale for each row, and one for the tensor. */
static void test_fp8_groupings(void **state)
{
    (void)state;
    fresh(GPU);
    static const struct grouping groupings[] = {{SCALE_E8M0, 1, .columns = 32},
                                                {SCALE_BF16, 1, .columns = GROUP_WHOLE},
                                                {SCALE_F32, GROUP_WHOLE, GROUP_WHOLE, .skipped_rows = 1000}};
    for (uint64_t i = 0, seed = 1; i < COUNT_OF(groupings); i++) {
        struct weights weights = random_weights(
            (struct weights){DTYPE_FP8, NULL, ROWS, 296, .scales.grouping = groupings[i]}, ORDINARY, &seed);
        check_matmul(weights, (uint32_t[]){9, 3}, 2);
    }
}

static void test_dequantize_and_transposed_matmul(void **state)
{
    (void)state;
    fresh(GPU);
    for (enum dtype type = 0; type < DTYPE_LIMIT; type++) {
        uint32_t columns = columns_for(type) / 2 * 2;
        struct weights host = make_weights(type, 11, columns);
        float *dequantized[DEVICES], *transposed[DEVICES];
        for (unsigned which = 0; which < DEVICES; which++) {
            struct test_device *b = fresh(which);
            struct weights weights = put_weights(b, host, type % 2);
            struct rows rows = random_rows(b, 11, columns, 1), outputs = random_rows(b, 5, columns, 2);
            struct dequantize parts[] = {{weights_range(weights, 0, 3), rows_range(rows, 0, 3)},
                                         {weights_range(weights, 3, 8), rows_range(rows, 3, 8)}};
            b->device->dequantize(b->device, parts, COUNT_OF(parts));
            b->device->matmul_transposed(
                b->device, &(struct transposed_matmul){weights, random_rows(b, 5, 11, 3), outputs});
            dequantized[which] = get(b, rows);
            transposed[which] = get(b, outputs);
        }
        assert_close(dequantized, 11 * columns, 0, dtypes[type].name);
        assert_close(transposed, 5 * columns, 1e-6, dtypes[type].name);
        free_weights(host);
    }
}

/* Row operations */

/* Each operation depends on the one before, so a missing barrier shows too. */
static float *run_row_operations(unsigned which, uint32_t count, uint32_t width)
{
    struct test_device *b = fresh(which);
    struct device *d = b->device;
    struct rows x = random_rows(b, count, width, 1), y = random_rows(b, count, width, 2);
    const buffer *vector = random_rows(b, 1, width, 3).data;
    d->rms_norm(d, x, x, vector, 1e-5F);
    d->add(d, y, x, 0.5F);
    d->add(d, x, (struct rows){(buffer *)vector, 1, width, 0}, 1);
    d->rope(d, rows_split(x, width / 2), random_rows(b, count, 8, 4), ROPE_NEOX);
    d->rope(d, y, random_rows(b, count, 70, 5), ROPE_INTERLEAVED);
    for (enum activation activation = 0; activation <= ACTIVATION_NONE; activation++) {
        struct rows gated = random_rows(b, count, width, 6);
        d->glu(d, gated, activation == ACTIVATION_SIGMOID ? rows_columns(x, 0, 1) : x, y, activation);
        d->add(d, y, gated, 0.05F);
        d->scale(d, x, 1.2F);
    }
    d->softcap(d, x, 5);
    d->xielu(d, x,
             (const buffer *[]){vector, buffer_at(vector, 4), buffer_at(vector, 8), buffer_at(vector, 12)});
    d->modulate(d, x, x, rows_columns(y, 0, 4), vector);
    d->scale_by(d, y, vector);
    d->copy_rows(d, rows_columns(x, 1, 9), rows_columns(y, 3, 9));
    d->add(d, y, x, -0.5F);
    return get(b, y);
}

static void test_row_operations(void **state)
{
    (void)state;
    const uint32_t widths[] = {72, 1000, 2124};
    for (size_t i = 0; i < COUNT_OF(widths); i++) {
        float *single = run_row_operations(GPU, 1, widths[i]);
        float *all[DEVICES] = {run_row_operations(CPU, 110, widths[i]),
                               run_row_operations(GPU, 110, widths[i])};
        assert_memory_equal(single, all[GPU], sizeof(float) * widths[i]);
        assert_close(all, 110 * widths[i], 1e-5, "rows");
        free(single);
    }
}

static void test_top_k(void **state)
{
    (void)state;
    enum { WIDTH = 5000, K = 41 };
    struct test_device *b = fresh(GPU);
    struct rows row = random_rows(b, 1, WIDTH, 1);
    sl_token columns[TOP_K_CAPACITY];
    float values[TOP_K_CAPACITY], *all = get(b, row), least = INFINITY;
    uint32_t count = b->device->top_k(b->device, row, K, columns, values), listed = 0;
    assert_in_range(count, K, 2 * K);
    for (uint32_t i = 0; i < count; i++)
        least = fminf(least, values[i]);
    for (sl_token column = 0; column < WIDTH; column++)
        if (all[column] >= least) {
            assert_int_equal(columns[listed], column);
            assert_true(values[listed++] == all[column]);
        }
    assert_int_equal(listed, count);
    assert_int_equal(b->device->top_k(b->device, rows_columns(row, 0, 7), K, columns, values), 7);
    b->device->write(b->device, rows_columns(row, 4321, 1).data, &(float){NAN}, sizeof(float));
    assert_int_equal(b->device->top_k(b->device, row, K, columns, values), 0);
    b->device->scale(b->device, rows_columns(row, 0, 1000), 0);
    assert_int_equal(b->device->top_k(b->device, rows_columns(row, 0, 1000), 1, columns, values), 0);
    free(all);
}

/* Attention */

enum { PAGES = 4, TOKENS = 3 * PAGE_TOKENS + 9, QUERY_TOKENS = 37 };

struct attention_case {
    struct test_device *on;
    struct attention attention;
    buffer *pages[PAGES];
    struct attn_span span;
};

/* Stores TOKENS tokens in the KV cache. The last QUERY_TOKENS of them have queries. */
static void set_up_case(struct attention_case *s, unsigned which, struct attention shape)
{
    struct test_device *b = fresh(which);
    struct kv_shape kv = shape.kv;
    *s = (struct attention_case){b, shape, .span = {s->pages, 0, TOKENS, .fork = TOKENS}};
    for (size_t i = 0; i < PAGES; i++)
        s->pages[i] = filled(b, kv.offset + kv_part_bytes(kv), 0);
    struct attention *a = &s->attention;
    a->scale = 1 / sqrtf((float)kv.head_dim);
    a->spans = &s->span;
    a->span_count = 1;
    b->device->kv_store(b->device, a, random_rows(b, TOKENS, kv.heads * kv.head_dim, 1),
                        random_rows(b, TOKENS, kv.heads * kv.head_dim, 2));
    a->queries = random_rows(b, QUERY_TOKENS * a->heads, kv.head_dim, 3);
    a->output = random_rows(b, QUERY_TOKENS * a->heads, kv.head_dim, 4);
    a->softmax_state = random_rows(b, QUERY_TOKENS * a->heads, softmax_state_width(kv), 5);
    a->sinks = a->window ? random_rows(b, 1, a->heads, 6).data : NULL;
}

static float *attend_last(struct attention_case *s, uint32_t count)
{
    s->span.row = QUERY_TOKENS - count;
    s->span.count = count;
    s->span.position = s->span.slot = TOKENS - count;
    struct rows output =
        rows_range(s->attention.output, s->span.row * s->attention.heads, count * s->attention.heads);
    s->on->device->scale(s->on->device, output, NAN);
    s->on->device->attend(s->on->device, &s->attention);
    return get(s->on, output);
}

static void stream_two_pages(struct attention_case *s)
{
    struct device *device = s->on->device;
    struct kv_shape kv = s->attention.kv;
    for (uint32_t page = 0; page < 2; page++) {
        uint32_t width = (uint32_t)(kv.heads * kv_head_bytes(kv) / sizeof(float));
        float *layer_page = get(s->on, (struct rows){buffer_at(s->pages[page], kv.offset), 1, width, width});
        struct attention streamed = s->attention;
        streamed.chunk = &(struct kv_chunk){&(const buffer *){cpu_buffer(layer_page)}, page * PAGE_TOKENS, 1};
        device->attend(device, &streamed);
        s->span.streamed = (page + 1) * PAGE_TOKENS;
        free(layer_page);
    }
}

/* Moves the last token to another slot, and overwrites its old one. */
static void make_a_branch(struct attention_case *s, uint32_t *tree_slots)
{
    *tree_slots = TOKENS + 5;
    s->on->device->kv_move(s->on->device, s->pages, s->attention.kv, *tree_slots, TOKENS - 1);
    s->on->device->kv_move(s->on->device, s->pages, s->attention.kv, TOKENS - 1, 3);
    s->span.fork = TOKENS - 1;
    s->span.tree_slots = tree_slots;
}

static void assert_same_ending(struct attention_case *s, uint32_t count, const float *all)
{
    size_t row = (size_t)s->attention.heads * s->attention.kv.head_dim;
    float *some = attend_last(s, count);
    assert_memory_equal(some, all + (QUERY_TOKENS - count) * row, sizeof(float) * count * row);
    free(some);
}

static void test_attention(void **state)
{
    (void)state;
    static const struct attention shapes[] = {
        {{2, 128, .bits = 16, .offset = 256}, .heads = 8},
        {{3, 24, .bits = 16}, .heads = 3, .window = 70},
        {{1, 256, .bits = 8, .offset = 64}, .heads = 3, .window = 150},
        {{2, 80, .bits = 4}, .heads = 4},
        {{1, 32, .bits = 16, .gathered = true}, .heads = 2, .window = 90, .chunked = true},
        {{1, HEAD_DIM_LIMIT, .bits = 16, .mla = true}, .heads = 2},
        {{1, 512, .bits = 8}, .heads = 1},
    };
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        struct attention_case c;
        float *all[DEVICES];
        for (unsigned which = 0; which < DEVICES; which++) {
            set_up_case(&c, which, shapes[i]);
            all[which] = attend_last(&c, QUERY_TOKENS);
        }
        stream_two_pages(&c);
        assert_same_ending(&c, QUERY_TOKENS, all[GPU]);
        assert_same_ending(&c, 1, all[GPU]);
        c.span.streamed = 0;
        assert_same_ending(&c, 1, all[GPU]);
        uint32_t tree_slots;
        make_a_branch(&c, &tree_slots);
        assert_same_ending(&c, 1, all[GPU]);
        assert_close(all, (size_t)QUERY_TOKENS * shapes[i].heads * shapes[i].kv.head_dim,
                     shapes[i].kv.bits == 16 ? 1e-5 : 2e-3, "attention");
    }
}

/* There are so many queries that, on any GPU, the pages are not split among blocks. Unless pages are
 * streamed, they take the wide kernel. */
static void test_attention_of_a_prefill(void **state)
{
    (void)state;
    fresh(GPU);
    struct attention_case c;
    uint32_t heads = (uint32_t)divide_up(4 * gpu->sm_count, QUERY_TOKENS) * 16;
    const struct attention shapes[] = {{{1, 128, .bits = 16}, .heads = heads},
                                       {{2, 40, .bits = 16, .offset = 64}, .heads = heads, .window = 70}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        set_up_case(&c, GPU, shapes[i]);
        float *all = attend_last(&c, QUERY_TOKENS);
        stream_two_pages(&c);
        assert_same_ending(&c, QUERY_TOKENS, all);
        c.span.streamed = 0;
        assert_same_ending(&c, 1, all);
        free(all);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(test_matmul),
                                       cmocka_unit_test(test_long_rows),
                                       cmocka_unit_test(test_float_kernels),
                                       cmocka_unit_test(test_fp8_groupings),
                                       cmocka_unit_test(test_dequantize_and_transposed_matmul),
                                       cmocka_unit_test(test_row_operations),
                                       cmocka_unit_test(test_top_k),
                                       cmocka_unit_test(test_attention),
                                       cmocka_unit_test(test_attention_of_a_prefill),
                                       EACH_OPERATION_TEST(LIST_TEST)};
    return cmocka_run_group_tests(tests, open_devices, close_devices);
}
