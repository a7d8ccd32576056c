#include "backend/cpu/reference/block.h"

#include "backend/codebooks.h"

static float load_half(const uint8_t *bytes)
{
    return half_to_float(load_16(bytes));
}

/* An exponent gives half its power, since FP4's levels are doubled. */
static float load_scale(const buffer *plane, struct grouping grouping, size_t column)
{
    size_t group = column / grouping.columns;
    if (grouping.type != SCALE_E8M0)
        return load_float((enum dtype)grouping.type, cpu_memory(plane), group);
    int exponent = cpu_memory(plane)[group];
    return exponent == 255 ? INFINITY : ldexpf(1, exponent - 128);
}

/* E4M3 has no infinities, and one NaN of each sign. */
static float fp8_value(uint8_t code)
{
    int exponent = code >> 3 & 15, fraction = code & 7;
    float magnitude = exponent ? (float)((8 + fraction) << exponent) * 0x1p-10F : (float)fraction * 0x1p-9F;
    return (code & 127) == 127 ? NAN : code & 128 ? -magnitude : magnitude;
}

float fp8_read(const struct weights *row, size_t column)
{
    return fp8_value(cpu_memory(row->data)[column]) *
           load_scale(row->scales.steps, row->scales.grouping, column);
}

/* Up to 9 bits of a little-endian stream. */
static int bits_at(const uint8_t *bytes, unsigned first, unsigned count)
{
    int both = first % 8 + count > 8 ? load_16(bytes + first / 8) : bytes[first / 8];
    return both >> first % 8 & ((1 << count) - 1);
}

/* `run` bytes hold `run` columns in their lowest `bits`, the next columns above those, and so on. */
static int striped(const uint8_t *bytes, unsigned column, unsigned bits, unsigned run)
{
    unsigned stripes = 8 / bits;
    return bits_at(bytes + column / (stripes * run) * run + column % run, column / run % stripes * bits,
                   bits);
}

/* For values that are `raise` too high: the mins take that off again. */
static void lower_by(struct block *block, int raise)
{
    block->base = block->step * raise;
    memcpy(block->mins, block->scales, sizeof block->mins);
}

static int small_value(enum dtype type, const uint8_t *bytes, unsigned c)
{
    switch (type) {
    case DTYPE_Q4_0: return striped(bytes + 2, c, 4, 16) - 8;
    case DTYPE_Q4_1: return striped(bytes + 4, c, 4, 16);
    case DTYPE_Q5_0: return striped(bytes + 6, c, 4, 16) + 16 * bits_at(bytes + 2, c, 1) - 16;
    case DTYPE_Q5_1: return striped(bytes + 8, c, 4, 16) + 16 * bits_at(bytes + 4, c, 1);
    case DTYPE_IQ4_NL: return iq4_levels[striped(bytes + 2, c, 4, 16)];
    case DTYPE_MXFP4: return mxfp4_levels[striped(bytes + 1, c, 4, 16)];
    default: return (bytes[2 + c] ^ 128) - 128;
    }
}

static void read_small(struct block *block, enum dtype type, const uint8_t *bytes)
{
    block->step = type == DTYPE_MXFP4 ? ldexpf(1, bytes[0] - 128) : load_half(bytes);
    block->scales[0] = 1;
    if (type == DTYPE_Q4_1 || type == DTYPE_Q5_1) {
        block->base = -load_half(bytes + 2);
        block->mins[0] = 1;
    }
    for (unsigned c = 0; c < 32; c++)
        block->values[c] = (int16_t)small_value(type, bytes, c);
}

static void read_bare(struct block *block, const struct weights *row, const uint8_t *bytes, size_t column)
{
    unsigned bits = dtypes[row->type].block_bytes / 4;
    block->step = load_scale(row->scales.steps, row->scales.grouping, column);
    block->scales[0] = 1;
    if (dtype_is_affine(row->type)) {
        block->base = -load_scale(row->scales.biases, row->scales.grouping, column);
        block->mins[0] = 1;
    }
    for (unsigned c = 0; c < 32; c++) {
        int code = bits_at(bytes, c * bits, bits);
        block->values[c] = (int16_t)(row->type == DTYPE_FP4 ? mxfp4_levels[code] : code);
    }
}

static void read_q2_k(struct block *block, const uint8_t *bytes)
{
    block->step = load_half(bytes + 80);
    block->base = load_half(bytes + 82);
    block->group_length = 16;
    for (unsigned g = 0; g < 16; g++) {
        block->scales[g] = bytes[g] & 15;
        block->mins[g] = bytes[g] >> 4;
    }
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        block->values[c] = (int16_t)striped(bytes + 16, c, 2, 32);
}

static void read_q3_k(struct block *block, const uint8_t *bytes)
{
    block->step = load_half(bytes + 108);
    block->group_length = 16;
    for (unsigned g = 0; g < 16; g++)
        block->scales[g] = (striped(bytes + 96, g, 4, 8) | striped(bytes + 104, g, 2, 4) << 4) - 32;
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        block->values[c] = (int16_t)(striped(bytes + 32, c, 2, 32) | striped(bytes, c, 1, 32) << 2);
    lower_by(block, 4);
}

static void read_q4_k_or_q5_k(struct block *block, enum dtype type, const uint8_t *bytes)
{
    block->step = load_half(bytes);
    block->base = load_half(bytes + 2);
    const uint8_t *packed = bytes + 4;
    for (unsigned g = 0; g < 4; g++) {
        block->scales[g] = packed[g] & 63;
        block->mins[g] = packed[g + 4] & 63;
        block->scales[g + 4] = (packed[g + 8] & 15) | packed[g] >> 6 << 4;
        block->mins[g + 4] = packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4;
    }
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        if (type == DTYPE_Q4_K)
            block->values[c] = (int16_t)striped(bytes + 16, c, 4, 32);
        else
            block->values[c] = (int16_t)(striped(bytes + 48, c, 4, 32) | striped(bytes + 16, c, 1, 32) << 4);
}

static void read_q6_k(struct block *block, const uint8_t *bytes)
{
    block->step = load_half(bytes + 208);
    block->group_length = 16;
    for (unsigned g = 0; g < 16; g++)
        block->scales[g] = (bytes[192 + g] ^ 128) - 128;
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        block->values[c] = (int16_t)((striped(bytes, c, 4, 64) | striped(bytes + 128, c, 2, 32) << 4) - 32);
}

static void read_iq4_xs(struct block *block, const uint8_t *bytes)
{
    block->step = load_half(bytes);
    for (unsigned g = 0; g < 8; g++)
        block->scales[g] = (bits_at(bytes + 4, 4 * g, 4) | bits_at(bytes + 2, 2 * g, 2) << 4) - 32;
    for (unsigned c = 0; c < SUPER_BLOCK; c++)
        block->values[c] = (int16_t)iq4_levels[striped(bytes + 8, c, 4, 16)];
}

/* What a grid type stores for eight columns. */
struct octet {
    int indices[2], signs, scale;
};

/* The eighth sign is not stored: it makes the number of minuses even. */
static int with_parity(int signs)
{
    return signs | __builtin_parity((unsigned)signs) << 7;
}

/* The XXS types have a word for each four octets: seven signs each, and their scale. */
static struct octet xxs_octet(int first, int second, const uint8_t *word, unsigned i)
{
    return (struct octet){{first, second}, with_parity(bits_at(word, i % 4 * 7, 7)), word[3] >> 4};
}

static struct octet read_octet(enum dtype type, const uint8_t *bytes, unsigned i)
{
    switch (type) {
    case DTYPE_IQ3_S:
        return (struct octet){{bytes[2 + 2 * i] | bits_at(bytes + 66, 2 * i, 1) << 8,
                               bytes[3 + 2 * i] | bits_at(bytes + 66, 2 * i + 1, 1) << 8},
                              bytes[74 + i],
                              bits_at(bytes + 106, i / 4 * 4, 4)};
    case DTYPE_IQ3_XXS: return xxs_octet(bytes[2 + 2 * i], bytes[3 + 2 * i], bytes + 66 + i / 4 * 4, i);
    case DTYPE_IQ2_S:
        return (struct octet){{bytes[2 + i] | bits_at(bytes + 66, 2 * i, 2) << 8},
                              bytes[34 + i],
                              bits_at(bytes + 74, i / 2 * 4, 4)};
    case DTYPE_IQ2_XS:
        return (struct octet){{bits_at(bytes + 2, 16 * i, 9)},
                              with_parity(bytes[3 + 2 * i] >> 1),
                              bits_at(bytes + 66, i / 2 * 4, 4)};
    case DTYPE_IQ2_XXS: return xxs_octet(bytes[2 + i / 4 * 8 + i % 4], 0, bytes + 6 + i / 4 * 8, i);
    case DTYPE_IQ1_S: {
        const uint8_t *high = bytes + 34 + i / 4 * 2;
        return (struct octet){{bytes[2 + i] | bits_at(high, i % 4 * 3, 3) << 8},
                              255 * bits_at(high, 15, 1),
                              bits_at(high, 12, 3)};
    }
    default:
        return (struct octet){{bytes[i] | bits_at(bytes + 32, 4 * i, 3) << 8},
                              255 * bits_at(bytes + 32, 4 * i + 3, 1),
                              bits_at(bytes + 48 + i / 8 * 2, i / 2 % 4 * 3, 3)};
    }
}

/* It lies in the spare nibbles of the scales. */
static float iq1_m_step(const uint8_t *bytes)
{
    return half_to_float(
        (uint16_t)(bytes[49] >> 4 | (bytes[51] & 0xf0) | bytes[53] >> 4 << 8 | bytes[55] >> 4 << 12));
}

static void read_grid(struct block *block, enum dtype type, const uint8_t *bytes)
{
    struct codebook book = codebook_of(type);
    block->step = book.unit * (type == DTYPE_IQ1_M ? iq1_m_step(bytes) : load_half(bytes));
    block->group_length = 16;
    for (unsigned i = 0; i < SUPER_BLOCK / 8; i++) {
        struct octet octet = read_octet(type, bytes, i);
        block->scales[i / 2] = 2 * octet.scale + 1;
        for (unsigned c = 0; c < 8; c++) {
            int nibble = book.grid[octet.indices[c / book.entry_columns]] >> 4 * sum_slot(c % 4) & 15;
            int code = book.entry_columns == 4 ? nibble : nibble >> c / 4 * 2 & 3;
            block->values[8 * i + c] =
                (int16_t)(book.levels[code + (octet.signs >> c & 1) * GRID_SIGN] + book.raise);
        }
    }
    lower_by(block, book.raise);
}

void block_read(struct block *block, const struct weights *row, size_t index)
{
    enum dtype type = row->type;
    const uint8_t *bytes = cpu_memory(row->data) + index * dtypes[type].block_bytes;
    block->base = 0;
    block->group_length = 32;
    memset(block->mins, 0, sizeof block->mins);
    if (dtype_is_bare(type))
        read_bare(block, row, bytes, 32 * index);
    else if (input_form(type) == FORM_SMALL)
        read_small(block, type, bytes);
    else if (type == DTYPE_Q2_K)
        read_q2_k(block, bytes);
    else if (type == DTYPE_Q3_K)
        read_q3_k(block, bytes);
    else if (type == DTYPE_Q4_K || type == DTYPE_Q5_K)
        read_q4_k_or_q5_k(block, type, bytes);
    else if (type == DTYPE_Q6_K)
        read_q6_k(block, bytes);
    else if (type == DTYPE_IQ4_XS)
        read_iq4_xs(block, bytes);
    else
        read_grid(block, type, bytes);
}
