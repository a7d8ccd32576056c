/* The steps of recurrent layers. A lane is a column, and rows go strictly in order. */
#pragma once

#include "backend/cpu/simd/vector.h"

static void conv1d(const struct conv1d *c, uint32_t first, uint32_t end)
{
    const float *input = (const float *)c->input.data, *weights = (const float *)c->weights;
    const float *from = (const float *)c->from;
    float *output = (float *)c->output.data, *to = (float *)c->to;
    size_t width = c->input.width, past = c->kernel_size - 1;

    for (uint32_t i = first; i < end; i += LANES) {
        uint32_t left = end - i;
        floats bias = c->bias ? load_some((const float *)c->bias + i, left) : splat(0);
        floats window[CONV_KERNEL_LIMIT] = {0};
        for (size_t t = 0; t < past; t++)
            window[t] = load_some(from + t * width + i, left);
        for (size_t row = 0; row < c->input.count; row++) {
            window[past] = load_some(input + row * c->input.stride + i, left);
            floats sum = bias;
            for (size_t t = 0; t <= past; t++)
                sum = multiply_add(window[t], load_some(weights + t * width + i, left), sum);
            store_some(output + row * c->output.stride + i, c->then_silu ? sum * sigmoid(sum) : sum, left);
            for (size_t t = 0; t < past; t++)
                window[t] = window[t + 1];
        }
        for (size_t t = 0; t < past; t++)
            store_some(to + t * width + i, window[t], left);
    }
}

/* Takes `vectors` vectors of columns from `column` on; only a single one may be cut short. */
INLINE void step_columns(const struct ssm_step *step, uint32_t column, unsigned vectors)
{
    const struct ssm_step s = *step;
    uint32_t left = vectors > 1 ? LANES : s.value_dim - column;
    floats recalled[4] = {0}, correction[4], output[4] = {0};
    for (size_t k = 0; s.rule == SSM_GATED_DELTA && k < s.key_dim; k++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++) {
            floats old = load_some(s.from + k * s.value_dim + column + v * LANES, left);
            recalled[v] = multiply_add(old, splat(s.key[k]), recalled[v]);
        }
    }
    UNROLL
    for (unsigned v = 0; v < vectors; v++)
        correction[v] = (load_some(s.value + column + v * LANES, left) - recalled[v] * s.decay) * s.beta;
    for (size_t k = 0; k < s.key_dim; k++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++) {
            size_t at = k * s.value_dim + column + v * LANES;
            floats now = multiply_add(correction[v], splat(s.key[k]), load_some(s.from + at, left) * s.decay);
            store_some(s.state + at, now, left);
            output[v] = multiply_add(now, splat(s.query[k]), output[v]);
        }
    }
    UNROLL
    for (unsigned v = 0; v < vectors; v++)
        store_some(s.output + column + v * LANES, output[v], left);
}

static void ssm_step(const struct ssm_step *step)
{
    uint32_t column = 0;
    for (; column + 4 * LANES <= step->value_dim; column += 4 * LANES)
        step_columns(step, column, 4);
    for (; column < step->value_dim; column += LANES)
        step_columns(step, column, 1);
}
