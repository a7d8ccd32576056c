/* Recurrent layers. Rows go in order, and threads split the columns. backend/recurrence.h has the
 * formulas. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

DEVICE void causal_conv1d(const conv1d &c)
{
    enum { TAPS = CONV_KERNEL_LIMIT, BATCH = 16 };
    await_earlier_kernels();
    size_t column = blockIdx.x * blockDim.x + threadIdx.x, width = c.input.width;
    if (column >= width)
        return;
    /* The taps in use are the last ones, so that every index is a constant. */
    unsigned unused = TAPS - c.kernel_size;
    float window[TAPS] = {}, weights[TAPS] = {}, bias = c.bias ? ((const float *)c.bias)[column] : 0;
    UNROLL
    for (unsigned t = 0; t < TAPS; t++) {
        if (t >= unused)
            weights[t] = ((const float *)c.weights)[(t - unused) * width + column];
        if (t > unused)
            window[t] = ((const float *)c.from)[(t - unused - 1) * width + column];
    }
    NO_UNROLL
    for (uint32_t first = 0; first < c.input.count; first += BATCH) {
        float inputs[BATCH];
        UNROLL
        for (unsigned i = 0; i < BATCH; i++)
            inputs[i] = first + i < c.input.count ? row_at(c.input, first + i)[column] : 0;
        UNROLL
        for (unsigned i = 0; i < BATCH && first + i < c.input.count; i++) {
            float sum = bias;
            UNROLL
            for (unsigned t = 0; t < TAPS; t++) {
                window[t] = t + 1 < TAPS ? window[t + 1] : inputs[i];
                sum = t >= unused ? fmaf(window[t], weights[t], sum) : sum;
            }
            row_at(c.output, first + i)[column] = c.then_silu ? sum * sigmoid(sum) : sum;
        }
    }
    UNROLL
    for (unsigned t = 0; t < TAPS; t++)
        if (t > unused)
            ((float *)c.to)[(t - unused - 1) * width + column] = window[t];
}

/* A block takes WARP columns of one head's state, and keeps them in registers. COLUMN_LANES neighbouring
 * lanes share a column, in pieces of four. The rows go in tiles: the block first works out all that does not
 * depend on the state, for a whole tile at once. */
enum {
    SCAN_ROWS = 8,
    COLUMN_LANES = THREADS_ssm_scan_heads / WARP,
    ROW_LANES = THREADS_ssm_scan_heads / SCAN_ROWS
};

/* All the rules are: S = decays S, then S += key (gain (value - S^T key))^T, where Mamba-2 leaves out S^T
 * key. Only KDA has more than one decay. The vectors are padded with zeros. */
template <unsigned depth> struct alignas(16) scan_row {
    float key[depth], query[depth], decays[depth], values[WARP], gain;
};

template <unsigned depth>
DEVICE void prepare_scan_row(scan_row<depth> &to, const ssm_scan &scan, uint32_t row)
{
    constexpr unsigned each = depth / ROW_LANES;
    const ssm_shape &shape = scan.shape;
    const bool is_delta = shape.rule != SSM_MAMBA2, is_kda = shape.rule == SSM_KDA;
    const uint32_t head = blockIdx.y, lane = threadIdx.x % ROW_LANES,
                   first_decay = is_kda ? head * shape.key_dim : head;
    uint32_t key_head = shape.tiled ? head % shape.key_heads : head / (shape.value_heads / shape.key_heads);
    const float *logits = row_at(scan.decay, row) + first_decay,
                *biases = (const float *)scan.decay_bias + first_decay;
    float rate = ((const float *)scan.rates)[head], logit = *logits + *biases;
    float beta = is_delta ? row_at(scan.beta, row)[head] : 0, key[each], query[each],
          values[WARP / ROW_LANES];
    UNROLL
    for (uint32_t i = 0, k = lane; i < each; i++, k += ROW_LANES) {
        key[i] = k < shape.key_dim ? row_at(scan.keys, row)[key_head * shape.key_dim + k] : 0;
        query[i] = k < shape.key_dim ? row_at(scan.queries, row)[key_head * shape.key_dim + k] : 0;
    }
    UNROLL
    for (uint32_t i = 0, column = blockIdx.x * WARP + lane; i < WARP / ROW_LANES; i++, column += ROW_LANES)
        values[i] = column < shape.value_dim ? row_at(scan.values, row)[head * shape.value_dim + column] : 0;

    /* The next tile's row comes from memory meanwhile. */
    if (uint32_t next = row + SCAN_ROWS, k = lane % (ROW_LANES / 2) * WARP; next < scan.values.count) {
        prefetch(row_at(lane < ROW_LANES / 2 ? scan.keys : scan.queries, next) + key_head * shape.key_dim +
                 min_of(k, shape.key_dim - 1));
        prefetch(row_at(scan.values, next) + head * shape.value_dim + blockIdx.x * WARP);
        prefetch(row_at(scan.decay, next) + first_decay);
    }

    auto inverse_length = [&](const float(&x)[each]) {
        float sum = 0;
        UNROLL
        for (float term : x)
            sum = fmaf(term, term, sum);
        return is_delta ? 1 / sqrtf(warp_sum(sum, ROW_LANES) + 1e-6F) : 1;
    };
    float key_scale = inverse_length(key),
          query_scale = inverse_length(query) / (is_delta ? sqrtf((float)shape.key_dim) : 1);
    rate = shape.negative_rates ? -rate : expf(rate);
    float dt = softplus(logit), decay = expf(-rate * dt);
    UNROLL
    for (uint32_t i = 0, k = lane; i < each; i++, k += ROW_LANES) {
        to.key[k] = key[i] * key_scale;
        to.query[k] = query[i] * query_scale;
    }
    for (uint32_t k = lane; is_kda && k < depth; k += ROW_LANES)
        to.decays[k] = k < shape.key_dim ? kda_decay(shape.lower_bound, rate, logits[k] + biases[k]) : 0;
    UNROLL
    for (unsigned i = 0; i < WARP / ROW_LANES; i++)
        to.values[lane + i * ROW_LANES] = values[i];
    if (lane == 0)
        to.gain = is_delta ? sigmoid(beta) : dt;
    if (lane == 0 && !is_kda)
        *to.decays = decay;
}

/* The row of the state that is a lane's number i. */
DEVICE uint32_t state_row(unsigned i)
{
    return (i / 4 * COLUMN_LANES + threadIdx.x % COLUMN_LANES) * 4 + i % 4;
}

template <unsigned held> DEVICE float column_dot(const float (&state)[held], const float *vector)
{
    float sums[4] = {};
    UNROLL
    for (unsigned i = 0; i < held; i++)
        sums[i % 4] = fmaf(state[i], vector[state_row(i)], sums[i % 4]);
    return warp_sum((sums[0] + sums[1]) + (sums[2] + sums[3]), COLUMN_LANES);
}

template <unsigned depth> DEVICE void scan_head(const ssm_scan &scan, scan_row<depth> (&tile)[SCAN_ROWS])
{
    constexpr unsigned held = depth / COLUMN_LANES;
    const ssm_shape &shape = scan.shape;
    const uint32_t head = blockIdx.y, column = blockIdx.x * WARP + threadIdx.x / COLUMN_LANES,
                   count = scan.values.count;
    const uint32_t key_dim = column < shape.value_dim ? shape.key_dim : 0;
    const size_t start = (size_t)head * shape.value_dim * shape.key_dim + column;
    const bool is_delta = shape.rule != SSM_MAMBA2;
    float state[held], skip = is_delta ? 0 : ((const float *)scan.skips)[head];
    UNROLL
    for (unsigned i = 0; i < held; i++)
        state[i] =
            state_row(i) < key_dim ? ((const float *)scan.from)[start + state_row(i) * shape.value_dim] : 0;
    NO_UNROLL
    for (uint32_t row = 0; row < count; row++) {
        if (row % SCAN_ROWS == 0) {
            __syncthreads();
            prepare_scan_row(tile[threadIdx.x / ROW_LANES], scan,
                             min_of(row + threadIdx.x / ROW_LANES, count - 1));
            __syncthreads();
        }
        const scan_row<depth> &r = tile[row % SCAN_ROWS];
        if (shape.rule == SSM_KDA) {
            UNROLL
            for (unsigned i = 0; i < held; i++)
                state[i] *= r.decays[state_row(i)];
        } else {
            UNROLL
            for (float &element : state)
                element *= *r.decays;
        }
        float value = r.values[threadIdx.x / COLUMN_LANES];
        float change = r.gain * (is_delta ? value - column_dot(state, r.key) : value);
        UNROLL
        for (unsigned i = 0; i < held; i++)
            state[i] = fmaf(change, r.key[state_row(i)], state[i]);
        float output = fmaf(value, skip, column_dot(state, r.query));
        if (key_dim && threadIdx.x % COLUMN_LANES == 0)
            row_at(scan.output, row)[head * shape.value_dim + column] = output;
    }
    UNROLL
    for (unsigned i = 0; i < held; i++)
        if (state_row(i) < key_dim)
            ((float *)scan.to)[start + state_row(i) * shape.value_dim] = state[i];
}

DEVICE void ssm_scan_heads(const ssm_scan &scan)
{
    __shared__ union {
        scan_row<STATE_DIM_LIMIT / 2> shallow[SCAN_ROWS];
        scan_row<STATE_DIM_LIMIT> deep[SCAN_ROWS];
    } tile;
    /* The state was last used a whole pass ago, so it is not in the cache. */
    const ssm_shape &shape = scan.shape;
    for (uint32_t k = threadIdx.x; k < shape.key_dim; k += blockDim.x)
        prefetch((const float *)scan.from + ((size_t)blockIdx.y * shape.key_dim + k) * shape.value_dim +
                 blockIdx.x * WARP);
    await_earlier_kernels();
    if (shape.key_dim <= STATE_DIM_LIMIT / 2)
        scan_head(scan, tile.shallow);
    else
        scan_head(scan, tile.deep);
}

DEVICE void pool_scan_columns(const pool_scan &scan)
{
    await_earlier_kernels();
    if (uint32_t column = blockIdx.x * blockDim.x + threadIdx.x; column < scan.output.width)
        pool_scan_column(&scan, column);
}
