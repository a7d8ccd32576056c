/* Operations on rows. A warp takes a piece of a row, in the same way whatever else the launch holds. A few
 * rows are bound by the length of one warp's path, so each operation loads all that it needs at once, and
 * stores once. */
#pragma once

#include "backend/cuda/kernels/kv_cache.cuh"

struct piece {
    uint32_t row, index;
};

/* A lane's four columns of a piece. */
struct quad {
    float at[4];
};

DEVICE uint32_t column_in(piece p)
{
    return p.index * PIECE + 4 * lane_index();
}

DEVICE bool is_whole_quad(const float *row, uint32_t width, uint32_t column)
{
    return column + 4 <= width && (uintptr_t)row % sizeof(float4) == 0;
}

template <class F> DEVICE quad quad_of(F value_at)
{
    return {{value_at(0), value_at(1), value_at(2), value_at(3)}};
}

/* Past the end are zeros. */
DEVICE quad load_quad(const float *row, uint32_t width, uint32_t column)
{
    if (!is_whole_quad(row, width, column))
        return quad_of([&](unsigned i) { return column + i < width ? row[column + i] : 0; });
    float4 four = *(const float4 *)(row + column);
    return {{four.x, four.y, four.z, four.w}};
}

DEVICE quad load_quad(const rows &all, piece p)
{
    return load_quad(row_at(all, p.row), all.width, column_in(p));
}

/* Writes value_at(i) to the lane's columns of the output. */
template <class F> DEVICE void fill(const step &s, piece p, F value_at)
{
    quad q = quad_of(value_at);
    float *row = row_at(s.output, p.row);
    uint32_t width = s.output.width, column = column_in(p);
    if (is_whole_quad(row, width, column)) {
        *(float4 *)(row + column) = {q.at[0], q.at[1], q.at[2], q.at[3]};
        return;
    }
    UNROLL
    for (unsigned i = 0; i < 4; i++)
        if (column + i < width)
            row[column + i] = q.at[i];
}

DEVICE float sum_of_squares(quad q)
{
    return sum_over(fmaf(q.at[0], q.at[0], q.at[1] * q.at[1]) + fmaf(q.at[2], q.at[2], q.at[3] * q.at[3]),
                    WARP);
}

DEVICE void normalize(const step &s, piece p)
{
    quad x = load_quad(s.input, p);
    quad gains = s.vector ? load_quad(s.vector, s.input.width, column_in(p)) : quad{{1, 1, 1, 1}};
    float sum = 0;
    if (s.pieces == 1) {
        sum = sum_of_squares(x);
    } else {
        NO_UNROLL
        for (uint32_t i = lane_index(); i < s.pieces; i += WARP)
            sum += row_at(s.other, p.row)[i];
        sum = sum_over(sum, WARP);
    }
    float factor = rsqrtf(__fdividef(sum, (float)s.input.width) + s.number);
    fill(s, p, [&](unsigned i) { return x.at[i] * factor * gains.at[i]; });
}

DEVICE float gated(float x, float value, uint32_t activation)
{
    if (activation == ACTIVATION_RELU || activation == ACTIVATION_NONE)
        return (activation == ACTIVATION_RELU && x < 0 ? 0 : x) * value;
    float inner = x;
    if (activation == ACTIVATION_GELU_TANH) {
        inner = 1.59576912F * fmaf(0.044715F * x * x, x, x);
    } else if (activation == ACTIVATION_CLAMPED_SILU) {
        x = least(CLAMPED_LIMIT, x);
        inner = CLAMPED_SLOPE * x;
        value = most(-CLAMPED_LIMIT, least(CLAMPED_LIMIT, value)) + 1;
    }
    return (activation == ACTIVATION_SIGMOID ? 1 : x) * sigmoid(inner) * value;
}

DEVICE void gate(const step &s, piece p)
{
    quad gates = s.input.width == 1 ? quad_of([&](unsigned) { return *row_at(s.input, p.row); })
                                    : load_quad(s.input, p);
    quad values = load_quad(s.other, p);
    uint32_t activation = s.choice;
    if (activation == ACTIVATION_SILU)
        fill(s, p, [&](unsigned i) { return gated(gates.at[i], values.at[i], ACTIVATION_SILU); });
    else
        fill(s, p, [&](unsigned i) { return gated(gates.at[i], values.at[i], activation); });
}

DEVICE void xielu(const step &s, piece p)
{
    float slope = *s.vector, edge = *(const float *)s.picks;
    float above = softplus(*row_at(s.input, 0)), below = softplus(*row_at(s.other, 0)) + slope;
    quad q = load_quad(s.output, p);
    fill(s, p, [&](unsigned i) {
        float x = q.at[i];
        return (x > 0 ? x * x * above : (expf(least(edge, x)) - 1 - x) * below) + x * slope;
    });
}

DEVICE void modulate(const step &s, piece p)
{
    quad x = load_quad(s.input, p), base = load_quad(s.vector, s.vector ? s.output.width : 0, column_in(p));
    uint32_t share = s.output.width / s.other.width;
    fill(s, p, [&](unsigned i) {
        return x.at[i] *
               (row_at(s.other, p.row)[least(column_in(p) + i, s.output.width - 1) / share] + base.at[i]);
    });
}

DEVICE void shorten(const step &s, piece p)
{
    quad x = load_quad(s.input, p);
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        uint32_t bits = __float_as_uint(x.at[i]);
        if (column_in(p) + i < s.input.width)
            ((uint16_t *)s.output.data)[column_in(p) + i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

/* A piece is as many columns, which is two pairs for a lane. */
DEVICE void rotate(const step &s, piece p)
{
    uint32_t pairs = s.input.width / 2, start = p.index * (PIECE / 2) + lane_index();
    uint32_t spacing = s.choice == ROPE_NEOX ? 1 : 2, partner = s.choice == ROPE_NEOX ? pairs : 1;
    float *head = row_at(s.output, p.row);
    const float *turns = row_at(s.input, s.input.count == 1 ? 0 : p.row / (s.output.count / s.input.count));
    quad q[2];
    UNROLL
    for (uint32_t j = 0, i = start; j < 2; j++, i += WARP)
        q[j] = i < pairs ? quad{{head[i * spacing], head[i * spacing + partner], turns[i], turns[pairs + i]}}
                         : quad{};
    UNROLL
    for (uint32_t j = 0, i = start; j < 2; j++, i += WARP) {
        auto [x, y, cosine, sine] = q[j].at;
        if (i < pairs) {
            head[i * spacing] = x * cosine - y * sine;
            head[i * spacing + partner] = y * cosine + x * sine;
        }
    }
}

DEVICE void blend(const step &s, piece p)
{
    enum { TOGETHER = 4 };
    const uint32_t each = s.choice;
    quad sum = {};
    NO_UNROLL
    for (uint32_t first = 0; first < each; first += WARP) {
        uint32_t own = least(first + lane_index(), each - 1), pick = s.picks[p.row * each + own];
        float weight = row_at(s.other, p.row)[own];
        NO_UNROLL
        for (uint32_t i = 0; i < WARP && first + i < each; i += TOGETHER) {
            quad terms[TOGETHER];
            UNROLL
            for (unsigned j = 0; j < TOGETHER; j++)
                terms[j] = load_quad(s.input, {__shfl_sync(~0U, pick, i + j), p.index});
            UNROLL
            for (unsigned j = 0; j < TOGETHER; j++) {
                float factor = __shfl_sync(~0U, weight, i + j);
                if (first + i + j < each)
                    sum = quad_of([&](unsigned c) { return fmaf(terms[j].at[c], factor, sum.at[c]); });
            }
        }
    }
    fill(s, p, [&](unsigned i) { return sum.at[i]; });
}

/* To the integers that the CPU would choose. A piece is twice the usual, and a lane has eight neighbours. */
DEVICE void quantize(const step &s, piece p)
{
    uint32_t column = 2 * column_in(p), quarter = lane_index() % 4;
    const float *input = row_at(s.input, p.row);
    quad halves[2] = {load_quad(input, s.input.width, column), load_quad(input, s.input.width, column + 4)};
    /* As integers, a NaN is the largest. */
    uint32_t largest = 0;
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        largest = most(largest, __float_as_uint(halves[i / 4].at[i % 4]) & 0x7fffffff);
    float peak = peak_over(__uint_as_float(least(largest, __float_as_uint(INFINITY))), GROUP / 8);
    if (s.choice > GROUP)
        peak = peak_over(peak, WARP, GROUP / 8);
    float inverse = peak > 1e-30F ? 127 / peak : 0;
    uint32_t words[2] = {};
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        float rounded = fmaxf(halves[i / 4].at[i % 4] * inverse, -127.0F) + __int_as_float(FLOAT_BASE_BITS);
        words[i / 4] |= (__float_as_uint(rounded) & 255) << i % 4 * 8;
    }
    int sum = sum_over(__dp4a((int)words[0], 0x01010101, __dp4a((int)words[1], 0x01010101, 0)), 2);
    if (column >= s.input.width)
        return;
    input_group *g = (input_group *)row_at(s.output, p.row) + column / GROUP;
    UNROLL
    for (unsigned i = 0; i < 2; i++)
        g->words[(quarter % 2 * 2 + i) * 2 + quarter / 2] = words[i];
    /* The four lanes write the first sum, the scale, the second sum and the padding. */
    (&g->scale)[quarter < 2 ? 1 - quarter : quarter] = quarter % 2 ? peak / 127 : (float)sum;
}

/* In these two, a piece is one side of one head. */
DEVICE entry entry_for(const step &s, const rows &share, piece p, uint32_t slot)
{
    return entry_at(share.data, s.kv, 0, p.index, slot);
}

DEVICE void remember(const step &s, piece p)
{
    uint32_t both = s.kv.sides - 1, size = s.kv.head_dim;
    const float *head = row_at(p.index & both ? s.other : s.input, p.row) + (p.index >> both) * size;
    entry to = entry_for(s, s.output, p, s.choice + p.row);
    if (s.kv.bits < 16)
        return write_codes(to, head, s.kv);
    NO_UNROLL
    for (uint32_t column = 4 * lane_index(), width = s.kv.width; column < width; column += PIECE) {
        quad q = load_quad(head, size, column);
        auto half = [&](unsigned i) { return to_half(within_half(q.at[i])); };
        ((uint2 *)to.codes)[column / 4] = {half(0) | half(1) << 16, half(2) | half(3) << 16};
    }
}

DEVICE void kv_move(const step &s, piece p)
{
    copy_entry(entry_for(s, s.output, p, s.choice / PAGE_TOKENS),
               entry_for(s, s.input, p, s.choice % PAGE_TOKENS), s.kv);
}

/* Those that need no more than a quad of the output and one of the input. */
DEVICE void run_plain(const step &s, piece p)
{
    quad x = s.input.count && s.kind != STEP_SCALE ? load_quad(s.input, p) : quad{};
    if (s.kind == STEP_COPY)
        return fill(s, p, [&](unsigned i) { return x.at[i]; });
    quad old = load_quad(s.output, p);
    float number = s.vector ? *s.vector : s.number;
    if (s.kind == STEP_ADD)
        fill(s, p, [&](unsigned i) { return fmaf(x.at[i], number, old.at[i]); });
    else if (s.kind == STEP_SCALE)
        fill(s, p, [&](unsigned i) { return old.at[i] * number; });
    else /* The last term lets an infinity show. */
        fill(s, p, [&](unsigned i) { return tanhf(old.at[i] / number) * number + 0 * old.at[i]; });
}

DEVICE void run_piece(const step &s, piece p)
{
    switch (s.kind) {
    case STEP_WRITE:
        if (lane_index() < s.output.width)
            ((uint32_t *)s.output.data)[lane_index()] = s.words[lane_index()];
        return;
    case STEP_COPY_BYTES:
        for (uint32_t c = column_in(p); c < least(column_in(p) + 4, s.output.width); c++)
            ((uint8_t *)s.output.data)[c] = ((const uint8_t *)s.input.data)[c];
        return;
    case STEP_SQUARES:
        if (float sum = sum_of_squares(load_quad(s.input, p)); lane_index() == 0)
            row_at(s.output, p.row)[p.index] = sum;
        return;
    case STEP_NORMALIZE: return normalize(s, p);
    case STEP_GATE: return gate(s, p);
    case STEP_XIELU: return xielu(s, p);
    case STEP_MODULATE: return modulate(s, p);
    case STEP_SHORTEN: return shorten(s, p);
    case STEP_ROTATE: return rotate(s, p);
    case STEP_BLEND: return blend(s, p);
    case STEP_QUANTIZE: return quantize(s, p);
    case STEP_REMEMBER: return remember(s, p);
    case STEP_MOVE_SLOT: return kv_move(s, p);
    default: return run_plain(s, p);
    }
}

/* A model's gains were last read a whole pass ago. */
DEVICE void prefetch_gains(const step &s)
{
    for (uint32_t at = 32 * lane_index(); s.kind == STEP_NORMALIZE && s.vector && at < s.input.width;
         at += 32 * WARP)
        prefetch(s.vector + at);
}

DEVICE void run_steps(const step_list &list)
{
    /* Read one by one from the arguments, each step would first wait for memory. */
    __shared__ step steps[STEP_LIMIT];
    if (threadIdx.x < list.count * sizeof(step) / 4)
        ((uint32_t *)steps)[threadIdx.x] = ((const uint32_t *)list.steps)[threadIdx.x];
    __syncthreads();
    if (warp_index() < list.count)
        prefetch_gains(steps[warp_index()]);
    /* Each lane knows the items of one step. */
    bool knows = lane_index() < list.count;
    const step &known = steps[knows ? lane_index() : 0];
    uint32_t own_phase = knows ? known.phase : 0, first = knows ? known.first_item : 0,
             items = knows ? known.items : 0;
    await_earlier_kernels();

    NO_UNROLL
    for (uint32_t phase = 0; phase < list.phases; phase++) {
        NO_UNROLL
        for (uint32_t item = blockIdx.x * STEP_WARPS + warp_index();; item += gridDim.x * STEP_WARPS) {
            uint32_t owner = __ballot_sync(~0U, own_phase == phase && item - first < items);
            if (!owner)
                break;
            const step &s = steps[__popc(owner - 1)];
            uint32_t index = item - s.first_item, row = s.pieces == 1      ? index
                                                        : index < s.pieces ? 0
                                                                           : index / s.pieces;
            run_piece(s, {row, index - row * s.pieces});
        }
        __syncthreads();
    }
    if (list.signal && threadIdx.x == 0) {
        __threadfence_system();
        *list.signal = list.serial;
    }
}

static_assert(STEP_LIMIT * sizeof(step) / 4 <= STEP_WARPS * WARP, "a thread copies one word of the steps");
