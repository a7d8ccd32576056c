/* An unpacker for each weight type. cpu/reference/matmul.c reads the same blocks plainly. */
#pragma once

#include "backend/cuda/kernels/warp.cuh"

/* GROUP weights, as the reference has them. With h = c / 16, weight c is d * scales[h] * (signed byte c of
 * `words` + lift_of) - dmin * mins[h]. */
struct weight_group {
    uint32_t words[GROUP / 4];
    float d, dmin;
    int scales[2], mins[2];
};

/* Unsigned 8-bit codes do not fit a signed byte. */
DEVICE constexpr int lift_of(unsigned type)
{
    return type == DTYPE_AFFINE_8 ? 128 : 0;
}

DEVICE constexpr bool has_super_mins(unsigned type)
{
    return type != DTYPE_Q6_K && type != DTYPE_IQ4_XS;
}

/* A row of weights. Only some types keep their scales and biases apart. */
struct weight_row {
    const uint8_t *data, *scales, *biases;
    uint32_t first_group; /* `data` starts there, and groups are counted from there */
};

DEVICE weight_row row_of(const matrix_view &m, uint32_t row)
{
    row = min_of(row, m.rows - 1);
    size_t scales = m.group_rows ? (size_t)((m.skipped_rows + row) / m.group_rows) * m.scale_stride : 0;
    return {m.data + (size_t)row * m.row_bytes, m.scales + scales, m.biases + scales, 0};
}

/* Loads from any address, or from a multiple of 16 if `aligned`. Weights have only their files' alignment. */
template <bool aligned = false, unsigned count>
DEVICE void load_words(uint32_t (&words)[count], const void *from)
{
    if constexpr (aligned) {
        UNROLL
        for (unsigned i = 0; i < count; i += 4) {
            uint4 four = ((const uint4 *)from)[i / 4];
            words[i] = four.x;
            words[i + 1] = four.y;
            words[i + 2] = four.z;
            words[i + 3] = four.w;
        }
    } else {
        unsigned lead = (uintptr_t)from % 4;
        const uint32_t *whole = (const uint32_t *)((const uint8_t *)from - lead);
        uint32_t low = whole[0];
        UNROLL
        for (unsigned i = 0; i < count; i++) {
            uint32_t high = whole[i + 1 < count || lead ? i + 1 : i];
            words[i] = __funnelshift_r(low, high, 8 * lead);
            low = high;
        }
    }
}

DEVICE uint32_t load_32(const uint8_t *from)
{
    uint32_t word[1];
    load_words(word, from);
    return *word;
}

DEVICE uint32_t load_16(const uint8_t *from)
{
    return from[0] | from[1] << 8;
}

DEVICE float load_half(const uint8_t *from)
{
    return from_half(load_16(from));
}

/* An E8M0 scale, halved because FP4's levels are doubled: 2^(exponent - 128). */
DEVICE float e8m0_half(uint32_t exponent)
{
    return __uint_as_float(exponent < 2 ? 0x200000 << exponent : (exponent - 1) << 23);
}

template <unsigned type> DEVICE float load_float(const uint8_t *floats, size_t index)
{
    if (type == DTYPE_F32)
        return __uint_as_float(load_32(floats + 4 * index));
    return type == DTYPE_F16 ? load_half(floats + 2 * index)
                             : __uint_as_float(load_16(floats + 2 * index) << 16);
}

DEVICE float load_scale(const matrix_view &m, const uint8_t *plane, uint32_t column)
{
    uint32_t index = column >> m.group_shift;
    if (m.scale_type == SCALE_E8M0)
        return plane[index] == 255 ? INFINITY : 2 * e8m0_half(plane[index]);
    if (m.scale_type == SCALE_F32)
        return load_float<DTYPE_F32>(plane, index);
    return m.scale_type == SCALE_F16 ? load_float<DTYPE_F16>(plane, index)
                                     : load_float<DTYPE_BF16>(plane, index);
}

/* What a finished sum or a dequantized weight is multiplied by. */
DEVICE float multiplier_of(const matrix_view &m)
{
    if (m.factor == FACTOR_NONE)
        return 1;
    float factor = load_float<DTYPE_F32>(m.group_rows ? m.biases : m.scales, 0);
    return m.factor == FACTOR_DIVIDES ? 1 / factor : factor;
}

enum : uint32_t { ONES = 0x01010101 };

/* `bits` bits of each byte, from bit `first` on. */
DEVICE uint32_t field(uint32_t bytes, unsigned first, unsigned bits)
{
    return bytes >> first & ONES * ((1U << bits) - 1);
}

/* Subtracts `zero_point` from each byte, which is below 128. */
DEVICE uint32_t subtract_bytes(uint32_t bytes, uint32_t zero_point)
{
    return (bytes + ONES * (128 - zero_point)) ^ ONES * 128;
}

/* The lowest four bits, one to a byte. */
DEVICE uint32_t spread_bits(uint32_t bits)
{
    return (bits & 15) * 0x00204081 & ONES;
}

/* The levels of the lowest four nibbles. */
DEVICE uint32_t levels_of_nibbles(const gpu_codebook *codebook, uint32_t nibbles)
{
    const uint32_t *levels = codebook->levels;
    uint32_t low = __byte_perm(levels[0], levels[1], nibbles & 0x7777);
    uint32_t high = __byte_perm(levels[2], levels[3], nibbles & 0x7777);
    return __byte_perm(low, high, 0x3210 | (nibbles & 0x8888) >> 1);
}

DEVICE void set_scales(weight_group &g, float d, int scale = 1)
{
    g.d = d;
    g.scales[0] = g.scales[1] = scale;
}

DEVICE void set_mins(weight_group &g, float dmin, int min = 1)
{
    g.dmin = dmin;
    g.mins[0] = g.mins[1] = min;
}

/* For values that are stored `zero_point` too high. The mins subtract it. */
DEVICE void set_zero_point(weight_group &g, float zero_point)
{
    g.dmin = g.d * zero_point;
    g.mins[0] = g.scales[0];
    g.mins[1] = g.scales[1];
}

/* Sixteen bytes have the first half in their low nibbles and the second in their high ones. */
DEVICE void unpack_nibbles(weight_group &g, const uint8_t *from, const gpu_codebook *codebook = nullptr)
{
    uint32_t packed[4];
    load_words(packed, from);
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        g.words[i] = field(packed[i], 0, 4);
        g.words[4 + i] = field(packed[i], 4, 4);
        if (codebook) {
            uint32_t first = levels_of_nibbles(codebook, packed[i]),
                     second = levels_of_nibbles(codebook, packed[i] >> 16);
            g.words[i] = __byte_perm(first, second, 0x6420);
            g.words[4 + i] = __byte_perm(first, second, 0x7531);
        }
    }
}

/* Q4_0, Q4_1, Q5_0 and Q5_1. */
template <bool fifth_bits, bool has_min>
DEVICE void unpack_legacy(weight_group &g, const uint8_t *row, uint32_t index)
{
    const unsigned header = has_min ? 4 : 2, start = fifth_bits ? header + 4 : header;
    const uint8_t *block = row + index * (start + 16);
    unpack_nibbles(g, block + start);
    uint32_t high = fifth_bits ? load_32(block + header) : 0;
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        g.words[i] |= spread_bits(high >> 4 * i) << 4;
        if (!has_min)
            g.words[i] = subtract_bytes(g.words[i], fifth_bits ? 16 : 8);
    }
    set_scales(g, load_half(block));
    if (has_min)
        set_mins(g, -load_half(block + 2));
}

/* Adds `bits` bits of each of 32 bytes to the group's values, at bit `place`. */
template <bool aligned = false>
DEVICE void add_stripe(weight_group &g, const uint8_t *from, unsigned first, unsigned bits, unsigned place)
{
    uint32_t packed[8];
    load_words<aligned>(packed, from);
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        g.words[i] |= field(packed[i], first, bits) << place;
}

DEVICE void subtract_zero_point(weight_group &g, uint32_t zero_point)
{
    UNROLL
    for (uint32_t &word : g.words)
        word = subtract_bytes(word, zero_point);
}

DEVICE void unpack_q2_k(weight_group &g, const uint8_t *block, unsigned i)
{
    add_stripe(g, block + 16 + i / 4 * 32, i % 4 * 2, 2, 0);
    g.d = load_half(block + 80);
    g.dmin = load_half(block + 82);
    UNROLL
    for (unsigned half = 0; half < 2; half++) {
        g.scales[half] = block[2 * i + half] & 15;
        g.mins[half] = block[2 * i + half] >> 4;
    }
}

DEVICE void unpack_q3_k(weight_group &g, const uint8_t *block, unsigned i)
{
    add_stripe(g, block + 32 + i / 4 * 32, i % 4 * 2, 2, 0);
    add_stripe(g, block, i, 1, 2);
    g.d = load_half(block + 108);
    UNROLL
    for (unsigned half = 0; half < 2; half++) {
        unsigned at = 2 * i + half;
        int scale = (block[96 + at % 8] >> at / 8 * 4 & 15) | (block[104 + at % 4] >> at / 4 * 2 & 3) << 4;
        g.scales[half] = scale - 32;
    }
    set_zero_point(g, 4);
}

/* These take group 4 half + 2 pair + odd. Where the last are constants, the compiler sees which bytes and
 * scales a thread's groups share. */
struct group_place {
    unsigned half, pair, odd;
};

template <bool fifth_bits, bool aligned>
DEVICE void unpack_q4_k_or_q5_k(weight_group &g, const uint8_t *block, group_place at)
{
    uint32_t header[4];
    load_words<aligned>(header, block);
    add_stripe<aligned>(g, block + at.half * 64 + (fifth_bits ? 48 : 16) + at.pair * 32, at.odd * 4, 4, 0);
    unsigned within = 2 * at.pair + at.odd;
    if (fifth_bits)
        add_stripe<aligned>(g, block + 16, 4 * at.half + within, 1, 4);
    uint32_t scales[2] = {field(header[1], 0, 6), field(header[3], 0, 4) | field(header[1], 6, 2) << 4};
    uint32_t mins[2] = {field(header[2], 0, 6), field(header[3], 4, 4) | field(header[2], 6, 2) << 4};
    set_scales(g, from_half(header[0]), (int)(__byte_perm(scales[0], scales[1], 4 * at.half + within) & 255));
    set_mins(g, from_half(header[0] >> 16), (int)(__byte_perm(mins[0], mins[1], 4 * at.half + within) & 255));
}

DEVICE void unpack_q6_k(weight_group &g, const uint8_t *block, group_place at)
{
    add_stripe(g, block + at.half * 64 + at.odd * 32, at.pair * 4, 4, 0);
    add_stripe(g, block + at.half * 32 + 128, 4 * at.pair + 2 * at.odd, 2, 4);
    subtract_zero_point(g, 32);
    g.d = load_half(block + 208);
    uint32_t scales = load_32(block + at.half * 8 + 192 + at.pair * 4) >> 16 * at.odd;
    g.scales[0] = (int8_t)scales;
    g.scales[1] = (int8_t)(scales >> 8);
}

DEVICE void unpack_iq4_xs(weight_group &g, const uint8_t *block, unsigned i, const gpu_codebook *codebook)
{
    unpack_nibbles(g, block + 8 + 16 * i, codebook);
    int scale = (block[4 + i / 2] >> i % 2 * 4 & 15) | (load_16(block + 2) >> 2 * i & 3) << 4;
    set_scales(g, load_half(block), scale - 32);
}

/* What an IQ1, IQ2 or IQ3 type stores for eight columns. */
struct grid_octet {
    uint32_t indices[2], signs, scale;
};

DEVICE uint32_t with_parity(uint32_t signs)
{
    return signs | (__popc(signs) & 1) << 7;
}

DEVICE uint32_t nibble_at(const uint8_t *bytes, unsigned index)
{
    return bytes[index / 2] >> index % 2 * 4 & 15;
}

DEVICE grid_octet xxs_octet(uint32_t first, uint32_t second, uint32_t word, unsigned i)
{
    return {{first, second}, with_parity(word >> i % 4 * 7 & 127), word >> 28};
}

template <unsigned type> DEVICE grid_octet octet_at(const uint8_t *b, unsigned i)
{
    if constexpr (type == DTYPE_IQ3_S) {
        uint32_t high = b[66 + i / 4] >> i % 4 * 2;
        return {{b[2 + 2 * i] | (high & 1) << 8, b[3 + 2 * i] | (high & 2) << 7},
                b[74 + i],
                nibble_at(b + 106, i / 4)};
    } else if constexpr (type == DTYPE_IQ3_XXS) {
        return xxs_octet(b[2 + 2 * i], b[3 + 2 * i], load_32(b + 66 + i / 4 * 4), i);
    } else if constexpr (type == DTYPE_IQ2_S) {
        return {{b[2 + i] | (b[66 + i / 4] >> i % 4 * 2 & 3U) << 8, 0}, b[34 + i], nibble_at(b + 74, i / 2)};
    } else if constexpr (type == DTYPE_IQ2_XS) {
        uint32_t both = load_16(b + 2 + 2 * i);
        return {{both & 511, 0}, with_parity(both >> 9), nibble_at(b + 66, i / 2)};
    } else if constexpr (type == DTYPE_IQ2_XXS) {
        return xxs_octet(b[2 + i / 4 * 8 + i % 4], 0, load_32(b + 6 + i / 4 * 8), i);
    } else if constexpr (type == DTYPE_IQ1_S) {
        uint32_t high = load_16(b + 34 + i / 4 * 2);
        return {{b[2 + i] | (high >> i % 4 * 3 & 7) << 8, 0}, 255 * (high >> 15), high >> 12 & 7};
    } else {
        uint32_t high = nibble_at(b + 32, i);
        return {
            {b[i] | (high & 7) << 8, 0}, 255 * (high >> 3), load_16(b + 48 + i / 8 * 2) >> i / 2 % 4 * 3 & 7};
    }
}

template <unsigned type>
DEVICE void unpack_grid(weight_group &g, const uint8_t *b, unsigned index, const gpu_codebook *codebook)
{
    const bool by_fours = type == DTYPE_IQ3_S || type == DTYPE_IQ3_XXS;
    g.d = codebook->unit * (type == DTYPE_IQ1_M
                                ? from_half(b[49] >> 4 | (b[51] & 0xf0) | b[53] >> 4 << 8 | b[55] >> 4 << 12)
                                : load_half(b));
    UNROLL
    for (unsigned i = 0; i < 4; i++) {
        grid_octet o = octet_at<type>(b, 4 * index + i);
        g.scales[i / 2] = (int)(2 * o.scale + 1);
        UNROLL
        for (unsigned half = 0; half < 2; half++) {
            uint32_t codes = by_fours ? codebook->grid[o.indices[half]]
                                      : codebook->grid[o.indices[0]] >> 2 * half & 0x3333;
            /* Columns go 0, 2, 1, 3 in a grid's nibbles. */
            uint32_t signs = o.signs >> 4 * half;
            codes |= (signs & 1) << 3 | (signs & 4) << 5 | (signs & 2) << 10 | (signs & 8) << 12;
            g.words[2 * i + half] = __byte_perm(levels_of_nibbles(codebook, codes), 0, 0x3120);
        }
    }
    set_zero_point(g, codebook->zero_point);
}

/* A little-endian stream of codes. */
template <unsigned bits> DEVICE void unpack_stream(weight_group &g, const uint8_t *from)
{
    uint32_t packed[bits];
    load_words(packed, from);
    UNROLL
    for (unsigned c = 0; c < GROUP; c++) {
        unsigned first = c * bits, last = first + bits - 1;
        uint32_t code = __funnelshift_r(packed[first / 32], packed[last / 32], first % 32);
        g.words[c / 4] |= (code & ((1U << bits) - 1)) << c % 4 * 8;
    }
}

template <unsigned bits>
DEVICE void unpack_affine(weight_group &g, const matrix_view &m, weight_row row, uint32_t index)
{
    unpack_stream<bits>(g, row.data + index * 4 * bits);
    UNROLL
    for (uint32_t &word : g.words)
        word ^= bits == 8 ? ONES * 128 : 0;
    set_scales(g, load_scale(m, row.scales, (row.first_group + index) * GROUP));
    set_mins(g, -load_scale(m, row.biases, (row.first_group + index) * GROUP));
}

DEVICE void unpack_fp4_stream(weight_group &g, const matrix_view &m, const uint8_t *from)
{
    uint32_t packed[4];
    load_words(packed, from);
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        g.words[i] = levels_of_nibbles(m.codebook, packed[i / 2] >> i % 2 * 16);
}

/* Two unsigned E4M3 scales, in units of 2^-9. The NaN stands for zero. `d` also halves the doubled levels. */
#define NVFP4_UNIT 0x1p-10F

DEVICE void set_nvfp4_scales(weight_group &g, const uint8_t *codes)
{
    g.d = NVFP4_UNIT;
    UNROLL
    for (unsigned half = 0; half < 2; half++)
        g.scales[half] = codes[half] == 127 ? 0 : (int)(from_half((codes[half] & 127) << 7) * 0x1p17F);
}

/* Each eight bytes have eight columns in their low nibbles, and the next eight in their high ones. */
DEVICE void unpack_nvfp4(weight_group &g, const uint8_t *block, unsigned half, const gpu_codebook *codebook)
{
    weight_group nibbles;
    unpack_nibbles(nibbles, block + 4 + 16 * half, codebook);
    UNROLL
    for (unsigned i = 0; i < 8; i++)
        g.words[i] = nibbles.words[i / 4 * 2 + i % 2 + i / 2 % 2 * 4];
    set_nvfp4_scales(g, block + 2 * half);
}

template <unsigned type, bool aligned>
DEVICE weight_group unpack(const matrix_view &m, weight_row row, uint32_t super_block, group_place at)
{
    weight_group g = {};
    uint32_t i = 4 * at.half + 2 * at.pair + at.odd, index = 8 * super_block + i;
    auto block = [&](uint32_t bytes) { return row.data + super_block * bytes; };
    auto small = [&](size_t bytes) { return row.data + index * bytes; };
    if constexpr (type == DTYPE_Q8_0) {
        load_words(g.words, small(34) + 2);
        set_scales(g, load_half(small(34)));
    } else if constexpr (type == DTYPE_IQ4_NL) {
        unpack_nibbles(g, small(18) + 2, m.codebook);
        set_scales(g, load_half(small(18)));
    } else if constexpr (type == DTYPE_MXFP4) {
        unpack_nibbles(g, small(17) + 1, m.codebook);
        set_scales(g, e8m0_half(*small(17)));
    } else if constexpr (type == DTYPE_Q4_0 || type == DTYPE_Q5_0) {
        unpack_legacy<type == DTYPE_Q5_0, false>(g, row.data, index);
    } else if constexpr (type == DTYPE_Q4_1 || type == DTYPE_Q5_1) {
        unpack_legacy<type == DTYPE_Q5_1, true>(g, row.data, index);
    } else if constexpr (type == DTYPE_Q2_K) {
        unpack_q2_k(g, block(84), i);
    } else if constexpr (type == DTYPE_Q3_K) {
        unpack_q3_k(g, block(110), i);
    } else if constexpr (type == DTYPE_Q4_K || type == DTYPE_Q5_K) {
        unpack_q4_k_or_q5_k<type == DTYPE_Q5_K, aligned>(g, block(type == DTYPE_Q5_K ? 176 : 144), at);
    } else if constexpr (type == DTYPE_Q6_K) {
        unpack_q6_k(g, block(210), at);
    } else if constexpr (type == DTYPE_IQ4_XS) {
        unpack_iq4_xs(g, block(136), i, m.codebook);
    } else if constexpr (type >= DTYPE_IQ3_S && type <= DTYPE_IQ1_M) {
        constexpr unsigned sizes[] = {110, 98, 82, 74, 66, 50, 56}, size = sizes[type - DTYPE_IQ3_S];
        unpack_grid<type>(g, block(size), i, m.codebook);
    } else if constexpr (type == DTYPE_FP4) {
        unpack_fp4_stream(g, m, small(16));
        set_scales(g, 0.5F * load_scale(m, row.scales, (row.first_group + index) * GROUP));
    } else if constexpr (type == DTYPE_FP4_16) {
        unpack_fp4_stream(g, m, small(16));
        set_nvfp4_scales(g, row.scales + 2 * (row.first_group + index));
    } else if constexpr (type == DTYPE_NVFP4) {
        unpack_nvfp4(g, row.data + index / 2 * 36, index % 2, m.codebook);
    } else if constexpr (type == DTYPE_Q2_0) {
        const uint8_t *both = row.data + index / 2 * 18;
        unpack_stream<2>(g, both + 2 + index % 2 * 8);
        subtract_zero_point(g, 1);
        set_scales(g, load_half(both));
    } else if constexpr (type == DTYPE_INT4) {
        unpack_stream<4>(g, small(16));
        subtract_zero_point(g, 8);
        set_scales(g, load_scale(m, row.scales, (row.first_group + index) * GROUP));
    } else {
        unpack_affine<type == DTYPE_AFFINE_8 ? 8 : type - DTYPE_AFFINE_2 + 2>(g, m, row, index);
    }
    return g;
}

template <unsigned type, bool aligned>
DEVICE weight_group unpack(const matrix_view &m, weight_row row, uint32_t index)
{
    return unpack<type, aligned>(m, row, index / 8, {index / 4 % 2, index / 2 % 2, index % 2});
}

/* The bytes of eight weights of `size` bytes, from a multiple of eight on. Past the row's end they are zero.
 */
template <unsigned size, bool aligned>
DEVICE void load_weights(uint32_t (&words)[2 * size], const uint8_t *row, uint32_t columns, uint32_t column)
{
    const uint8_t *from = row + (size_t)column * size;
    if constexpr (aligned) {
        /* Without a branch, the loads of several calls can overlap. */
        load_words<aligned>(words, column < columns ? from : row);
        UNROLL
        for (uint32_t &word : words)
            word = column < columns ? word : 0;
    } else if (column + 8 <= columns) {
        load_words(words, from);
    } else {
        UNROLL
        for (unsigned i = 0; i < 8 * size; i++)
            words[i / 4] |= column + i / size < columns ? (uint32_t)from[i] << i % 4 * 8 : 0;
    }
}

template <unsigned type, bool aligned>
DEVICE void unpack_floats(float (&out)[8], const uint8_t *row, uint32_t columns, uint32_t column)
{
    constexpr unsigned size = type == DTYPE_F32 ? 4 : 2;
    uint32_t words[2 * size] = {};
    load_weights<size, aligned>(words, row, columns, column);
    UNROLL
    for (unsigned i = 0; i < 8; i++) {
        uint32_t bits = words[i * size / 4] >> i * size % 4 * 8;
        out[i] =
            type == DTYPE_F16 ? from_half(bits) : __uint_as_float(type == DTYPE_BF16 ? bits << 16 : bits);
    }
}

/* E4M3's bits are a half's, for a value 256 times too small. It has one NaN of each sign. */
DEVICE void unpack_fp8_codes(float (&out)[8], const uint8_t *row, uint32_t columns, uint32_t column)
{
    uint32_t words[2] = {};
    load_weights<1, false>(words, row, columns, column);
    UNROLL
    for (unsigned i = 0; i < 8; i += 2) {
        uint32_t pair = __byte_perm(words[i / 4], 0, i % 4 ? 0x3424 : 0x1404), magnitudes = pair & 0x7f007f00;
        pair = (pair & 0x80008000) | magnitudes >> 1 | ((magnitudes + 0x01000100) & 0x80008000) >> 1;
        out[i] = from_half(pair);
        out[i + 1] = from_half(pair >> 16);
    }
}

DEVICE float fp8_scale(const matrix_view &m, weight_row row, uint32_t column)
{
    return m.group_rows ? load_scale(m, row.scales, column) : 1;
}

/* What a sum over those codes is multiplied by. */
DEVICE float fp8_factor(const matrix_view &m, weight_row row, uint32_t column)
{
    return fp8_scale(m, row, column) * 256;
}

/* A type and its alignment as constants, for a generic lambda. */
template <unsigned type_, bool aligned_ = false> struct type_tag {
    static constexpr unsigned type = type_;
    static constexpr bool aligned = aligned_;
};

/* Wide loads are compiled only where blocks are multiples of 16 bytes. */
template <unsigned type, class F> DEVICE void with_alignment(const matrix_view &m, F visit)
{
    if (m.aligned)
        visit(type_tag<type, true>());
    else
        visit(type_tag<type>());
}

/* Calls visit(type_tag) for the matrix's type, so that `visit` is compiled once for each type. */
template <unsigned type = DTYPE_Q8_0, class F> DEVICE void with_block_type(const matrix_view &m, F visit)
{
    if (m.type != type) {
        if constexpr (type < DTYPE_FP4)
            with_block_type<type + 1 == DTYPE_F8_E4M3 ? type + 2 : type + 1>(m, visit);
    } else if constexpr (type == DTYPE_Q4_K || type == DTYPE_Q5_K) {
        with_alignment<type>(m, visit);
    } else {
        visit(type_tag<type>());
    }
}

template <class F> DEVICE void with_float_type(const matrix_view &m, F visit)
{
    if (m.type == DTYPE_F32)
        with_alignment<DTYPE_F32>(m, visit);
    else if (m.type == DTYPE_F16)
        with_alignment<DTYPE_F16>(m, visit);
    else
        with_alignment<DTYPE_BF16>(m, visit);
}

/* Eight weights of any type, from a multiple of eight on. The first must be within the row. */
DEVICE void dequantize_eight(float (&out)[8], const matrix_view &m, weight_row row, uint32_t column)
{
    if (m.terms == TERMS_FLOAT) {
        with_float_type(m,
                        [&](auto k) { unpack_floats<k.type, k.aligned>(out, row.data, m.columns, column); });
    } else if (m.terms == TERMS_FP8) {
        unpack_fp8_codes(out, row.data, m.columns, column);
        float scale = fp8_scale(m, row, column);
        UNROLL
        for (float &weight : out)
            weight = weight * 256 * scale;
    } else {
        weight_group g = {};
        with_block_type(m, [&](auto k) { g = unpack<k.type, k.aligned>(m, row, column / GROUP); });
        UNROLL
        for (unsigned c = 0; c < GROUP; c++)
            if (c / 8 == column % GROUP / 8)
                out[c % 8] =
                    g.d * g.scales[c / 16] * ((int8_t)(g.words[c / 4] >> c % 4 * 8) + lift_of(m.type)) -
                    g.dmin * g.mins[c / 16];
    }
    float multiplier = multiplier_of(m);
    UNROLL
    for (float &weight : out)
        weight *= multiplier;
}
