/* The loops that every kernel set shares, the scalar one included: all but the matmul. kernels.h says what
 * each computes. */
#pragma once

#include "backend/cpu/simd/attention.h"
#include "backend/cpu/simd/vector.h"

static float dot(const float *a, const float *b, uint32_t width)
{
    floats sums[SUM_LANES / LANES] = {0};
    for (uint32_t i = 0; i < width; i += SUM_LANES) {
        UNROLL
        for (uint32_t v = 0; v < SUM_LANES / LANES; v++) {
            uint32_t at = MIN(i + v * LANES, width);
            sums[v] = vec_fma(load_partial(a + at, width - at), load_partial(b + at, width - at), sums[v]);
        }
    }
    float lanes[SUM_LANES];
    memcpy(lanes, sums, sizeof lanes);
    return sum_partials(lanes);
}

static void scale(float *out, const float *in, float factor, const float *gain, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load_partial(in + i, width - i) * factor;
        store_partial(out + i, gain ? x * load_partial(gain + i, width - i) : x, width - i);
    }
}

static void add(float *sum, const float *addend, float factor, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        store_partial(sum + i,
                      vec_fma(load_partial(addend + i, left), splat(factor), load_partial(sum + i, left)),
                      left);
    }
}

static void softcap(float *row, float limit, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load_partial(row + i, width - i);
        /* tanh y = 2 sigmoid(2 y) - 1. The last term keeps a NaN, which the sigmoid would hide. */
        store_partial(row + i, (2.0F * sigmoid(x * (2 / limit)) - 1.0F) * limit + 0.0F * x, width - i);
    }
}

static floats signed_root(floats x)
{
    for (unsigned lane = 0; lane < LANES; lane++)
        x[lane] = copysignf(sqrtf(MAX(ROOT_FLOOR, fabsf(x[lane]))), x[lane]);
    return x;
}

INLINE floats gated(floats x, floats up, enum activation activation)
{
    if (activation == ACTIVATION_SILU)
        return x * sigmoid(x) * up;
    /* (1 + tanh u) / 2 is the sigmoid of 2u. */
    if (activation == ACTIVATION_GELU_TANH)
        return x * sigmoid(1.59576912F * vec_fma(0.044715F * x * x, x, x)) * up;
    if (activation == ACTIVATION_SIGMOID)
        return sigmoid(x) * up;
    if (activation == ACTIVATION_RELU)
        return vec_max(splat(0), x) * up;
    if (activation == ACTIVATION_NONE)
        return x * up;
    if (activation == ACTIVATION_ROOT_SIGMOID)
        return sigmoid(signed_root(x)) * up;
    floats limit = splat(CLAMPED_LIMIT);
    x = vec_min(limit, x);
    return x * sigmoid(CLAMPED_SLOPE * x) * (vec_max(-limit, vec_min(limit, up)) + 1.0F);
}

static void glu(float *out, const float *gates, const float *up, uint32_t width, enum activation activation)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        store_partial(out + i, gated(load_partial(gates + i, left), load_partial(up + i, left), activation),
                      left);
    }
}

static void clamped_swiglu(float *out, const float *gates, const float *up, uint32_t width, float limit)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        floats gate = vec_min(splat(limit), load_partial(gates + i, left));
        floats value = vec_max(splat(-limit), vec_min(splat(limit), load_partial(up + i, left)));
        store_partial(out + i, gated(gate, value, ACTIVATION_SILU), left);
    }
}

static void xielu(float *row, const float *factors, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = load_partial(row + i, width - i);
        floats above = x * x * factors[XIELU_ALPHA_P];
        floats below = (vec_exp(vec_min(x, splat(factors[XIELU_EPS]))) - 1.0F - x) * factors[XIELU_ALPHA_N];
        words positive = (words)(x > splat(0));
        floats curve = (floats)(((words)above & positive) | ((words)below & ~positive));
        store_partial(row + i, curve + x * factors[XIELU_BETA], width - i);
    }
}

static void rope(float *x, float *y, const float *cosines, const float *sines, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        uint32_t left = width - i;
        floats a = load_partial(x + i, left), b = load_partial(y + i, left);
        floats cosine = load_partial(cosines + i, left), sine = load_partial(sines + i, left);
        store_partial(x + i, a * cosine - b * sine, left);
        store_partial(y + i, b * cosine + a * sine, left);
    }
}

static void to_halves(uint16_t *out, const float *in, uint32_t width)
{
    for (uint32_t i = 0; i < width; i += LANES) {
        floats x = vec_min(vec_max(load_partial(in + i, width - i), splat(-65504)), splat(65504));
        uint16_t halves[LANES];
        store_halves(halves, x);
        if (width - i >= LANES)
            memcpy(out + i, halves, sizeof halves);
        else
            memcpy(out + i, halves, (width - i) * sizeof *out);
    }
}

/* Quantizes `length` floats to [-127, 127] by their absolute maximum, and returns the scale. `sums` gets the
 * sum of every 16 values. */
INLINE float quantize_group(int8_t *out, int32_t *sums, const float *in, uint32_t length)
{
    /* A NaN counts as infinite, so that it reaches the output through the scale. */
    floats maxima = {0};
    for (uint32_t i = 0; i < length; i += LANES)
        maxima = vec_max(vec_min((floats)((words)load(in + i) & 0x7fffffff), splat(INFINITY)), maxima);
    float amax = reduce_max(maxima);
    float inverse = amax > 1e-30F ? 127 / amax : 0;

    for (uint32_t i = 0; i < length; i += 16) {
        integers sum = {0};
        UNROLL
        for (uint32_t at = 0; at < 16; at += LANES) {
            /* The maximum turns a NaN into a value that cannot overflow the integer sums. */
            floats scaled = vec_max(load(in + i + at) * inverse, splat(-127));
            integers values = (integers)(scaled + ROUNDER) - (integers)splat(ROUNDER);
            store_bytes(out + i + at, values);
            sum += values;
        }
        sums[i / 16] = reduce_add(sum);
    }
    return amax / 127;
}

/* Puts 32 values in the order of paired_slot. */
INLINE void reorder_paired(int8_t *values)
{
    for (unsigned i = 0; i < 32; i += 8) {
        uint64_t eight;
        memcpy(&eight, values + i, sizeof eight);
        /* Swaps the middle bytes of each half, and then the middle pairs. */
        uint64_t change = (eight ^ eight >> 8) & 0x0000ff000000ff00;
        eight ^= change | change << 8;
        change = (eight ^ eight >> 16) & 0x00000000ffff0000;
        eight ^= change | change << 16;
        memcpy(values + i, &eight, sizeof eight);
    }
}

static void quantize(struct q8_block *out, const float *row, uint32_t width, enum input_format format)
{
    int32_t sums[SUPER_BLOCK / 16];
    if (format != INPUT_Q8_K) {
        for (uint32_t i = 0; i < width; i += 32) {
            struct q8_block *q8 = out + i / SUPER_BLOCK;
            uint32_t at = i % SUPER_BLOCK;
            q8->small.scales[at / 32] = quantize_group(q8->values + at, sums, row + i, 32);
            q8->small.sums[at / 32] = sums[0] + sums[1];
            for (unsigned half = 0; half < 2; half++)
                q8->small.zero_point_terms[at / 16 + half] = -FP4_ZERO_POINT * sums[half];
            if (format == INPUT_Q8_PAIRED)
                reorder_paired(q8->values + at);
        }
        return;
    }
    for (uint32_t i = 0; i < width; i += SUPER_BLOCK, out++) {
        out->super.scale = quantize_group(out->values, sums, row + i, SUPER_BLOCK);
        for (unsigned g = 0; g < SUPER_BLOCK / 16; g++) {
            int32_t first_pairs = 0;
            UNROLL
            for (unsigned c = 16 * g; c < 16 * g + 16; c += 4)
                first_pairs += out->values[c] + out->values[c + 1];
            out->super.zero_point_terms[g][0] = (int16_t)(-Q6_K_ZERO_POINT * first_pairs);
            out->super.zero_point_terms[g][1] = (int16_t)(-Q6_K_ZERO_POINT * (sums[g] - first_pairs));
            out->super.sums_of_16[sum_slot(g)] = (int16_t)sums[g];
        }
        for (unsigned g = 0; g < SUPER_BLOCK / 32; g++)
            out->super.sums_of_32[sum_slot(g)] = (int16_t)(sums[2 * g] + sums[2 * g + 1]);
    }
}

/* Recurrent layers. A lane is a channel, or a column of the state. */

static void conv1d(const struct conv1d *c, uint32_t first, uint32_t end)
{
    const float *input = (const float *)c->input.data, *weights = (const float *)c->weights;
    const float *from = (const float *)c->from;
    float *output = (float *)c->output.data, *to = (float *)c->to;
    size_t width = c->input.width, past = c->kernel_size - 1;

    for (uint32_t i = first; i < end; i += LANES) {
        uint32_t left = end - i;
        floats bias = c->bias ? load_partial((const float *)c->bias + i, left) : splat(0);
        floats window[CONV_KERNEL_LIMIT] = {0};
        for (size_t t = 0; t < past; t++)
            window[t] = load_partial(from + t * width + i, left);
        for (size_t row = 0; row < c->input.count; row++) {
            window[past] = load_partial(input + row * c->input.stride + i, left);
            floats sum = bias;
            for (size_t t = 0; t <= past; t++)
                sum = vec_fma(window[t], load_partial(weights + t * width + i, left), sum);
            store_partial(output + row * c->output.stride + i, c->then_silu ? sum * sigmoid(sum) : sum, left);
            for (size_t t = 0; t < past; t++)
                window[t] = window[t + 1];
        }
        for (size_t t = 0; t < past; t++)
            store_partial(to + t * width + i, window[t], left);
    }
}

/* Updates `vectors` vectors of the state's columns, from `column` on. Only a lone vector may be partial. */
INLINE void ssm_step_columns(const struct ssm_step *step, uint32_t column, unsigned vectors)
{
    const struct ssm_step s = *step;
    uint32_t left = vectors > 1 ? LANES : s.value_dim - column;
    floats retrieved[4] = {0}, delta[4], output[4] = {0};
    /* A decay that all rows share is applied once, after the sum. */
    float shared_decay = s.rule == SSM_KDA ? 1 : s.decays[0];
    for (size_t k = 0; s.rule != SSM_MAMBA2 && k < s.key_dim; k++) {
        float key = s.rule == SSM_KDA ? s.key[k] * s.decays[k] : s.key[k];
        UNROLL
        for (unsigned v = 0; v < vectors; v++) {
            floats old = load_partial(s.from + k * s.value_dim + column + v * LANES, left);
            retrieved[v] = vec_fma(old, splat(key), retrieved[v]);
        }
    }
    UNROLL
    for (unsigned v = 0; v < vectors; v++)
        delta[v] = (load_partial(s.value + column + v * LANES, left) - retrieved[v] * shared_decay) * s.beta;
    for (size_t k = 0; k < s.key_dim; k++) {
        UNROLL
        for (unsigned v = 0; v < vectors; v++) {
            size_t at = k * s.value_dim + column + v * LANES;
            floats updated =
                vec_fma(delta[v], splat(s.key[k]), load_partial(s.from + at, left) * s.decays[k]);
            store_partial(s.state + at, updated, left);
            output[v] = vec_fma(updated, splat(s.query[k]), output[v]);
        }
    }
    UNROLL
    for (unsigned v = 0; v < vectors; v++)
        store_partial(s.output + column + v * LANES, output[v], left);
}

static void ssm_step(const struct ssm_step *step)
{
    uint32_t column = 0;
    for (; column + 4 * LANES <= step->value_dim; column += 4 * LANES)
        ssm_step_columns(step, column, 4);
    for (; column < step->value_dim; column += LANES)
        ssm_step_columns(step, column, 1);
}

/* Matmuls with transposed weights. A weight row's columns are outputs, so they are lanes as they lie. */

typedef uint16_t bfloats __attribute__((vector_size(2 * LANES)));

/* Only BF16 has a fast path, because that is how transposed matrices are published. */
static void dequantize(float *out, const struct weights *row, uint32_t first, uint32_t count)
{
    uint32_t done = 0;
    for (; row->type == DTYPE_BF16 && done + LANES <= count; done += LANES) {
        bfloats bf16;
        memcpy(&bf16, cpu_memory(row->data) + (first + done) * sizeof(uint16_t), sizeof bf16);
        store(out + done, (floats)(__builtin_convertvector(bf16, words) << 16));
    }
    if (done < count)
        reference_dequantize_row(out + done, row, first + done, count - done);
}

static void accumulate_rows(float *sums, const float *rows, const float *factors, uint32_t depth)
{
    enum { VECTORS = 8 };
    for (size_t column = 0; column < SUPER_BLOCK; column += VECTORS * LANES) {
        floats acc[VECTORS];
        memcpy(acc, sums + column, sizeof acc);
        for (size_t k = 0; k < depth; k++) {
            UNROLL
            for (size_t v = 0; v < VECTORS; v++)
                acc[v] =
                    vec_fma(load(rows + k * SUPER_BLOCK + column + v * LANES), splat(factors[k]), acc[v]);
        }
        memcpy(sums + column, acc, sizeof acc);
    }
}

/* The members of a kernel_set that this file and attention.h supply. */

#define SHARED_LOOPS                                                                                         \
    .quantize = quantize, .dot = dot, .clamped_swiglu = clamped_swiglu, .score_page = score_page,            \
    .scale = scale, .add = add, .glu = glu, .rope = rope, .to_halves = to_halves,                            \
    .quantize_kv = quantize_kv, .attend_page = attend_page, .conv1d = conv1d, .ssm_step = ssm_step,          \
    .softcap = softcap, .xielu = xielu, .dequantize = dequantize, .accumulate_rows = accumulate_rows,        \
    .fold_segment = fold_segment
