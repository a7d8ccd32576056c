/* Every kernel set gives the reference's bits, with any number of threads and any batch. The reference is
 * checked against exact arithmetic. */
#include "random_weights.h"
#include "support.h"

#include "backend/cpu/kernels.h"
#include "backend/half.h"
#include "base/arith.h"

#include <stdlib.h>

static struct device *open_cpu(const struct kernel_set *set, unsigned threads, struct ledger *ledger)
{
    sl_error error;
    *ledger = (struct ledger){.budget = GIB};
    struct device *device = cpu_open(set->name, threads, ledger, &error);
    assert_ok(device, &error);
    return device;
}

static struct rows rows_of(const float *values, uint32_t count, uint32_t width)
{
    return (struct rows){cpu_buffer(values), count, width, width};
}

static float *run_matmul(const struct kernel_set *set, unsigned threads, struct weights weights,
                         struct rows input)
{
    uint32_t count = input.count;
    struct ledger ledger;
    struct device *device = open_cpu(set, threads, &ledger);
    struct matmul_input operand = {input, aligned_alloc(64, input.count * matmul_input_bytes(input.width)),
                                   0};
    float *output = calloc((size_t)count * weights.rows, sizeof *output);
    device->matmul(device,
                   &(struct matmul){weights, &operand, .output = rows_of(output, count, weights.rows)}, 1);
    for (size_t i = 0; i < (size_t)count * weights.rows; i++)
        if (isnan(output[i])) /* which NaN an operation gives is up to the CPU */
            output[i] = NAN;
    free(operand.workspace);
    device->close(device);
    assert_int_equal(ledger.used, 0);
    return output;
}

static void assert_near_exact(const float *actual, struct weights weights, const float *input)
{
    float *row = calloc(weights.columns, sizeof *row);
    double error = 0, size = 0;
    for (size_t r = 0; r < weights.rows; r++) {
        struct weights line = weights_range(weights, (uint32_t)r, 1);
        reference_dequantize_row(row, &line, 0, weights.columns);
        double exact = 0;
        for (size_t c = 0; c < weights.columns; c++)
            exact += (double)row[c] * input[c];
        error += (actual[r] - exact) * (actual[r] - exact);
        size += exact * exact;
    }
    double tolerance = input_format(weights.type) == INPUT_F32 ? 1e-6 : 1e-2;
    assert_true(sqrt(error / size) < (dtype_is_bare(weights.type) ? 1e-5 : tolerance));
    free(row);
}

static void check_grouped(enum dtype type, struct grouping grouping, uint32_t rows, uint32_t columns,
                          uint32_t count, enum filling filling)
{
    uint64_t seed = type + 100 * columns;
    struct weights weights = random_weights(
        (struct weights){type, NULL, rows, columns, .scales.grouping = grouping}, filling, &seed);
    float *input = random_floats((size_t)count * columns, 3, &seed);
    /* Whole numbers that peak at 127 in every block lose nothing as 8 bits. */
    for (size_t c = 0; dtype_is_bare(type) && c < columns; c++)
        input[c] = c % 32 ? roundf(input[c] * 40) : 127;
    /* The largest sums, for the first input and for the last, which is also multiplied alone. */
    for (size_t c = 0; filling == EXTREME && c < columns; c++) {
        input[c] = -3;
        input[(size_t)(count - 1) * columns + c] = 3;
    }
    float *expected = run_matmul(&reference_kernels, 1, weights, rows_of(input, count, columns));
    if (filling != HOSTILE)
        assert_near_exact(expected, weights, input);

    for (size_t s = 0; kernel_set_at(s); s++)
        for (uint32_t n = count; n; n = MIN(n - 1, 13)) {
            const struct kernel_set *set = kernel_set_at(s);
            float *actual =
                run_matmul(set, 1 + n % 3, weights, rows_range(rows_of(input, count, columns), count - n, n));
            assert_memory_equal(actual, expected + (size_t)(count - n) * rows, sizeof *actual * n * rows);
            free(actual);
            if (set == &reference_kernels)
                break;
        }
    free(expected);
    free(input);
    free_weights(weights);
}

static void check_matmul(enum dtype type, uint32_t rows, uint32_t columns, uint32_t count,
                         enum filling filling)
{
    check_grouped(type, (struct grouping){0}, rows, columns, count, filling);
}

static void matmuls_have_the_same_bits(void **state)
{
    (void)state;
    for (enum dtype type = 0; type < DTYPE_COUNT; type++) {
        uint32_t block = dtypes[type].block_length, least = MAX(block, type == DTYPE_F8_E4M3 ? 32 : 16);
        check_matmul(type, 64, 512, 13, ORDINARY);
        check_matmul(type, 256, 256, 4, EXTREME);
        check_matmul(type, 512, least, 2, HOSTILE);
        check_matmul(type, 71, 256 + least * 3, 5, ORDINARY);
        check_grouped(type, (struct grouping){.factor = type > DTYPE_BF16 ? FACTOR_MULTIPLIES : FACTOR_NONE},
                      53, 256, 3, ORDINARY);
        if (block > 1) /* so wide that even one input leaves a last task of fewer rows than lanes */
            check_matmul(type, 35, 4096, 2, ORDINARY);
        check_matmul(type, 33, block * 3, MATMUL_INPUT_LIMIT + 3, ORDINARY);
    }
}

/* Successive indices go through a type's kinds of scale and sizes of group. */
static struct grouping some_grouping(enum dtype type, unsigned index)
{
    if (type == DTYPE_FP4)
        return (struct grouping){SCALE_E8M0, 1, .columns = 32};
    if (type == DTYPE_FP4_16)
        return (struct grouping){SCALE_E4M3, 1, 16, .factor = (enum factor)(index % 3)};
    struct grouping grouping = {(enum scale_type)(index % 3), 1, .columns = 32U << (index + index / 3) % 3};
    if (type == DTYPE_FP8) {
        grouping.rows = index % 2 ? 128 : 12;
        grouping.skipped_rows = index;
    }
    return grouping;
}

static void matmuls_with_separate_scales_have_the_same_bits(void **state)
{
    (void)state;
    static const struct {
        uint32_t rows, columns, count;
        enum filling filling;
    } cases[] = {
        {35, 4096, 2, ORDINARY}, {256, 256, 4, EXTREME}, {53, 1152, 13, ORDINARY},
        {512, 64, 2, HOSTILE},   {512, 128, 2, HOSTILE}, {71, 352, 5, ORDINARY},
        {15, 384, 3, ORDINARY},  {512, 64, 2, HOSTILE},  {33, 128, MATMUL_INPUT_LIMIT + 3, ORDINARY},
    };
    for (enum dtype type = DTYPE_COUNT; type < DTYPE_LIMIT; type++)
        for (unsigned i = 0; i < COUNT_OF(cases); i++)
            check_grouped(type, some_grouping(type, i), cases[i].rows, cases[i].columns, cases[i].count,
                          cases[i].filling);

    /* MXFP8, DeepSeek's blocks, a scale for each row, and one for the tensor. */
    static const struct grouping fp8[] = {{SCALE_E8M0, 1, .columns = 32},
                                          {SCALE_E8M0, 32, 32, .skipped_rows = 16},
                                          {SCALE_BF16, 1, .columns = GROUP_WHOLE},
                                          {SCALE_F32, GROUP_WHOLE, GROUP_WHOLE, .skipped_rows = 1000}};
    for (unsigned i = 0; i < COUNT_OF(fp8); i++) {
        check_grouped(DTYPE_FP8, fp8[i], 71, 1120, 3, ORDINARY);
        check_grouped(DTYPE_FP8, fp8[i], 512, 64, 2, HOSTILE);
    }
    check_grouped(DTYPE_INT4, fp8[2], 71, 1120, 3, ORDINARY);
}

/* The three types' quantized inputs overwrite each other. */
static void batched_matmuls_match_single_ones(void **state)
{
    (void)state;
    enum { HEIGHT = 70, COUNT = 3, TYPES = 3, BATCH = 5 };
    uint64_t seed = 1;
    struct rows input = rows_of(random_floats((size_t)COUNT * SUPER_BLOCK, 3, &seed), COUNT, SUPER_BLOCK);
    struct weights weights[TYPES] = {
        {DTYPE_Q8_0, NULL, HEIGHT, .columns = SUPER_BLOCK},
        {DTYPE_FP4, NULL, HEIGHT, SUPER_BLOCK, .scales.grouping = some_grouping(DTYPE_FP4, 0)},
        {DTYPE_Q4_K, NULL, HEIGHT, .columns = SUPER_BLOCK}};
    float *expected[TYPES];
    for (size_t i = 0; i < TYPES; i++) {
        weights[i] = random_weights(weights[i], ORDINARY, &seed);
        expected[i] = run_matmul(&reference_kernels, 1, weights[i], input);
    }
    for (size_t set = 0; kernel_set_at(set); set++) {
        struct ledger ledger;
        struct device *device = open_cpu(kernel_set_at(set), 2, &ledger);
        struct matmul_input operand = {input, aligned_alloc(64, COUNT * matmul_input_bytes(SUPER_BLOCK)), 0};
        float outputs[BATCH][COUNT][HEIGHT];
        struct matmul matmuls[BATCH];
        for (size_t p = 0; p < BATCH; p++)
            matmuls[p] = (struct matmul){weights[p % TYPES], &operand, rows_of(*outputs[p], COUNT, HEIGHT)};
        device->matmul(device, matmuls, BATCH);
        for (size_t p = 0; p < BATCH; p++)
            assert_memory_equal(outputs[p], expected[p % TYPES], sizeof *outputs);
        free(operand.workspace);
        device->close(device);
    }
    for (size_t i = 0; i < TYPES; i++) {
        free_weights(weights[i]);
        free(expected[i]);
    }
    free(input.data);
}

/* Transposed matmuls. No size is a whole number of tiles, bands, vectors or blocks of inputs. */
enum { DEPTH = 37, COLUMNS = 2 * SUPER_BLOCK + 22, INPUTS = 35 };

static void check_transposed(const struct kernel_set *set, enum dtype type)
{
    uint64_t seed = type;
    float inputs[INPUTS][DEPTH], *weights = calloc((size_t)DEPTH * COLUMNS, sizeof *weights);
    float *outputs = calloc((size_t)INPUTS * COLUMNS, sizeof *outputs);
    uint16_t *stored = calloc((size_t)DEPTH * COLUMNS, sizeof *stored);
    for (size_t i = 0; i < (size_t)DEPTH * COLUMNS; i++)
        stored[i] = (uint16_t)((random_next(&seed) & 0x83ff) | 0x3c00);
    reference_dequantize(weights, type, (const uint8_t *)stored, DEPTH * COLUMNS);
    for (size_t i = 0; i < (size_t)INPUTS * DEPTH; i++)
        inputs[i / DEPTH][i % DEPTH] = random_float(&seed);

    struct ledger ledger;
    struct device *device = open_cpu(set, 2, &ledger);
    struct transposed_matmul matmul = {.weights = {type, cpu_buffer(stored), DEPTH, .columns = COLUMNS},
                                       .input = rows_of(*inputs, INPUTS, DEPTH),
                                       .output = rows_of(outputs, INPUTS, COLUMNS)};
    device->matmul_transposed(device, &matmul);
    device->close(device);

    for (size_t row = 0; row < INPUTS; row++)
        for (size_t column = 0; column < COLUMNS; column++) {
            float sum = 0;
            for (size_t k = 0; k < DEPTH; k++)
                sum = fmaf(weights[k * COLUMNS + column], inputs[row][k], sum);
            assert_memory_equal(&outputs[row * COLUMNS + column], &sum, sizeof sum);
        }
    free(stored);
    free(outputs);
    free(weights);
}

static void transposed_matmuls_add_in_order(void **state)
{
    (void)state;
    for (size_t set = 0; kernel_set_at(set); set++) {
        check_transposed(kernel_set_at(set), DTYPE_BF16);
        check_transposed(kernel_set_at(set), DTYPE_F16);
    }
}

/* The input is the identity, so each output is one weight. The tiles and bands both cut across the groups. */
static void transposed_matmuls_find_each_weights_scale(void **state)
{
    (void)state;
    enum { GROUP_ROWS = 8, GROUP_COLUMNS = 128, SKIPPED = 5, ONE = 0x38 };
    static float scales[(SKIPPED + DEPTH) / GROUP_ROWS + 1][COLUMNS / GROUP_COLUMNS + 1];
    static float identity[DEPTH][DEPTH], outputs[DEPTH][COLUMNS];
    static uint8_t codes[DEPTH][COLUMNS];
    memset(codes, ONE, sizeof codes);
    for (size_t i = 0; i < sizeof scales / sizeof(float); i++)
        scales[i / COUNT_OF(*scales)][i % COUNT_OF(*scales)] = (float)i;
    for (size_t i = 0; i < DEPTH; i++)
        identity[i][i] = 1;

    struct ledger ledger;
    struct device *device = open_cpu(kernel_set_at(0), 1, &ledger);
    struct grouping grouping = {SCALE_F32, GROUP_ROWS, GROUP_COLUMNS, .skipped_rows = SKIPPED};
    struct transposed_matmul matmul = {.weights = {DTYPE_FP8, cpu_buffer(codes), DEPTH, .columns = COLUMNS,
                                                   .scales = {grouping, .steps = cpu_buffer(scales)}},
                                       .input = rows_of(*identity, DEPTH, DEPTH),
                                       .output = rows_of(*outputs, DEPTH, COLUMNS)};
    device->matmul_transposed(device, &matmul);
    device->close(device);
    for (size_t row = 0; row < DEPTH; row++)
        for (size_t column = 0; column < COLUMNS; column++)
            assert_true(outputs[row][column] == scales[(SKIPPED + row) / GROUP_ROWS][column / GROUP_COLUMNS]);
}

enum { ROWS = 5, KEY_HEADS = 2, VALUE_HEADS = 4, CONV_KERNEL = 4 };

/* Runs the remaining operations in a chain, so that a difference in any of them reaches the end. */
static float *run_row_operations(const struct kernel_set *set, unsigned threads, uint32_t size, size_t *bytes)
{
    struct ledger ledger;
    struct device *device = open_cpu(set, threads, &ledger);
    uint64_t seed = size;
    uint32_t width = (2 * KEY_HEADS + VALUE_HEADS) * size, value_width = VALUE_HEADS * size;
    float *x = random_floats((size_t)ROWS * width, 30, &seed),
          *y = random_floats((size_t)ROWS * width, 1, &seed);
    float *states = random_floats((size_t)(CONV_KERNEL + size) * width, 1, &seed);
    struct rows a = rows_of(x, ROWS, width), b = rows_of(y, ROWS, width);

    for (enum activation activation = 0; activation <= ACTIVATION_NONE; activation++) {
        device->glu(device, b, a, b, activation);
        device->rms_norm(device, b, b, NULL, 1e-5F);
        device->add(device, a, b, 0.3F);
    }
    device->rms_norm(device, a, a, b.data, 1e-5F);
    device->scale(device, b, 0.01F);
    for (enum rope_style rope_style = 0; rope_style <= ROPE_INTERLEAVED; rope_style++)
        device->rope(device, rows_split(a, size), rows_columns(b, 0, size / 2 * 2), rope_style);
    device->glu(device, a, rows_columns(b, 1, 1), a, ACTIVATION_SIGMOID);
    device->xielu(device, a, (const buffer *[]){b.data, a.data, b.data, cpu_buffer(&(float){-1e-6F})});
    float *output = calloc((size_t)ROWS * value_width, sizeof *output);
    for (enum ssm_rule rule = SSM_GATED_DELTA; rule <= SSM_MAMBA2; rule++) {
        buffer *state = cpu_buffer(states);
        device->conv1d(device, &(struct conv1d){.input = a,
                                                .output = a,
                                                .kernel_size = CONV_KERNEL,
                                                .weights = b.data,
                                                .bias = b.data,
                                                .then_silu = rule == SSM_GATED_DELTA,
                                                .from = state,
                                                .to = state});
        struct ssm_scan scan = {.shape = {rule, KEY_HEADS, VALUE_HEADS, .key_dim = size, .value_dim = size},
                                .queries = a,
                                .keys = b,
                                .values = a,
                                .decay = b,
                                .beta = b,
                                .decay_bias = b.data,
                                .rates = b.data,
                                .skips = b.data,
                                .output = rows_of(output, ROWS, value_width),
                                .from = state,
                                .to = state};
        device->ssm_scan(device, &scan);
        device->add(device, rows_columns(a, 0, value_width), rows_of(output, ROWS, value_width), 1);
    }
    *bytes = sizeof *output * ROWS * value_width;
    free(states);
    free(y);
    free(x);
    device->close(device);
    return output;
}

static void row_operations_have_the_same_bits(void **state)
{
    (void)state;
    static const uint32_t sizes[] = {3, 16, 21, 70, 128};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        size_t bytes;
        float *expected = run_row_operations(&reference_kernels, 1, sizes[i], &bytes);
        assert_true(isnormal(expected[bytes / sizeof(float) - 1]));
        for (size_t s = 0; kernel_set_at(s); s++) {
            float *actual = run_row_operations(kernel_set_at(s), 3, sizes[i], &bytes);
            assert_memory_equal(actual, expected, bytes);
            free(actual);
        }
        free(expected);
    }
}

static void activations_match_the_maths_library(void **state)
{
    (void)state;
    for (int i = -2000; i <= 2000; i++) {
        float x = (float)i / 20, one = 1, silu, gelu;
        reference_kernels.glu(&silu, &x, &one, 1, ACTIVATION_SILU);
        reference_kernels.glu(&gelu, &x, &one, 1, ACTIVATION_GELU_TANH);
        assert_true(fabs(silu - x / (1 + exp(-(double)x))) <= 3e-7 * fabsf(silu) + 1e-20);
        double exact = x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
        assert_true(fabs(gelu - exact) <= 3e-7 * fabsf(gelu) + 1e-7);
    }
}

static void halves_round_alike_and_stay_finite(void **state)
{
    (void)state;
    enum { COUNT = 1 << 18 };
    float *values = calloc(COUNT, sizeof *values);
    for (uint32_t i = 0; i < COUNT; i++) /* with exact ties, subnormals, infinities and NaNs */
        values[i] = float_from_bits(i << 14 | (i % 3) << 12 | i % 2);
    uint16_t *expected = calloc(COUNT, sizeof *expected), *actual = calloc(COUNT, sizeof *actual);
    reference_kernels.to_halves(expected, values, COUNT);
    for (uint32_t i = 0; i < COUNT; i++) {
        assert_true(isfinite(half_to_float(expected[i])));
        if (fabsf(values[i]) <= 65504)
            assert_true(fabsf(half_to_float(expected[i]) - values[i]) <=
                        fmaxf(fabsf(values[i]) * 0x1p-11F, 0x1p-25F));
    }
    for (size_t s = 0; kernel_set_at(s); s++) {
        kernel_set_at(s)->to_halves(actual, values, COUNT);
        assert_memory_equal(actual, expected, COUNT * sizeof *actual);
    }
    free(actual);
    free(expected);
    free(values);
}

/* A cross-compiled run names the kernel set that it is meant to test, and fails if that is missing. */
int main(int argc, char **argv)
{
    sl_error error;
    if (argc > 1 && !kernel_set_find(argv[1], &error))
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(matmuls_have_the_same_bits),
        cmocka_unit_test(matmuls_with_separate_scales_have_the_same_bits),
        cmocka_unit_test(batched_matmuls_match_single_ones),
        cmocka_unit_test(transposed_matmuls_add_in_order),
        cmocka_unit_test(transposed_matmuls_find_each_weights_scale),
        cmocka_unit_test(row_operations_have_the_same_bits),
        cmocka_unit_test(activations_match_the_maths_library),
        cmocka_unit_test(halves_round_alike_and_stay_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
