/* The order of arithmetic that every kernel set follows. */
#include "kernels/reference/block.h"
#include "kernels/reference/half.h"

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
            block_read(&block, type, weights, i / length);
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
    float scale = input->small.scales[index % 8];
    if (!block->mins[0])
        return fmaf((float)dot, block->step * scale, sum);
    return fmaf(fmaf((float)dot, block->step, (float)input->small.sums[index % 8] * -block->base), scale,
                sum);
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
            block_read(&block, part->type, row, b);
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
