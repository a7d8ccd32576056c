/* The meaning of each weight type, and the order of arithmetic that every kernel set follows. */
#include "kernels/reference/half.h"
#include "kernels/set.h"

/* Any quantized block. The weight in column c of group g is step * scales[g] * values[c] - base * mins[g].
 * Blocks of 32 have only a step and signed values. */
struct block {
    float step, base;
    unsigned group_length;
    int scales[16], mins[16];
    int8_t values[CHUNK];
};

static uint16_t load_16(const uint8_t *bytes)
{
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

static float load_float(enum dtype type, const uint8_t *row, size_t column)
{
    if (type == DTYPE_F16)
        return half_to_float(load_16(row + 2 * column));
    if (type == DTYPE_BF16)
        return float_from_bits((uint32_t)load_16(row + 2 * column) << 16);
    float value;
    memcpy(&value, row + 4 * column, sizeof value);
    return value;
}

/* Bytes hold column c in their low half and column c + `run` in their high half, run after run. */
static int nibble(const uint8_t *bytes, unsigned column, unsigned run)
{
    return bytes[column / (2 * run) * run + column % run] >> (column / run % 2 * 4) & 15;
}

static void read_small(struct block *block, enum dtype type, const uint8_t *bytes)
{
    block->step = half_to_float(load_16(bytes));
    for (unsigned c = 0; c < 32; c++)
        if (type == DTYPE_Q8_0)
            block->values[c] = (int8_t)bytes[2 + c];
        else if (type == DTYPE_Q4_0)
            block->values[c] = (int8_t)(nibble(bytes + 2, c, 16) - 8);
        else
            block->values[c] = (int8_t)(nibble(bytes + 6, c, 16) + (bytes[2 + c / 8] >> c % 8 & 1) * 16 - 16);
}

static void read_q4_k_or_q5_k(struct block *block, enum dtype type, const uint8_t *bytes)
{
    block->step = half_to_float(load_16(bytes));
    block->base = half_to_float(load_16(bytes + 2));
    block->group_length = 32;
    const uint8_t *packed = bytes + 4;
    for (unsigned g = 0; g < 4; g++) {
        block->scales[g] = packed[g] & 63;
        block->mins[g] = packed[g + 4] & 63;
        block->scales[g + 4] = (packed[g + 8] & 15) | packed[g] >> 6 << 4;
        block->mins[g + 4] = packed[g + 8] >> 4 | packed[g + 4] >> 6 << 4;
    }
    for (unsigned c = 0; c < CHUNK; c++)
        if (type == DTYPE_Q4_K)
            block->values[c] = (int8_t)nibble(bytes + 16, c, 32);
        else
            block->values[c] = (int8_t)(nibble(bytes + 48, c, 32) | (bytes[16 + c % 32] >> c / 32 & 1) << 4);
}

static void read_q6_k(struct block *block, const uint8_t *bytes)
{
    block->step = half_to_float(load_16(bytes + 208));
    block->base = block->step * 32;
    block->group_length = 16;
    for (unsigned g = 0; g < 16; g++)
        block->scales[g] = block->mins[g] = (bytes[192 + g] ^ 128) - 128;
    for (unsigned c = 0; c < CHUNK; c++) {
        int high = bytes[128 + c / 128 * 32 + c % 32] >> (c % 128 / 32 * 2) & 3;
        block->values[c] = (int8_t)(nibble(bytes, c, 64) | high << 4);
    }
}

static void read_block(struct block *block, enum dtype type, const uint8_t *row, size_t index)
{
    const uint8_t *bytes = row + index * dtypes[type].block_bytes;
    if (type == DTYPE_Q6_K)
        read_q6_k(block, bytes);
    else if (type == DTYPE_Q4_K || type == DTYPE_Q5_K)
        read_q4_k_or_q5_k(block, type, bytes);
    else
        read_small(block, type, bytes);
}

void reference_decode(float *out, enum dtype type, const uint8_t *weights, uint32_t count)
{
    uint32_t length = dtypes[type].block_length;
    struct block block = {0};
    for (uint32_t i = 0; i < count; i++) {
        if (length == 1) {
            out[i] = load_float(type, weights, i);
            continue;
        }
        uint32_t c = i % length;
        if (c == 0)
            read_block(&block, type, weights, i / length);
        if (block.group_length == 0) {
            out[i] = block.step * block.values[c];
            continue;
        }
        uint32_t g = c / block.group_length;
        out[i] = block.step * block.scales[g] * block.values[c] - block.base * block.mins[g];
    }
}

static float add_small(float sum, const struct block *block, const struct chunk *input, uint32_t index)
{
    input += index / 8;
    int32_t dot = 0;
    for (unsigned c = 0; c < 32; c++)
        dot += block->values[c] * input->values[index % 8 * 32 + c];
    return fmaf((float)dot, block->step * input->small.scales[index % 8], sum);
}

static float add_super(float sum, const struct block *block, const struct chunk *input)
{
    int32_t dot = 0, offset = 0;
    for (unsigned g = 0, c = 0; c < CHUNK; g++)
        for (unsigned end = c + block->group_length; c < end; c++) {
            dot += block->scales[g] * block->values[c] * input->values[c];
            offset += block->mins[g] * input->values[c];
        }
    return fmaf(fmaf((float)dot, block->step, (float)offset * -block->base), input->super.scale, sum);
}

static void multiply_row(const struct product_part *part, const uint8_t *row, float *sums)
{
    enum input_form form = input_form(part->type);
    struct block block = {0};
    for (uint32_t b = 0; b < part->columns / dtypes[part->type].block_length; b++) {
        if (form == FORM_FLOAT)
            block.step = load_float(part->type, row, b);
        else
            read_block(&block, part->type, row, b);
        for (uint32_t i = 0; i < part->input_count; i++) {
            const float *floats = part->inputs[i];
            const struct chunk *chunks = part->inputs[i];
            sums[i] = form == FORM_FLOAT   ? fmaf(block.step, floats[b], sums[i])
                      : form == FORM_SMALL ? add_small(sums[i], &block, chunks, b)
                                           : add_super(sums[i], &block, chunks + b);
        }
    }
}

void reference_multiply(const struct product_part *part)
{
    for (uint32_t r = 0; r < part->rows; r++) {
        float sums[PRODUCT_INPUT_LIMIT] = {0};
        multiply_row(part, part->weights + r * dtype_bytes(part->type, part->columns), sums);
        for (uint32_t i = 0; i < part->input_count; i++)
            part->output[i * part->output_stride + r] = sums[i];
    }
}
