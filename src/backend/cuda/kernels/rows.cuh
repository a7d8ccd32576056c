/* Row operations. A warp takes a piece of a row, in the same way whatever else the launch holds. With few
 * rows the time is one warp's latency, so each operation loads all that it needs at once, and stores once. */
#pragma once

#include "backend/cuda/kernels/activation.cuh"
#include "backend/cuda/kernels/kv_cache.cuh"

struct row_piece {
    uint32_t row, index;
};

/* A lane's four columns of a piece. */
struct quad {
    float at[4];
};

DEVICE uint32_t column_in(row_piece p)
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

/* Columns past the end are zero. */
DEVICE quad load_quad(const float *row, uint32_t width, uint32_t column)
{
    if (!is_whole_quad(row, width, column))
        return quad_of([&](unsigned i) { return column + i < width ? row[column + i] : 0; });
    float4 four = *(const float4 *)(row + column);
    return {{four.x, four.y, four.z, four.w}};
}

DEVICE quad load_quad(const rows &all, row_piece p)
{
    return load_quad(row_at(all, p.row), all.width, column_in(p));
}

/* Writes value_at(i) to the lane's columns of the output. */
template <class F> DEVICE void store_quad(const row_op &op, row_piece p, F value_at)
{
    quad q = quad_of(value_at);
    store_four(row_at(op.output, p.row), op.output.width, column_in(p), {q.at[0], q.at[1], q.at[2], q.at[3]});
}

DEVICE float square_sum(quad q)
{
    return fmaf(q.at[0], q.at[0], q.at[1] * q.at[1]) + fmaf(q.at[2], q.at[2], q.at[3] * q.at[3]);
}

DEVICE float rms_factor(float squares, uint32_t width, float epsilon)
{
    return rsqrtf(__fdividef(squares, (float)width) + epsilon);
}

DEVICE void rms_norm(const row_op &op, row_piece p)
{
    quad x = load_quad(op.input, p);
    quad weight = op.vector ? load_quad(op.vector, op.input.width, column_in(p)) : quad{{1, 1, 1, 1}};
    float factor = rms_factor(warp_sum(square_sum(x), WARP), op.input.width, op.float_arg);
    store_quad(op, p, [&](unsigned i) { return x.at[i] * factor * weight.at[i]; });
}

DEVICE void glu(const row_op &op, row_piece p)
{
    quad gates = op.input.width == 1 ? quad_of([&](unsigned) { return *row_at(op.input, p.row); })
                                     : load_quad(op.input, p);
    quad values = load_quad(op.other, p);
    activate(values.at, gates.at, values.at, op.activation);
    store_quad(op, p, [&](unsigned i) { return values.at[i]; });
}

DEVICE void subtract_mean(const row_op &op, row_piece p)
{
    float *x = row_at(op.output, p.row);
    float mean =
        row_sum(op.output.width, [&](uint32_t column) { return x[column]; }) / (float)op.output.width;
    NO_UNROLL
    for (uint32_t column = lane_index(); column < op.output.width; column += WARP)
        x[column] -= mean;
}

DEVICE void softmax(const row_op &op, row_piece p)
{
    static_assert((int)RESIDUAL_LIMIT <= (int)WARP, "a lane takes a column");
    bool inside = lane_index() < op.output.width;
    float *x = row_at(op.output, p.row) + lane_index(), logit = inside ? *x : -INFINITY;
    float weight = expf(logit - warp_max(logit, WARP)), sum = warp_sum(weight, WARP);
    if (inside)
        *x = weight / sum;
}

DEVICE void dot(const row_op &op, row_piece p)
{
    const float *a = row_at(op.input, p.row), *b = row_at(op.other, p.row);
    float sum = 0;
    /* One warp takes a whole residual stream, so several loads must be in flight. */
    UNROLL_BY_8
    for (uint32_t column = lane_index(); column < op.input.width; column += WARP)
        sum = fmaf(a[column], b[column], sum);
    sum = warp_sum(sum, WARP);
    if (lane_index() == 0)
        *row_at(op.output, p.row) = sum;
}

DEVICE void xielu(const row_op &op, row_piece p)
{
    float beta = *op.vector, eps = *(const float *)op.indices;
    float alpha_p = softplus(*row_at(op.input, 0)), alpha_n = softplus(*row_at(op.other, 0)) + beta;
    quad q = load_quad(op.output, p);
    store_quad(op, p, [&](unsigned i) {
        float x = q.at[i];
        return (x > 0 ? x * x * alpha_p : (expf(min_of(eps, x)) - 1 - x) * alpha_n) + x * beta;
    });
}

DEVICE void modulate(const row_op &op, row_piece p)
{
    quad x = load_quad(op.input, p),
         base = load_quad(op.vector, op.vector ? op.output.width : 0, column_in(p));
    uint32_t group = op.output.width / op.other.width;
    store_quad(op, p, [&](unsigned i) {
        return x.at[i] *
               (row_at(op.other, p.row)[min_of(column_in(p) + i, op.output.width - 1) / group] + base.at[i]);
    });
}

DEVICE void to_bf16(const row_op &op, row_piece p)
{
    quad x = load_quad(op.input, p);
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        uint32_t bits = __float_as_uint(x.at[i]);
        if (column_in(p) + i < op.input.width)
            ((uint16_t *)op.output.data)[column_in(p) + i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
}

/* A piece is PIECE columns here too, so a lane rotates two pairs. */
DEVICE void rope(const row_op &op, row_piece p)
{
    uint32_t pairs = op.input.width / 2, start = p.index * (PIECE / 2) + lane_index();
    uint32_t spacing = op.int_arg == ROPE_NEOX ? 1 : 2, partner = op.int_arg == ROPE_NEOX ? pairs : 1;
    float *head = row_at(op.output, p.row);
    const float *cos_sin =
        row_at(op.input, op.input.count == 1 ? 0 : p.row / (op.output.count / op.input.count));
    quad q[2];
    UNROLL
    for (uint32_t j = 0, i = start; j < 2; j++, i += WARP)
        q[j] = i < pairs
                   ? quad{{head[i * spacing], head[i * spacing + partner], cos_sin[i], cos_sin[pairs + i]}}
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

DEVICE void quantize(const row_op &op, row_piece p)
{
    float x[8];
    load_eight(x, row_at(op.input, p.row), op.input.width, p.index * SUPER_COLUMNS + 8 * lane_index());
    quantize_block(((gpu_q8_block *)row_at(op.output, p.row))[p.index], x, op.int_arg);
}

/* In kv_store and kv_move, a piece is one side of one head. */
DEVICE kv_ref kv_ref_for(const row_op &op, const rows &page, row_piece p, uint32_t slot)
{
    return kv_ref_at(page.data, op.kv, 0, p.index, slot);
}

DEVICE void store_head(kv_ref to, const float *head, gpu_kv_layout kv)
{
    if (kv.bits < 16)
        return quantize_kv(to, head, kv);
    NO_UNROLL
    for (uint32_t column = 4 * lane_index(), width = kv.width; column < width; column += PIECE) {
        quad q = load_quad(head, kv.head_dim, column);
        auto half = [&](unsigned i) { return to_half(clamp_to_half(q.at[i])); };
        ((uint2 *)to.codes)[column / 4] = {half(0) | half(1) << 16, half(2) | half(3) << 16};
    }
}

DEVICE void kv_store(const row_op &op, row_piece p)
{
    /* There are one or two sides, so this is both the mask of the side and the shift to the head. */
    uint32_t side_bit = op.kv.sides - 1;
    const float *head =
        row_at(p.index & side_bit ? op.other : op.input, p.row) + (p.index >> side_bit) * op.kv.head_dim;
    store_head(kv_ref_for(op, op.output, p, op.int_arg + p.row), head, op.kv);
}

DEVICE void kv_move(const row_op &op, row_piece p)
{
    copy_kv(kv_ref_for(op, op.output, p, op.int_arg / PAGE_TOKENS),
            kv_ref_for(op, op.input, p, op.int_arg % PAGE_TOKENS), op.kv);
}

/* Copy, add, scale and softcap, which need at most a quad of the output and one of the input. */
DEVICE void run_elementwise(const row_op &op, row_piece p)
{
    quad x = op.input.count && op.kind != ROW_SCALE ? load_quad(op.input, p) : quad{};
    if (op.kind == ROW_COPY)
        return store_quad(op, p, [&](unsigned i) { return x.at[i]; });
    quad old = load_quad(op.output, p);
    float arg = op.vector ? *op.vector : op.float_arg;
    if (op.kind == ROW_ADD)
        store_quad(op, p, [&](unsigned i) { return fmaf(x.at[i], arg, old.at[i]); });
    else if (op.kind == ROW_SCALE)
        store_quad(op, p, [&](unsigned i) { return old.at[i] * arg; });
    else
        store_quad(op, p, [&](unsigned i) { return softcap(old.at[i], arg); });
}

DEVICE void run_piece(const row_op &op, row_piece p)
{
    switch (op.kind) {
    case ROW_WRITE:
        if (lane_index() < op.output.width)
            ((uint32_t *)op.output.data)[lane_index()] = op.words[lane_index()];
        return;
    case ROW_COPY_BYTES:
        for (uint32_t c = column_in(p); c < min_of(column_in(p) + 4, op.output.width); c++)
            ((uint8_t *)op.output.data)[c] = ((const uint8_t *)op.input.data)[c];
        return;
    case ROW_RMS_NORM: return rms_norm(op, p);
    case ROW_GLU: return glu(op, p);
    case ROW_SUBTRACT_MEAN: return subtract_mean(op, p);
    case ROW_SOFTMAX: return softmax(op, p);
    case ROW_DOT: return dot(op, p);
    case ROW_XIELU: return xielu(op, p);
    case ROW_MODULATE: return modulate(op, p);
    case ROW_TO_BF16: return to_bf16(op, p);
    case ROW_ROPE: return rope(op, p);
    case ROW_QUANTIZE: return quantize(op, p);
    case ROW_KV_STORE: return kv_store(op, p);
    case ROW_KV_MOVE: return kv_move(op, p);
    default: return run_elementwise(op, p);
    }
}

/* A norm's weight was last read a whole pass ago, so it is not in the cache. */
DEVICE void prefetch_norm_weight(const row_op &op)
{
    for (uint32_t at = 32 * lane_index(); op.kind == ROW_RMS_NORM && op.vector && at < op.input.width;
         at += 32 * WARP)
        prefetch(op.vector + at);
}

DEVICE void run_row_ops(const row_op_list &list)
{
    /* The list is copied to shared memory at once. Read in place, each operation would first wait for
     * memory. */
    __shared__ row_op ops[ROW_OP_LIMIT];
    if (threadIdx.x < list.count * sizeof(row_op) / 4)
        ((uint32_t *)ops)[threadIdx.x] = ((const uint32_t *)list.ops)[threadIdx.x];
    __syncthreads();
    if (warp_index() < list.count)
        prefetch_norm_weight(ops[warp_index()]);
    /* Lane i holds the item range of operation i, so one ballot finds an item's operation. */
    bool has_op = lane_index() < list.count;
    const row_op &own_op = ops[has_op ? lane_index() : 0];
    uint32_t own_phase = has_op ? own_op.phase : 0, first = has_op ? own_op.first_item : 0,
             items = has_op ? own_op.items : 0;
    await_earlier_kernels();

    NO_UNROLL
    for (uint32_t phase = 0; phase < list.phases; phase++) {
        NO_UNROLL
        for (uint32_t item = blockIdx.x * ROW_OP_WARPS + warp_index();; item += gridDim.x * ROW_OP_WARPS) {
            uint32_t owner = __ballot_sync(~0U, own_phase == phase && item - first < items);
            if (!owner)
                break;
            const row_op &op = ops[__popc(owner - 1)];
            uint32_t index = item - op.first_item, row = index;
            if (op.pieces != 1) /* division is slow, and most operations have one piece or one row */
                row = index < op.pieces ? 0 : index / op.pieces;
            run_piece(op, {row, index - row * op.pieces});
        }
        __syncthreads();
    }
    if (list.signal.word && threadIdx.x == 0) {
        __threadfence_system();
        *list.signal.word = list.signal.serial;
    }
}

static_assert(ROW_OP_LIMIT * sizeof(row_op) / 4 <= ROW_OP_WARPS * WARP,
              "a thread copies one word of the list");
