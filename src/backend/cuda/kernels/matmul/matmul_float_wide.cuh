/* matmul_float for a product with enough tiles to fill the GPU. The warps share each group of columns through
 * shared memory, so far less is read. Each warp makes all the partial sums of its own outputs, one after
 * another, and adds them in the same tree. So the bits are the same. */
#pragma once

#include "backend/cuda/kernels/matmul/matmul_float.cuh"

enum { WIDE_SIDE = FLOAT_TILE_INPUTS, WARP_SIDE = WIDE_SIDE / 2 };
static_assert((int)FLOAT_WIDE_ROWS == WIDE_SIDE && THREADS_matmul_float_wide == 4 * WARP,
              "a warp has a quarter");

/* One group of the block's weight rows, and of its inputs. The padding spreads the rows over the banks. */
struct alignas(16) staged_group {
    float sides[2][WIDE_SIDE][GROUP + 4];
};

/* A thread's part of a group on its way there: eight columns of two rows of each side. */
struct group_part {
    float sides[2][2][8];
};

using warp_sums = mma_tile<WARP_SIDE / 16, WARP_SIDE / 8>;

template <class F> DEVICE void each_sum(warp_sums &tile, F visit)
{
    UNROLL
    for (unsigned i = 0; i < sizeof tile / sizeof(float); i++)
        visit(tile.sums[i / 8][i / 4 % 2][i % 4], i);
}

DEVICE void store_part(staged_group &to, const group_part &part)
{
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        const float *four = part.sides[i / 4][i / 2 % 2] + i % 2 * 4;
        *(float4 *)&to.sides[i / 4][i / 2 % 2 * WARP_SIDE + threadIdx.x / 4]
                            [threadIdx.x % 4 * 8 + i % 2 * 4] = {four[0], four[1], four[2], four[3]};
    }
}

DEVICE void load_staged(float (&out)[8], const staged_group &group, unsigned side, unsigned first_row)
{
    UNROLL
    for (unsigned i = 0; i < 8; i += 4) {
        float4 four =
            *(const float4 *)&group.sides[side][first_row + lane_index() / 4][lane_index() % 4 * 8 + i];
        out[i] = four.x, out[i + 1] = four.y, out[i + 2] = four.z, out[i + 3] = four.w;
    }
}

template <bool full> DEVICE void add_group(warp_sums &own, const staged_group &group, uint32_t inputs)
{
    float left[WARP_SIDE / 8][8], right[8];
    if (warp_index() / 2 * WARP_SIDE >= inputs)
        return;
    UNROLL
    for (unsigned i = 0; i < WARP_SIDE / 8; i++)
        load_staged(left[i], group, 0, warp_index() % 2 * WARP_SIDE + 8 * i);
    UNROLL
    for (unsigned n = 0; n < WARP_SIDE / 8; n++) {
        float fresh[WARP_SIDE / 16][4] = {};
        load_staged(right, group, 1, warp_index() / 2 * WARP_SIDE + 8 * n);
        mma_float_group<full>(fresh, left, right);
        UNROLL
        for (unsigned i = 0; i < WARP_SIDE / 4; i++)
            own.sums[n][i / 4][i % 4] += fresh[i / 4][i % 4];
    }
}

/* The top level of the tree waits in the output, for want of registers. */
enum { TREE_LEVELS = 2, HALF_SUMS = 1 << TREE_LEVELS };

/* `waiting` has a sum for each level of the tree. They pair up like the carries of a binary counter. */
DEVICE void end_partial_sum(warp_sums &own, float (&waiting)[TREE_LEVELS][sizeof(warp_sums) / sizeof(float)],
                            unsigned partial)
{
    UNROLL
    for (unsigned level = 0; level < TREE_LEVELS; level++) {
        bool reached = (partial + 1) % (1U << level) == 0, carries = partial >> level & 1;
        if (reached)
            each_sum(own, [&](float &sum, unsigned i) {
                float before = waiting[level][i];
                waiting[level][i] = sum;
                sum = carries ? sum + before : 0;
            });
    }
}

/* Takes the sum of half of the partial sums. */
DEVICE void store_half(warp_sums &own, const matmul_list &list, const matmul_block &b,
                       const uint32_t *outputs, bool is_second)
{
    float multiplier = multiplier_of(b.weights);
    each_sum(own, [&](float &sum, unsigned i) {
        uint32_t input = warp_index() / 2 * WARP_SIDE + i / 8 * 8 + lane_index() % 4 * 2 + i % 2;
        uint32_t row =
            blockIdx.x * WIDE_SIDE + warp_index() % 2 * WARP_SIDE + i / 2 % 4 * 8 + lane_index() / 4;
        if (input < b.count && row < b.weights.rows) {
            float &output = output_of(list, outputs[input])[row];
            output = is_second ? (output + sum) * multiplier : sum;
        }
        sum = 0;
    });
}

DEVICE void matmul_float_wide(const matmul_list &list)
{
    __shared__ block_rows<WIDE_SIDE> rows;
    __shared__ staged_group groups[2];
    matmul_block b;
    const uint32_t first_row = blockIdx.x * WIDE_SIDE;
    bool busy = find_block(b, list, blockIdx.y) && first_row < b.weights.rows;
    await_earlier_kernels();
    if (!busy)
        return;
    list_rows(rows, list, b);
    const matrix_view &m = b.weights;
    staged_group *group = groups, *other = groups + 1;
    warp_sums own = {};
    float waiting[TREE_LEVELS][sizeof own / sizeof(float)] = {};
    with_float_type(m, [&](auto k) {
        group_part next;
        auto load_part = [&](uint32_t first) {
            UNROLL
            for (uint32_t i = 0, row = threadIdx.x / 4; i < 2; i++, row += WARP_SIDE) {
                uint32_t column = first + threadIdx.x % 4 * 8;
                unpack_floats<k.type, k.aligned>(next.sides[0][i], row_of(m, first_row + row).data, m.columns,
                                                 column);
                unpack_floats<DTYPE_F32, k.aligned>(next.sides[1][i], rows.inputs[row], m.columns, column);
            }
        };
        load_part(0);
        NO_UNROLL
        for (uint32_t partial = 0; partial < PARTIAL_SUMS; partial++) {
            NO_UNROLL
            for (uint32_t first = partial * GROUP; first < m.columns;) {
                store_part(*group, next);
                __syncthreads();
                first += (int)PARTIAL_SUMS * GROUP;
                load_part(first < m.columns ? first : (partial + 1) * GROUP);
                add_group<k.type == DTYPE_F32>(own, *group, b.count);
                staged_group *used = group;
                group = other, other = used;
            }
            end_partial_sum(own, waiting, partial);
            if ((partial + 1) % HALF_SUMS == 0)
                store_half(own, list, b, rows.outputs, partial >= HALF_SUMS);
        }
    });
}
