/* The operations on rows, and on several residual streams. */
#include "operations.h"

/* One is less than a vector, and the other is several of a GPU's pieces and a rest. */
static const uint32_t widths[] = {3, 601};

static struct rows run_clamped_swiglu(struct test_device *b, const void *shape, uint32_t step,
                                      double *expected)
{
    const float limit = 1.25F;
    uint32_t width = *(const uint32_t *)shape;
    struct rows gate = random_rows(b, CASE_ROWS, width, 1), up = random_rows(b, CASE_ROWS, width, 2);
    for (size_t i = 0; expected && i < CASE_ROWS * width; i++) {
        double g = fmin(value_at(gate, 0, i), limit);
        expected[i] = g * logistic(g) * fmax(-limit, fmin(value_at(up, 0, i), limit));
    }
    for (uint32_t first = 0; first < CASE_ROWS; first += step)
        b->device->activate(b->device, call_rows(gate, first, step), call_rows(up, first, step),
                            (struct mlp_activation){ACTIVATION_SILU, .limit = limit});
    return up;
}

void test_clamped_swiglu(void **state)
{
    (void)state;
    CHECK_EACH_SHAPE(run_clamped_swiglu, widths, 1e-6);
}

static struct rows run_root_sigmoid(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    uint32_t width = *(const uint32_t *)shape;
    struct rows gate = random_rows(b, CASE_ROWS, width, 1), up = random_rows(b, CASE_ROWS, width, 2);
    b->device->scale(b->device, rows_range(gate, 0, 5), ROOT_FLOOR);
    for (size_t i = 0; expected && i < CASE_ROWS * width; i++) {
        double g = value_at(gate, 0, i);
        expected[i] = logistic(copysign(sqrt(fmax(fabs(g), ROOT_FLOOR)), g)) * value_at(up, 0, i);
    }
    for (uint32_t first = 0; first < CASE_ROWS; first += step)
        b->device->glu(b->device, call_rows(up, first, step), call_rows(gate, first, step),
                       call_rows(up, first, step), ACTIVATION_ROOT_SIGMOID);
    return up;
}

void test_root_sigmoid(void **state)
{
    (void)state;
    CHECK_EACH_SHAPE(run_root_sigmoid, widths, 1e-6);
}

static struct rows run_subtract_mean(struct test_device *b, const void *shape, uint32_t step,
                                     double *expected)
{
    struct rows x = random_rows(b, CASE_ROWS, *(const uint32_t *)shape, 1);
    for (size_t row = 0; expected && row < CASE_ROWS; row++) {
        double sum = 0;
        for (size_t i = 0; i < x.width; i++)
            sum += value_at(x, row, i);
        for (size_t i = 0; i < x.width; i++)
            *expected++ = value_at(x, row, i) - sum / x.width;
    }
    for (uint32_t first = 0; first < CASE_ROWS; first += step)
        b->device->subtract_mean(b->device, call_rows(x, first, step));
    return x;
}

void test_subtract_mean(void **state)
{
    (void)state;
    CHECK_EACH_SHAPE(run_subtract_mean, widths, 1e-6);
}

static void normalize(double *line, size_t count, size_t stride, double epsilon)
{
    double sum = epsilon;
    for (size_t i = 0; i < count; i++)
        sum += line[i * stride];
    for (size_t i = 0; i < count; i++)
        line[i * stride] /= sum;
}

/* The last row's logits are beyond what a float's exponential can take. */
static struct rows run_softmax(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    struct rows x = random_rows(b, CASE_ROWS, *(const uint32_t *)shape, 1);
    b->device->scale(b->device, rows_range(x, CASE_ROWS - 1, 1), 256);
    for (size_t row = 0; expected && row < CASE_ROWS; row++, expected += x.width) {
        for (size_t i = 0; i < x.width; i++)
            expected[i] = exp(value_at(x, row, i));
        normalize(expected, x.width, 1, 0);
    }
    for (uint32_t first = 0; first < CASE_ROWS; first += step)
        b->device->softmax(b->device, call_rows(x, first, step));
    return x;
}

void test_softmax(void **state)
{
    (void)state;
    static const uint32_t sources[] = {1, 5, RESIDUAL_LIMIT};
    CHECK_EACH_SHAPE(run_softmax, sources, 1e-6);
}

/* The second operand of the widest is one row for all. */
static struct rows run_dot(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    uint32_t width = *(const uint32_t *)shape;
    struct rows left = random_rows(b, CASE_ROWS, width, 1), right = random_rows(b, CASE_ROWS, width, 2);
    struct rows output = random_rows(b, CASE_ROWS, 1, 3);
    right.stride = width == widths[0] ? width : 0;
    for (size_t row = 0; expected && row < CASE_ROWS; row++)
        for (size_t i = 0; i < width; i++)
            expected[row] += value_at(left, row, i) * value_at(right, row, i);
    for (uint32_t first = 0; first < CASE_ROWS; first += step)
        b->device->dot(b->device, call_rows(output, first, step), call_rows(left, first, step),
                       call_rows(right, first, step));
    return output;
}

void test_dot(void **state)
{
    (void)state;
    CHECK_EACH_SHAPE(run_dot, widths, 2e-6);
}

struct mix_shape {
    uint32_t width, inputs, outputs;
    bool in_place, accumulate, shared_weights;
};

static void expect_mix(const struct stream_mix *mix, const struct mix_shape *s, double *expected)
{
    for (size_t row = 0; row < CASE_ROWS; row++)
        for (size_t column = 0; column < mix->output.width; column++, expected++) {
            *expected = s->accumulate ? value_at(mix->output, row, column) : 0;
            for (size_t i = 0; i < s->inputs; i++)
                *expected += value_at(mix->weights, row, i * s->outputs + column / s->width) *
                             value_at(mix->input, row, i * s->width + column % s->width);
        }
}

static struct rows run_mix_streams(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    const struct mix_shape *s = shape;
    struct stream_mix all = {.width = s->width, .accumulate = s->accumulate};
    all.output = random_rows(b, CASE_ROWS, s->outputs * s->width, 1);
    all.input = s->in_place ? all.output : random_rows(b, CASE_ROWS, s->inputs * s->width, 2);
    all.weights = random_rows(b, CASE_ROWS, s->inputs * s->outputs, 3);
    all.weights.stride *= !s->shared_weights;
    if (expected)
        expect_mix(&all, s, expected);
    for (uint32_t first = 0; first < CASE_ROWS; first += step)
        b->device->mix_streams(b->device, &(struct stream_mix){call_rows(all.output, first, step),
                                                               call_rows(all.input, first, step),
                                                               call_rows(all.weights, first, step), all.width,
                                                               all.accumulate});
    return all.output;
}

void test_mix_streams(void **state)
{
    (void)state;
    static const struct mix_shape shapes[] = {
        {261, 4, 4, .in_place = true},
        {70, 1, 3, .accumulate = true},
        {33, RESIDUAL_LIMIT, 1, .shared_weights = true},
        {5, 2, .outputs = RESIDUAL_LIMIT},
    };
    CHECK_EACH_SHAPE(run_mix_streams, shapes, 1e-6);
}

struct sinkhorn_shape {
    uint32_t streams, iterations; /* with no iterations, a row has only the weights to read by */
};

static void expect_sinkhorn(const struct sinkhorn *s, size_t row, double *expected)
{
    const float *scales = (const float *)s->scales, *base = (const float *)s->base;
    size_t side = s->streams;
    for (size_t i = 0; i < s->weights.width; i++) {
        size_t part = MIN(i / side, 2);
        double z = scales[part] * value_at(s->weights, row, i) + base[i];
        expected[i] = (double[]){logistic(z) + s->epsilon, 2 * logistic(z), exp(z)}[part];
    }
    for (uint32_t iteration = 0; iteration < s->iterations; iteration++) {
        double *mix = expected + 2 * side;
        for (size_t i = 0; i < side; i++)
            normalize(mix + i * side, side, 1, iteration ? s->epsilon : 0);
        for (size_t i = 0; !iteration && i < side * side; i++)
            mix[i] += s->epsilon;
        for (size_t i = 0; i < side; i++)
            normalize(mix + i, side, side, s->epsilon);
    }
}

static struct rows run_sinkhorn(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    const struct sinkhorn_shape *s = shape;
    uint32_t width = s->streams * (s->iterations ? 2 + s->streams : 1);
    struct rows weights = random_rows(b, CASE_ROWS, width, 1);
    struct sinkhorn sinkhorn = {weights, .streams = s->streams, s->iterations, 0.01F};
    sinkhorn.scales = random_rows(b, 1, 3, 2).data;
    sinkhorn.base = random_rows(b, 1, width, 3).data;
    for (size_t row = 0; expected && row < CASE_ROWS; row++)
        expect_sinkhorn(&sinkhorn, row, expected + row * width);
    for (uint32_t first = 0; first < CASE_ROWS; first += step) {
        sinkhorn.weights = call_rows(weights, first, step);
        b->device->sinkhorn(b->device, &sinkhorn);
    }
    return weights;
}

void test_sinkhorn(void **state)
{
    (void)state;
    static const struct sinkhorn_shape shapes[] = {{4, 20}, {3, 1}, {SINKHORN_LIMIT, 3}, {4, 0}};
    CHECK_EACH_SHAPE(run_sinkhorn, shapes, 2e-6);
}
