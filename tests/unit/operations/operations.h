/* Tests of operations that hold on every device. test_operations.c runs them on each of the CPU's kernel
 * sets, and test_gpu.c on a GPU. */
#pragma once

#include "test_device.h"

enum { CASE_ROWS = 37 };

/* Makes an operation's inputs for one `shape`, runs it on CASE_ROWS rows in calls of at most `step`, and
 * returns its output. `expected` is given only on the baseline. It gets the same rows, worked out in doubles.
 */
typedef struct rows operation_case(struct test_device *b, const void *shape, uint32_t step, double *expected);

/* Both devices must come close to the doubles, and two CPUs must have the same bits. The subject's bits must
 * not depend on the step. */
void check_operation(operation_case *run, const void *shape, double tolerance);

#define CHECK_EACH_SHAPE(run, shapes, tolerance)                                                             \
    for (size_t each = 0; each < COUNT_OF(shapes); each++)                                                   \
    check_operation(run, &(shapes)[each], tolerance)

/* The rows of the call that starts at `first`. */
static inline struct rows call_rows(struct rows all, uint32_t first, uint32_t step)
{
    return rows_range(all, first, MIN(step, CASE_ROWS - first));
}

/* Reads one of the baseline's floats. */
static inline double value_at(struct rows rows, size_t row, size_t column)
{
    return row_at(rows, row)[column];
}

static inline double logistic(double x)
{
    return 1 / (1 + exp(-x));
}

#define EACH_OPERATION_TEST(X)                                                                               \
    X(test_clamped_swiglu)                                                                                   \
    X(test_root_sigmoid)                                                                                     \
    X(test_subtract_mean)                                                                                    \
    X(test_softmax)                                                                                          \
    X(test_dot)                                                                                              \
    X(test_route)                                                                                            \
    X(test_expert_layouts)                                                                                   \
    X(test_quantized_experts_have_the_same_bits)                                                             \
    X(test_mix_streams)                                                                                      \
    X(test_sinkhorn)                                                                                         \
    X(test_ssm_scan)                                                                                         \
    X(test_pool_scan)                                                                                        \
    X(test_select)                                                                                           \
    X(test_index_scores)                                                                                     \
    X(test_kv_gather)

#define DECLARE_TEST(name) void name(void **state);
#define LIST_TEST(name) cmocka_unit_test(name),
EACH_OPERATION_TEST(DECLARE_TEST)
