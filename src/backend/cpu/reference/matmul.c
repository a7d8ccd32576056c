/* The order of arithmetic that every kernel set follows. */
#include "backend/cpu/reference/block.h"

void reference_dequantize_row(float *out, const struct weights *row, uint32_t first, uint32_t count)
{
    uint32_t length = dtypes[row->type].block_length;
    if (length == 1) {
        for (uint32_t i = 0; i < count; i++)
            out[i] = weight_read(row, first + i);
        return;
    }
    struct block block = {0};
    for (uint32_t i = 0; i < count; i++) {
        uint32_t c = (first + i) % length;
        if (c == 0 || i == 0)
            block_read(&block, row, (first + i) / length);
        uint32_t g = c / block.group_length;
        out[i] = block.step * block.scales[g] * block.values[c] - block.base * block.mins[g];
    }
}

void reference_dequantize(float *out, enum dtype type, const uint8_t *weights, uint32_t count)
{
    reference_dequantize_row(out, &(struct weights){type, cpu_buffer(weights), 1, .columns = count}, 0,
                             count);
}

static float add_small(float sum, const struct block *block, const struct q8_block *input, uint32_t index,
                       enum input_form form)
{
    input += index / 8;
    int32_t dot = 0;
    for (unsigned c = 0; c < 32; c++)
        dot += block->values[c] * input->values[index % 8 * 32 + (form == FORM_PAIRED ? paired_slot(c) : c)];
    float scale = input->small.scales[index % 8];
    if (!block->mins[0])
        return fmaf((float)dot, block->step * scale, sum);
    return fmaf(fmaf((float)dot, block->step, (float)input->small.sums[index % 8] * -block->base), scale,
                sum);
}

static float add_super(float sum, const struct block *block, const struct q8_block *input)
{
    int32_t dot = 0, offset = 0;
    for (unsigned g = 0, c = 0; c < SUPER_BLOCK; g++)
        for (unsigned end = c + block->group_length; c < end; c++) {
            dot += block->scales[g] * block->values[c] * input->values[c];
            offset += block->mins[g] * input->values[c];
        }
    return fmaf(fmaf((float)dot, block->step, (float)offset * -block->base), input->super.scale, sum);
}

static void multiply_row(const struct matmul_part *part, struct weights row, float *sums)
{
    enum input_form form = input_form(row.type);
    struct block block = {0};
    for (uint32_t b = 0; b < row.columns / dtypes[row.type].block_length; b++) {
        if (form == FORM_FLOAT)
            block.step = weight_read(&row, b);
        else
            block_read(&block, &row, b);
        for (uint32_t i = 0; i < part->input_count; i++) {
            const float *floats = part->inputs[i];
            const struct q8_block *chunks = part->inputs[i];
            sums[i] = form == FORM_FLOAT   ? fmaf(block.step, floats[b], sums[i])
                      : form == FORM_SUPER ? add_super(sums[i], &block, chunks + b)
                                           : add_small(sums[i], &block, chunks, b, form);
        }
    }
}

void reference_matmul(const struct matmul_part *part)
{
    for (uint32_t r = 0; r < part->weights.rows; r++) {
        float sums[MATMUL_INPUT_LIMIT] = {0};
        multiply_row(part, weights_range(part->weights, r, 1), sums);
        for (uint32_t i = 0; i < part->input_count; i++)
            *matmul_output(part, i, r) = sums[i];
    }
}
