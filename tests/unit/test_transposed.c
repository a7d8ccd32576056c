/* Products with transposed matrices are plain sums in order, on every kernel set. */
#include "backend/cpu/kernels.h"
#include "base/arith.h"
#include "support.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* None is a whole number of tiles, bands, vectors or blocks of inputs. */
enum { DEPTH = 37, COLUMNS = 2 * SUPER_BLOCK + 22, INPUTS = 5, PICKS = 35 };

static void check(const struct kernel_set *set, enum dtype type, uint32_t ways)
{
    uint64_t seed = ways;
    float inputs[INPUTS][DEPTH], *weights = calloc((size_t)DEPTH * COLUMNS, sizeof *weights);
    float *outputs = calloc((size_t)PICKS * COLUMNS, sizeof *outputs);
    uint16_t *stored = calloc((size_t)DEPTH * COLUMNS, sizeof *stored);
    uint32_t picks[PICKS], width = COLUMNS / ways;
    for (size_t i = 0; i < (size_t)DEPTH * COLUMNS; i++)
        stored[i] = (uint16_t)((random_next(&seed) & 0x83ff) | 0x3c00);
    reference_dequantize(weights, type, (const uint8_t *)stored, DEPTH * COLUMNS);
    for (size_t i = 0; i < (size_t)INPUTS * DEPTH; i++)
        inputs[i / DEPTH][i % DEPTH] = random_float(&seed);
    for (size_t i = 0; i < PICKS; i++)
        picks[i] = (uint32_t)(random_next(&seed) % INPUTS);

    sl_error error;
    struct ledger ledger = {.budget = GIB};
    struct device *device = cpu_open(set->name, 2, &ledger, &error);
    assert_ok(device, &error);
    struct rows all = {cpu_buffer(outputs), PICKS, COLUMNS, COLUMNS};
    struct transposed_matmul matmul = {{type, cpu_buffer(stored), DEPTH, .columns = COLUMNS},
                                       {cpu_buffer(inputs), INPUTS, DEPTH, DEPTH},
                                       picks,
                                       {rows_columns(all, 0, width), rows_columns(all, width, width)},
                                       ways};
    device->matmul_transposed(device, &matmul);
    device->close(device);

    for (size_t row = 0; row < PICKS; row++)
        for (size_t column = 0; column < COLUMNS; column++) {
            float sum = 0;
            for (size_t k = 0; k < DEPTH; k++)
                sum = fmaf(weights[k * COLUMNS + column], inputs[picks[row]][k], sum);
            assert_memory_equal(&outputs[row * COLUMNS + column % ways * width + column / ways], &sum,
                                sizeof sum);
        }
    free(stored);
    free(outputs);
    free(weights);
}

static void every_set_adds_in_order(void **state)
{
    (void)state;
    for (size_t set = 0; kernel_set_at(set); set++)
        for (uint32_t ways = 1; ways <= 2; ways++) {
            check(kernel_set_at(set), DTYPE_BF16, ways);
            check(kernel_set_at(set), DTYPE_F16, ways);
        }
}

/* Times the identity, so each output is one weight, whose groups the rows and bands both cut across. */
static void scales_that_lie_apart_follow_their_weights(void **state)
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

    sl_error error;
    struct ledger ledger = {.budget = GIB};
    struct device *device = cpu_open(NULL, 1, &ledger, &error);
    assert_ok(device, &error);
    struct transposed_matmul matmul = {
        {DTYPE_FP8,
         cpu_buffer(codes),
         DEPTH,
         COLUMNS,
         {{SCALE_F32, GROUP_ROWS, GROUP_COLUMNS, SKIPPED}, .steps = cpu_buffer(scales)}},
        {cpu_buffer(identity), DEPTH, DEPTH, DEPTH},
        .outputs = {{cpu_buffer(outputs), DEPTH, COLUMNS, COLUMNS}},
        .ways = 1};
    device->matmul_transposed(device, &matmul);
    device->close(device);
    for (size_t row = 0; row < DEPTH; row++)
        for (size_t column = 0; column < COLUMNS; column++)
            assert_true(outputs[row][column] == scales[(SKIPPED + row) / GROUP_ROWS][column / GROUP_COLUMNS]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_adds_in_order),
        cmocka_unit_test(scales_that_lie_apart_follow_their_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
