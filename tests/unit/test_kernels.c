/* Every kernel set, with any threads and any company, gives the reference's bits; and those are right. */
#include "support.h"

#include "base/arith.h"
#include "kernels/reference/half.h"
#include "kernels/set.h"

#include <stdlib.h>

static struct device *open_cpu(const struct kernel_set *set, unsigned threads, struct ledger *ledger)
{
    sl_error error;
    *ledger = (struct ledger){.budget = GIB};
    struct device *device = cpu_open(set->name, threads, ledger, &error);
    assert_ok(device, &error);
    return device;
}

static float *random_floats(size_t count, float size, uint64_t *seed)
{
    float *values = calloc(count, sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = size * random_float(seed);
    return values;
}

static struct rows rows_of(const float *values, uint32_t count, uint32_t width)
{
    return (struct rows){cpu_buffer(values), count, width, width};
}

enum filling {
    ORDINARY, /* random bytes, with sane floats put where the type has them */
    EXTREME,  /* the same floats, but row r repeats the byte r, so that some row has the largest sums */
    HOSTILE,  /* random floats too: subnormal, huge, infinite or NaN */
};

static void put_sane_floats(uint8_t *block, enum dtype type, uint64_t *seed)
{
    float value = random_float(seed);
    uint16_t halves[2] = {half_from_float(value / 64), half_from_float(random_float(seed) / 64)};
    switch (type) {
    case DTYPE_F32: memcpy(block, &value, 4); break;
    case DTYPE_BF16: memcpy(block, (char *)&value + 2, 2); break;
    case DTYPE_MXFP4: block[0] = (uint8_t)(120 + 3 * value); break;
    case DTYPE_IQ1_M: block[55] = (block[55] & 0x8f) | 0x20; break;
    case DTYPE_Q2_K: memcpy(block + 80, halves, 4); break;
    case DTYPE_Q3_K:
    case DTYPE_Q6_K: memcpy(block + dtypes[type].block_bytes - 2, halves, 2); break;
    case DTYPE_Q4_1:
    case DTYPE_Q5_1:
    case DTYPE_Q4_K:
    case DTYPE_Q5_K: memcpy(block, halves, 4); break;
    default: memcpy(block, halves, 2);
    }
}

static void fill_weights(struct weights weights, enum filling filling, uint64_t *seed)
{
    uint8_t *bytes = cpu_memory(weights.data);
    size_t stride = dtype_bytes(weights.type, weights.columns), size = weights.rows * stride;
    for (size_t i = 0; i < size; i++)
        bytes[i] = (uint8_t)(filling == EXTREME ? i / stride : random_next(seed));
    for (size_t i = 0; filling != HOSTILE && i < size; i += dtypes[weights.type].block_bytes)
        put_sane_floats(bytes + i, weights.type, seed);
}

static float *multiply(const struct kernel_set *set, unsigned threads, struct weights weights,
                       struct rows input, const uint32_t *picks, uint32_t count)
{
    struct ledger ledger;
    struct device *device = open_cpu(set, threads, &ledger);
    struct operand operand = {input, aligned_alloc(64, input.count * operand_bytes(input.width)), 0};
    float *output = calloc((size_t)count * weights.rows, sizeof *output);
    device->multiply(device,
                     &(struct product){weights, &operand, picks, rows_of(output, count, weights.rows)}, 1);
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
        reference_decode(row, weights.type,
                         cpu_memory(weights.data) + r * dtype_bytes(weights.type, weights.columns),
                         weights.columns);
        double exact = 0;
        for (size_t c = 0; c < weights.columns; c++)
            exact += (double)row[c] * input[c];
        error += (actual[r] - exact) * (actual[r] - exact);
        size += exact * exact;
    }
    assert_true(sqrt(error / size) < (input_form(weights.type) == FORM_FLOAT ? 1e-6 : 1e-2));
    free(row);
}

static void check_product(enum dtype type, uint32_t rows, uint32_t columns, uint32_t count,
                          enum filling filling)
{
    uint64_t seed = type + 100 * columns;
    /* Weights lie at any address, and ASan watches the byte after their last. */
    uint8_t *bytes = malloc(rows * dtype_bytes(type, columns) + 1);
    struct weights weights = {type, cpu_buffer(bytes + 1), rows, columns};
    fill_weights(weights, filling, &seed);
    float *input = random_floats((size_t)count * columns, 3, &seed);
    /* The first input, and the last, which is also multiplied alone. */
    for (size_t c = 0; filling == EXTREME && c < columns; c++) {
        input[c] = -3;
        input[(size_t)(count - 1) * columns + c] = 3;
    }
    float *expected = multiply(&reference_kernels, 1, weights, rows_of(input, count, columns), NULL, count);
    if (filling != HOSTILE)
        assert_near_exact(expected, weights, input);

    uint32_t *backward = calloc(count, sizeof *backward);
    for (uint32_t i = 0; i < count; i++)
        backward[i] = count - 1 - i;
    const struct kernel_set *set;
    for (size_t s = 0; (set = kernel_set_at(s)); s++)
        for (uint32_t n = count; n; n = n > 13 ? 13 : n - 1) {
            float *actual = multiply(set, 1 + n % 3, weights, rows_of(input, count, columns), backward, n);
            for (size_t i = 0; i < n; i++)
                assert_memory_equal(actual + i * rows, expected + (size_t)backward[i] * rows,
                                    rows * sizeof *actual);
            free(actual);
            if (set == &reference_kernels)
                break;
        }
    free(backward);
    free(expected);
    free(input);
    free(bytes);
}

static void products_have_the_same_bits(void **state)
{
    (void)state;
    for (enum dtype type = 0; type < DTYPE_COUNT; type++) {
        uint32_t block = dtypes[type].block_length;
        check_product(type, 64, 512, 13, ORDINARY);
        check_product(type, 256, 256, 4, EXTREME);
        check_product(type, 512, MAX(block, 16), 2, HOSTILE);
        check_product(type, 71, 256 + MAX(block, 16) * 3, 5, ORDINARY);
        check_product(type, 53, 256, 3, ORDINARY);
        if (block > 1) /* so wide that even one input leaves a last task of fewer rows than lanes */
            check_product(type, 35, 4096, 2, ORDINARY);
        check_product(type, 33, block * 3, PRODUCT_INPUT_LIMIT + 3, ORDINARY);
    }
}

enum { ROWS = 5, KEY_HEADS = 2, VALUE_HEADS = 4, TAPS = 4 };

/* Feeds every other operation's result into the next, so that any difference reaches the end. */
static float *run_row_operations(const struct kernel_set *set, unsigned threads, uint32_t size, size_t *bytes)
{
    struct ledger ledger;
    struct device *device = open_cpu(set, threads, &ledger);
    uint64_t seed = size;
    uint32_t width = (2 * KEY_HEADS + VALUE_HEADS) * size, value_width = VALUE_HEADS * size;
    float *x = random_floats((size_t)ROWS * width, 30, &seed),
          *y = random_floats((size_t)ROWS * width, 1, &seed);
    float *memory = random_floats((size_t)(TAPS + size) * width, 1, &seed);
    struct rows a = rows_of(x, ROWS, width), b = rows_of(y, ROWS, width);

    for (enum activation activation = 0; activation <= ACTIVATION_SIGMOID; activation++) {
        device->gate(device, b, a, b, activation);
        device->add(device, a, b, 0.3F);
    }
    device->normalize(device, a, a, b.data, 1e-5F);
    device->scale(device, b, 0.01F);
    for (enum pairing pairing = 0; pairing <= PAIRING_NEIGHBOURS; pairing++)
        device->rotate(device, rows_split(a, size), rows_columns(b, 0, size / 2 * 2), pairing);
    device->convolve(device,
                     &(struct convolution){a, a, TAPS, b.data, cpu_buffer(memory), cpu_buffer(memory)});
    float *output = calloc((size_t)ROWS * value_width, sizeof *output);
    device->recur(device, &(struct delta_rule){KEY_HEADS, VALUE_HEADS, size, size, a, b, b, b.data, b.data,
                                               rows_of(output, ROWS, value_width), cpu_buffer(memory),
                                               cpu_buffer(memory)});
    *bytes = sizeof *output * ROWS * value_width;
    free(memory);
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
        const struct kernel_set *set;
        for (size_t s = 0; (set = kernel_set_at(s)); s++) {
            float *actual = run_row_operations(set, 3, sizes[i], &bytes);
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
        reference_kernels.gate(&silu, &x, &one, 1, ACTIVATION_SILU);
        reference_kernels.gate(&gelu, &x, &one, 1, ACTIVATION_GELU_TANH);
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
    const struct kernel_set *set;
    for (size_t s = 0; (set = kernel_set_at(s)); s++) {
        set->to_halves(actual, values, COUNT);
        assert_memory_equal(actual, expected, COUNT * sizeof *actual);
    }
    free(actual);
    free(expected);
    free(values);
}

/* A cross-compiled run names the set that it is there to test, so that it cannot pass without it. */
int main(int argc, char **argv)
{
    sl_error error;
    if (argc > 1 && !kernel_set_find(argv[1], &error))
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_have_the_same_bits),
        cmocka_unit_test(row_operations_have_the_same_bits),
        cmocka_unit_test(activations_match_the_maths_library),
        cmocka_unit_test(halves_round_alike_and_stay_finite),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
