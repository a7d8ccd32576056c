/* Fusing the steps between two blocks: the sum of the experts, the residual adds, the norm, and the rounding
 * of the next matmul's input. As row operations each would wait for the one before it to reach memory. So
 * they are held back in a chain, which one kernel runs in registers.
 *
 * A step joins the chain if it reads what the last one gave. Any other operation ends the chain. */
#include "backend/cuda/cuda_device.h"

#include <string.h>

static bool is_same(struct rows a, struct rows b)
{
    return a.data == b.data && a.count == b.count && a.width == b.width && a.stride == b.stride;
}

/* A block takes a row, and may be a step ahead of another. So an array may occur twice only row for row. */
static bool conflicts(const struct cuda_chain *chain, struct rows rows)
{
    for (uint32_t i = 0; i < chain->touched_count; i++)
        if (rows_overlap(chain->touched[i], rows) && !is_same(chain->touched[i], rows))
            return true;
    return false;
}

static void touch(struct cuda_chain *chain, struct rows rows)
{
    chain->touched[chain->touched_count++] = rows;
}

void chain_end(struct cuda_device *cuda)
{
    struct cuda_chain *chain = &cuda->chain;
    const struct chain_args *args = &chain->args;
    if (!chain->touched_count)
        return;
    chain->touched_count = 0;
    if (args->combine.outputs.data || args->normed.data) {
        queue_launch(cuda, KERNEL_run_chain, (struct launch_grid){args->value.count, 1, 1}, args);
    } else {
        /* Adds alone can share a launch with what follows. */
        for (uint32_t i = 0; i < args->add_count; i++)
            queue_row_op(cuda, (struct row_op){ROW_ADD, .output = args->adds[i].sum,
                                               .input = i ? args->adds[i - 1].sum : args->value,
                                               .float_arg = args->adds[i].factor});
    }
    memset(&chain->args, 0, sizeof chain->args);
}

/* Makes the chain ready for a step from `input` to `output`. `fits` is whether the chain has a place for it.
 */
static struct chain_args *extend(struct cuda_device *cuda, bool fits, struct rows input, struct rows output)
{
    struct cuda_chain *chain = &cuda->chain;
    if (!chain->touched_count || !fits || !is_same(chain->last, input) || conflicts(chain, output)) {
        chain_end(cuda);
        chain->args.value = input;
        touch(chain, input);
    }
    touch(chain, output);
    chain->last = output;
    return &chain->args;
}

static void cuda_moe_combine(struct device *device, const struct moe_combine *combine)
{
    struct cuda_device *cuda = cuda_of(device);
    struct routing routing = combine->routing;
    struct chain_args *args = extend(cuda, false, combine->output, combine->output);
    args->combine = *combine;
    args->gave_up = (uint32_t *)buffer_at(cuda->queue.staging_on_gpu, GAVE_UP_OFFSET);
    args->patience = (uint64_t)(cuda->driver->flag_patience * 1e9);
    touch(&cuda->chain, combine->outputs);
    touch(&cuda->chain, rows_over(routing.ids, sizeof(uint32_t) * routing_assignments(routing)));
    touch(&cuda->chain, rows_over(routing.weights, sizeof(float) * routing_assignments(routing)));
}

/* The kernel reads all the sums first, so none may be an array that the chain writes. */
static void cuda_add(struct device *device, struct rows sum, struct rows addend, float factor)
{
    const struct chain_args *before = &cuda_of(device)->chain.args;
    bool fits = before->add_count < CHAIN_ADDS && !before->normed.data && !rows_overlap(before->value, sum) &&
                !rows_overlap(before->adds->sum, sum);
    addend = (struct rows){addend.data, sum.count, sum.width, addend.stride};
    struct chain_args *args = extend(cuda_of(device), fits, addend, sum);
    args->adds[args->add_count].sum = sum;
    args->adds[args->add_count++].factor = factor;
}

/* A head is too narrow to be worth a block. */
static void cuda_rms_norm(struct device *device, struct rows output, struct rows input, const buffer *weight,
                          float epsilon)
{
    struct cuda_device *cuda = cuda_of(device);
    input.count = output.count;
    if (input.width <= PIECE) {
        queue_row_op(cuda, (struct row_op){ROW_RMS_NORM, .output = output, .input = input,
                                           .vector = (const float *)weight, .float_arg = epsilon});
        return;
    }
    struct chain_args *args = extend(cuda, !cuda->chain.args.normed.data, input, output);
    args->normed = output;
    args->weight = (const float *)weight;
    args->epsilon = epsilon;
}

bool chain_quantize(struct cuda_device *cuda, struct rows output, struct rows input, bool one_scale)
{
    struct cuda_chain *chain = &cuda->chain;
    if (!is_same(chain->args.normed, input) || chain->args.quantized.data || conflicts(chain, output))
        return false;
    chain->args.quantized = output;
    chain->args.one_scale = one_scale;
    touch(chain, output);
    return true;
}

bool chain_write(struct cuda_device *cuda, buffer *to, const void *from, uint32_t words)
{
    struct cuda_chain *chain = &cuda->chain;
    struct rows rows = {to, 1, words, 0};
    if (!chain->args.normed.data || chain->args.write_count == CHAIN_WRITES)
        return false;
    for (uint32_t i = 0; i < chain->touched_count; i++)
        if (rows_overlap(chain->touched[i], rows))
            return false;
    struct chain_write *write = &chain->args.writes[chain->args.write_count++];
    write->to = (uint32_t *)to;
    write->count = words;
    memcpy(write->words, from, words * sizeof *write->words);
    touch(chain, rows);
    return true;
}

void cuda_provide_chain(struct device *device)
{
    device->moe_combine = cuda_moe_combine;
    device->add = cuda_add;
    device->rms_norm = cuda_rms_norm;
}
