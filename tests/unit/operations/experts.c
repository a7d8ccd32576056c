/* Routing, and experts of every weight type. */
#include "../random_weights.h"
#include "operations.h"

#include "backend/cpu/kernels.h"
#include "base/os/thread.h"

#include <float.h>
#include <stdlib.h>

static struct routing take_routing(struct test_device *b, uint32_t rows, uint32_t top_k, uint32_t experts)
{
    struct routing routing = {rows, top_k, experts, take(b, sizeof(uint32_t) * rows * top_k),
                              .weights = take(b, sizeof(float) * rows * top_k)};
    routing.workspace = take(b, routing_workspace_bytes(routing));
    return routing;
}

/* Routing */

struct route_case {
    struct router router;
    uint32_t experts, top_k;
    bool biased;
};

static double score_in_doubles(enum router_kind kind, double logit)
{
    if (kind == ROUTER_SOFTMAX)
        return exp(logit);
    return kind == ROUTER_SIGMOID ? logistic(logit) : sqrt(log1p(exp(logit)));
}

/* Returns the index of the largest value, which it then removes. */
static uint32_t take_best(double *values, uint32_t count)
{
    uint32_t best = 0;
    for (uint32_t i = 1; i < count; i++)
        best = values[i] > values[best] ? i : best;
    values[best] = -INFINITY;
    return best;
}

static void mask_in_doubles(const struct route_case *c, double *choices)
{
    size_t size = c->experts / c->router.groups;
    double groups[EXPERT_GROUP_LIMIT] = {0};
    for (size_t g = 0; g < c->router.groups; g++) {
        groups[g] = -DBL_MAX;
        for (size_t i = 0; i < size * size; i++)
            if (i / size != i % size)
                groups[g] = fmax(groups[g], choices[g * size + i / size] + choices[g * size + i % size]);
    }
    for (uint32_t i = 0; i < c->router.active_groups; i++)
        take_best(groups, c->router.groups);
    for (size_t g = 0; g < c->router.groups; g++)
        for (size_t i = 0; i < size && groups[g] != -INFINITY; i++)
            choices[g * size + i] = -INFINITY;
}

static void route_in_doubles(const struct route_case *c, const float *logits, const float *bias, double *out)
{
    double *choices = calloc(c->experts, sizeof *choices), all = 0, picked = 0;
    for (uint32_t i = 0; i < c->experts; i++) {
        all += score_in_doubles(c->router.kind, logits[i]);
        choices[i] = score_in_doubles(c->router.kind, logits[i]) + (bias ? bias[i] : 0);
    }
    if (c->router.groups)
        mask_in_doubles(c, choices);
    for (uint32_t i = 0; i < c->top_k; i++) {
        uint32_t id = take_best(choices, c->experts);
        out[c->top_k + i] = (double)id / c->experts;
        picked += out[i] = score_in_doubles(c->router.kind, logits[id]);
    }
    bool softmax = c->router.kind == ROUTER_SOFTMAX;
    for (uint32_t i = 0; i < c->top_k; i++)
        out[i] *= (softmax ? 1 : c->router.scale) / (c->router.normalizes ? picked : softmax ? all : 1);
    free(choices);
}

/* A row of the output has the weights, and then the ids as fractions. The first row's logits all tie. */
static struct rows run_route(struct test_device *b, const void *shape, uint32_t step, double *expected)
{
    const struct route_case *c = shape;
    uint32_t k = c->top_k;
    struct rows logits = random_rows(b, CASE_ROWS, c->experts, 1),
                choices = random_rows(b, CASE_ROWS, c->experts, 2);
    struct rows output = random_rows(b, CASE_ROWS, 2 * k, 3);
    struct router router = c->router;
    router.bias = c->biased ? random_rows(b, 1, c->experts, 4).data : NULL;
    b->device->scale(b->device, rows_range(logits, 0, 1), 0);
    for (size_t row = 0; expected && row < CASE_ROWS; row++)
        route_in_doubles(c, row_at(logits, row), (const float *)router.bias, expected + row * 2 * k);
    for (uint32_t first = 0; first < CASE_ROWS; first += step) {
        struct rows some = call_rows(output, first, step);
        struct routing routing = take_routing(b, some.count, k, c->experts);
        b->device->route(b->device, &(struct route){router, call_rows(logits, first, step),
                                                    call_rows(choices, first, step), .routing = routing});
        float *ids = get(b, (struct rows){routing.ids, some.count, k, k});
        for (uint32_t i = 0, id; i < some.count * k; i++) {
            memcpy(&id, &ids[i], sizeof id);
            ids[i] = (float)id / (float)c->experts;
        }
        struct rows fractions = {put(b, ids, sizeof *ids * some.count * k, 0), some.count, k, k};
        b->device->copy_rows(b->device, rows_columns(some, 0, k),
                             (struct rows){routing.weights, some.count, k, k});
        b->device->copy_rows(b->device, rows_columns(some, k, k), fractions);
        free(ids);
    }
    return output;
}

void test_route(void **state)
{
    (void)state;
    static const struct route_case cases[] = {
        {{ROUTER_SOFTMAX, .normalizes = true}, 130, .top_k = 8},
        {{.kind = ROUTER_SOFTMAX}, 5, .top_k = 5},
        {{ROUTER_SIGMOID, true, 2.5F, .groups = 40, .active_groups = 13}, 120, 35, .biased = true},
        {{ROUTER_SQRT_SOFTPLUS, false, .scale = 1.5F}, 70, 3, .biased = true},
    };
    CHECK_EACH_SHAPE(run_route, cases, 1e-5);
}

/* Experts */

enum { EXPERTS = 3, TOP_K = 2, MOST_ROWS = 70 };

struct experts_case {
    struct expert_shape shape;
    bool biased;
    struct weights weights[EXPERTS][EXPERT_MATRICES];
};

static struct experts_case make_case(struct expert_shape shape, bool biased)
{
    struct experts_case c = {shape, .biased = biased};
    uint64_t seed = shape.types[EXPERT_UP];
    for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        c.shape.groupings[matrix] = test_grouping(shape.types[matrix]);
        for (size_t e = 0; e < EXPERTS && expert_has_matrix(&shape, matrix); e++)
            c.weights[e][matrix] =
                random_weights(expert_weights(&c.shape, &(struct loaded_expert){0}, matrix), ORDINARY, &seed);
    }
    return c;
}

static void free_case(struct experts_case *c)
{
    for (size_t e = 0; e < EXPERTS; e++)
        for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++)
            if (expert_has_matrix(&c->shape, matrix))
                free_weights(c->weights[e][matrix]);
}

static struct loaded_expert put_expert(struct test_device *b, const struct experts_case *c, uint32_t expert)
{
    struct loaded_expert loaded = {.expert = expert};
    for (unsigned matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        if (!expert_has_matrix(&c->shape, matrix))
            continue;
        struct weights w = put_weights(b, c->weights[expert][matrix], expert);
        loaded.data[PLANE_VALUES * EXPERT_MATRICES + matrix] = w.data;
        loaded.data[PLANE_SCALES * EXPERT_MATRICES + matrix] = w.scales.steps;
        loaded.data[PLANE_BIASES * EXPERT_MATRICES + matrix] = w.scales.biases;
    }
    return loaded;
}

static double multiply_in_doubles(const struct experts_case *c, uint32_t expert, unsigned matrix,
                                  uint32_t output, const double *input)
{
    struct weights w = c->weights[expert][matrix];
    double sum = 0;
    for (uint32_t i = 0; i < (c->shape.transposed ? w.rows : w.columns); i++) {
        struct weights row = weights_range(w, c->shape.transposed ? i : output, 1);
        float weight;
        reference_dequantize_row(&weight, &row, c->shape.transposed ? output : i, 1);
        sum += weight * input[i];
    }
    return sum;
}

/* Adds one assignment's part of the first row, for SwiGLU. */
static void add_in_doubles(const struct experts_case *c, const struct expert_run *run,
                           const struct moe_combine *combine, uint32_t assignment, double *sum)
{
    const struct expert_shape *shape = run->shape;
    uint32_t e = ((const uint32_t *)run->routing.ids)[assignment], size = shape->inner_size;
    double weight = ((const float *)run->routing.weights)[assignment];
    double *x = calloc(shape->width, sizeof *x), *inner = calloc(size, sizeof *inner);
    for (uint32_t i = 0; i < shape->width; i++)
        x[i] = value_at(run->input->rows, 0, i) * (shape->weighs_inputs ? weight : 1);
    for (uint32_t i = 0; i < size; i++) {
        double both[2];
        for (unsigned side = 0; side < 2; side++) {
            uint32_t fused = shape->gate == GATE_INTERLEAVED ? 2 * i + side : side * size + i;
            if (shape->gate == GATE_SEPARATE || shape->gate == GATE_NONE)
                both[side] = multiply_in_doubles(c, e, shape->gate == GATE_NONE ? EXPERT_UP : side, i, x);
            else
                both[side] = multiply_in_doubles(c, e, EXPERT_GATE, fused, x);
            both[side] += c->biased ? ((const float *)shape->biases[side])[e * size + i] : 0;
        }
        inner[i] = both[0] * logistic(both[0]) * both[1];
    }
    for (uint32_t i = 0; i < shape->width; i++) {
        double output = multiply_in_doubles(c, e, EXPERT_DOWN, i, inner);
        if (c->biased)
            output = (output + ((const float *)combine->biases)[e * shape->width + i]) *
                     ((const float *)combine->scales)[e];
        sum[i] += output * (shape->weighs_inputs ? 1 : weight);
    }
    free(x);
    free(inner);
}

/* The experts come in two batches. If `expected` is not NULL, it gets the first row in doubles. */
static float *run_experts(unsigned which, const struct experts_case *c, uint32_t rows, double *expected)
{
    struct test_device *b = fresh(which);
    struct device *d = b->device;
    struct expert_shape shape = c->shape;
    struct loaded_expert experts[EXPERTS];
    for (uint32_t e = 0; e < EXPERTS; e++)
        experts[e] = put_expert(b, c, e);
    for (unsigned side = 0; c->biased && side < 2; side++)
        shape.biases[side] = random_rows(b, EXPERTS, shape.inner_size, 5 + side).data;

    uint32_t ids[MOST_ROWS * TOP_K], assignments = rows * TOP_K;
    for (uint32_t i = 0; i < assignments; i++)
        ids[i] = i % TOP_K ? 1 + i / TOP_K % 2 : 0;
    struct routing routing = take_routing(b, rows, TOP_K, EXPERTS);
    d->write(d, routing.ids, ids, assignments * sizeof *ids);
    d->route(d,
             &(struct route){.logits = random_rows(b, rows, EXPERTS, 1), .routing = routing, .preset = true});
    /* The devices' routers round differently. */
    routing.weights = random_rows(b, rows, TOP_K, 2).data;

    struct matmul_input input = {random_rows(b, rows, shape.width, 3),
                                 .workspace = take(b, rows * matmul_input_bytes(shape.width))};
    struct expert_run run = {&shape,
                             routing,
                             &input,
                             random_rows(b, assignments, expert_gate_up(&shape).width, 0),
                             random_rows(b, assignments, expert_inner_width(&shape), 0),
                             random_rows(b, assignments, shape.width, 0),
                             experts + 1,
                             .count = rows > 1 ? 2 : 1};
    /* The CPU runs the first in the background, as it does beside a GPU. */
    struct host_flag done = {0};
    run.done = which == SUBJECT && !d->caps.asynchronous ? &done : NULL;
    d->run_experts(d, &run);
    for (unsigned spins = 1; run.done && !atomic_load(&done.raised); spins++)
        cpu_relax(spins);
    if (run.done)
        device_finish(d);
    run.done = NULL;
    run.list = experts;
    run.count = 1;
    d->run_experts(d, &run);
    struct moe_combine combine = {random_rows(b, rows, shape.width, 0), run.outputs, routing,
                                  .weighted = !shape.weighs_inputs};
    if (c->biased) {
        combine.biases = random_rows(b, EXPERTS, shape.width, 7).data;
        combine.scales = random_rows(b, 1, EXPERTS, 8).data;
    }
    d->moe_combine(d, &combine);
    for (uint32_t i = 0; expected && i < TOP_K; i++)
        add_in_doubles(c, &run, &combine, i, expected);
    return get(b, combine.output);
}

static double relative_error(const float *actual, const double *expected, size_t count)
{
    double error = 0, size = 0;
    for (size_t i = 0; i < count; i++) {
        error += pow(actual[i] - expected[i], 2);
        size += pow(expected[i], 2);
    }
    return sqrt(error / size);
}

/* Every layout, in floats, where rounding hides no mistake. */
void test_expert_layouts(void **state)
{
    (void)state;
    fresh(SUBJECT);
    for (unsigned i = 0; i < 6; i++) {
        struct expert_shape shape = {70,
                                     262,
                                     {DTYPE_F16, DTYPE_BF16, DTYPE_F32},
                                     .gate = i < 4 ? i : i - 2,
                                     .transposed = i >= 4,
                                     .weighs_inputs = i % 3 == 0};
        struct experts_case c = make_case(shape, i % 2 == 0);
        double expected[70] = {0};
        float *baseline = run_experts(BASELINE, &c, 1, expected);
        float *one = run_experts(SUBJECT, &c, 1, NULL), *many = run_experts(SUBJECT, &c, 9, NULL);
        assert_true(relative_error(baseline, expected, shape.width) < 1e-5);
        assert_true(relative_error(one, expected, shape.width) < 1e-5);
        assert_memory_equal(one, many, sizeof *one * shape.width);
        free(baseline);
        free(one);
        free(many);
        free_case(&c);
    }
}

/* Each type serves as the gate, and as the down of another. The activations and layouts take turns. */
void test_quantized_experts_have_the_same_bits(void **state)
{
    (void)state;
    fresh(SUBJECT);
    static const struct mlp_activation activations[] = {
        {.function = ACTIVATION_SILU},         {.function = ACTIVATION_GELU_TANH},
        {.function = ACTIVATION_CLAMPED_SILU}, {.function = ACTIVATION_RELU},
        {ACTIVATION_SILU, .limit = 3},         {ACTIVATION_SILU, .gate_cap = 4, .up_cap = 9},
        {ACTIVATION_SILU, .gate_cap = 2}};
    enum { TYPES = DTYPE_LIMIT - DTYPE_Q8_0 };
    for (unsigned i = 0; i < TYPES; i++) {
        struct expert_shape shape = {
            .types = {DTYPE_Q8_0 + i, DTYPE_Q8_0 + (i + i % 2 * 17) % TYPES, DTYPE_Q8_0 + (i + 7) % TYPES},
            .gate = i % 5 < 4 ? GATE_SEPARATE : GATE_INTERLEAVED,
            .weighs_inputs = i % 4 == 0,
            .activation = activations[i % COUNT_OF(activations)]};
        shape.width = SUPER_BLOCK;
        shape.inner_size = MAX(dtypes[shape.types[EXPERT_DOWN]].block_length, 64);
        assert_true(expert_is_portable(&shape));
        struct experts_case c = make_case(shape, i % 3 == 0);
        uint32_t most = i % 16 == 3 ? MOST_ROWS : 5;
        float *expected = run_experts(BASELINE, &c, most, NULL);
        for (size_t n = 0; n < (size_t)most * shape.width; n++)
            assert_true(isfinite(expected[n]) && expected[n] != 0);
        const uint32_t counts[] = {1, most};
        for (size_t n = 0; n < COUNT_OF(counts); n++) {
            float *actual = run_experts(SUBJECT, &c, counts[n], NULL);
            if (memcmp(actual, expected, sizeof *actual * counts[n] * shape.width) != 0)
                fail_msg("%s: %u rows give other bits", dtypes[*shape.types].name, counts[n]);
            free(actual);
        }
        free(expected);
        free_case(&c);
    }
}
