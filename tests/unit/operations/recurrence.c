/* The recurrences. Each call but the first goes on from the state that the one before it wrote. */
#include "operations.h"

#include <stdlib.h>

static double length_of(const float *vector, size_t size)
{
    double squares = 1e-6;
    for (size_t i = 0; i < size; i++)
        squares += (double)vector[i] * vector[i];
    return sqrt(squares);
}

/* decay + decay_bias, for row k of a head's state. */
static double decay_logit(const struct ssm_scan *scan, size_t row, size_t head, size_t k)
{
    size_t column = scan->shape.rule == SSM_KDA ? head * scan->shape.key_dim + k : head;
    return value_at(scan->decay, row, column) + ((const float *)scan->decay_bias)[column];
}

static void decay_state(double *state, const struct ssm_scan *scan, size_t row, size_t head)
{
    const struct ssm_shape *s = &scan->shape;
    double stored = ((const float *)scan->rates)[head], a = s->negative_rates ? stored : -exp(stored);
    for (size_t k = 0; k < s->key_dim; k++) {
        double logit = decay_logit(scan, row, head, k);
        double kept =
            exp(s->lower_bound != 0 ? s->lower_bound * logistic(-a * logit) : a * log1p(exp(logit)));
        for (size_t v = 0; v < s->value_dim; v++)
            state[k * s->value_dim + v] *= kept;
    }
}

static void expect_step(double *state, const struct ssm_scan *scan, size_t row, size_t head, double *output)
{
    const struct ssm_shape *s = &scan->shape;
    size_t key_head = s->tiled ? head % s->key_heads : head * s->key_heads / s->value_heads;
    const float *query = row_at(scan->queries, row) + key_head * s->key_dim;
    const float *key = row_at(scan->keys, row) + key_head * s->key_dim;
    bool mamba = s->rule == SSM_MAMBA2;
    double key_length = mamba ? 1 : length_of(key, s->key_dim);
    double query_length = mamba ? 1 : length_of(query, s->key_dim) * sqrt(s->key_dim);
    double rate =
        mamba ? log1p(exp(decay_logit(scan, row, head, 0))) : logistic(value_at(scan->beta, row, head));
    decay_state(state, scan, row, head);
    for (size_t v = 0; v < s->value_dim; v++) {
        double value = value_at(scan->values, row, head * s->value_dim + v);
        output[v] = mamba ? value * ((const float *)scan->skips)[head] : 0;
        for (size_t k = 0; !mamba && k < s->key_dim; k++)
            value -= state[k * s->value_dim + v] * key[k] / key_length;
        for (size_t k = 0; k < s->key_dim; k++) {
            state[k * s->value_dim + v] += rate * value * key[k] / key_length;
            output[v] += state[k * s->value_dim + v] * query[k] / query_length;
        }
    }
}

static void expect_scan(const struct ssm_scan *scan, double *expected)
{
    size_t size = (size_t)scan->shape.key_dim * scan->shape.value_dim;
    double *state = calloc(size, sizeof *state);
    for (size_t head = 0; head < scan->shape.value_heads; head++) {
        for (size_t i = 0; i < size; i++)
            state[i] = ((const float *)scan->from)[head * size + i];
        for (size_t row = 0; row < CASE_ROWS; row++)
            expect_step(state, scan, row, head,
                        expected + row * scan->output.width + head * scan->shape.value_dim);
    }
    free(state);
}

static struct rows run_ssm_scan(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    const struct ssm_shape *s = shape;
    uint32_t values = s->value_heads * s->value_dim,
             decays = s->value_heads * (s->rule == SSM_KDA ? s->key_dim : 1);
    struct ssm_scan all = {.shape = *s};
    all.queries = random_rows(b, CASE_ROWS, s->key_heads * s->key_dim, 1);
    all.keys = random_rows(b, CASE_ROWS, s->key_heads * s->key_dim, 2);
    all.values = random_rows(b, CASE_ROWS, values, 3);
    all.decay = random_rows(b, CASE_ROWS, decays, 4);
    all.beta = random_rows(b, CASE_ROWS, s->value_heads, 5);
    all.decay_bias = random_rows(b, 1, decays, 6).data;
    all.rates = put(b, (float[]){-1.5F, -0.25F, -3, -0.75F}, sizeof(float[4]), 0);
    all.skips = random_rows(b, 1, s->value_heads, 7).data;
    all.output = random_rows(b, CASE_ROWS, values, 8);
    all.from = random_rows(b, s->key_dim, values, 9).data;
    all.to = random_rows(b, s->key_dim, values, 10).data;
    if (expected)
        expect_scan(&all, expected);
    for (uint32_t first = 0; first < CASE_ROWS; first += step, all.from = all.to) {
        struct ssm_scan scan = all;
        struct rows *arrays[] = {&scan.queries, &scan.keys, &scan.values,
                                 &scan.decay,   &scan.beta, &scan.output};
        for (size_t i = 0; i < COUNT_OF(arrays); i++)
            *arrays[i] = call_rows(*arrays[i], first, step);
        b->device->ssm_scan(b->device, &scan);
    }
    return all.output;
}

void test_ssm_scan(void **state)
{
    (void)state;
    static const struct ssm_shape shapes[] = {
        {SSM_KDA, 2, 2, 20, .value_dim = 70},
        {SSM_KDA, 2, 2, 35, 9, .negative_rates = true, .lower_bound = -2},
        {SSM_GATED_DELTA, 2, 4, 12, 17, .tiled = true},
        {SSM_GATED_DELTA, 1, 2, 128, .value_dim = 5},
        {SSM_KDA, 1, 1, 130, .value_dim = 3},
        {SSM_MAMBA2, 2, 4, 12, .value_dim = 17},
        {SSM_MAMBA2, 1, 1, 256, .value_dim = 2},
    };
    CHECK_EACH_SHAPE(run_ssm_scan, shapes, 5e-6);
}

struct pool_shape {
    uint32_t ratio, width;
    bool scored, overlap;
};

static double expect_pool(const struct pool_scan *scan, uint32_t row, size_t column)
{
    uint32_t start = row - row % scan->ratio;
    double sum = 0, weights = 0;
    for (uint32_t token = scan->overlap && start ? start - scan->ratio : start; token <= row; token++) {
        size_t from = scan->overlap && token >= start ? scan->output.width + column : column;
        double weight = 1;
        if (scan->scores.width)
            weight = exp(value_at(scan->scores, token, from) +
                         ((const float *)scan->bias)[token % scan->ratio * scan->values.width + from]);
        sum += weight * value_at(scan->values, token, from);
        weights += weight;
    }
    return sum / weights;
}

static struct rows run_pool_scan(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    const struct pool_shape *s = shape;
    uint32_t inputs = s->width << s->overlap;
    struct pool_scan all = {random_rows(b, CASE_ROWS, inputs, 1), .ratio = s->ratio, .overlap = s->overlap};
    if (s->scored) {
        all.scores = random_rows(b, CASE_ROWS, inputs, 2);
        all.bias = random_rows(b, s->ratio, inputs, 3).data;
        /* These scores are beyond what a float's exponential can take. */
        b->device->scale(b->device, rows_range(all.scores, 6, 1), 256);
    }
    all.output = random_rows(b, CASE_ROWS, s->width, 4);
    all.from = filled(b, inputs * sizeof(struct running_pool), 0);
    all.to = filled(b, inputs * sizeof(struct running_pool), 0xff);
    for (uint32_t i = 0; expected && i < CASE_ROWS * s->width; i++)
        expected[i] = expect_pool(&all, i / s->width, i % s->width);
    for (; all.position < CASE_ROWS; all.position += step, all.from = all.to) {
        struct pool_scan scan = all;
        scan.values = call_rows(all.values, all.position, step);
        scan.scores = s->scored ? call_rows(all.scores, all.position, step) : all.scores;
        scan.output = call_rows(all.output, all.position, step);
        b->device->pool_scan(b->device, &scan);
    }
    return all.output;
}

void test_pool_scan(void **state)
{
    (void)state;
    static const struct pool_shape shapes[] = {
        {4, 130, true, true}, {16, 7, true, false}, {4, 9, false, false}, {1, 3, true, true}};
    CHECK_EACH_SHAPE(run_pool_scan, shapes, 2e-6);
}
