/* The GPU's operations on rows of activations. Most go into a list, which kernels/rows.cuh runs. */
#include "backend/cuda/cuda_device.h"

#include <stdlib.h>

static void cuda_copy_rows(struct device *device, struct rows to, struct rows from)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_COPY, .output = to, .input = from});
}

static void cuda_scale(struct device *device, struct rows rows, float factor)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_SCALE, .output = rows, .float_arg = factor});
}

static void cuda_scale_by(struct device *device, struct rows rows, const buffer *factor)
{
    queue_row_op(cuda_of(device),
                 (struct row_op){ROW_SCALE, .output = rows, .input = rows_over(factor, sizeof(float)),
                                 .vector = (const float *)factor});
}

static void cuda_softcap(struct device *device, struct rows rows, float limit)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_SOFTCAP, .output = rows, .float_arg = limit});
}

static void cuda_glu(struct device *device, struct rows output, struct rows gate, struct rows up,
                     enum activation activation)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_GLU, .output = output, .input = gate, .other = up,
                                                  .activation.function = activation});
}

static void cuda_activate(struct device *device, struct rows gate, struct rows up,
                          struct mlp_activation activation)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_GLU, .output = up, .input = gate, .other = up,
                                                  .activation = activation});
}

static void cuda_subtract_mean(struct device *device, struct rows rows)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_SUBTRACT_MEAN, .pieces = 1, .output = rows});
}

static void cuda_softmax(struct device *device, struct rows rows)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_SOFTMAX, .pieces = 1, .output = rows});
}

static void cuda_dot(struct device *device, struct rows output, struct rows a, struct rows b)
{
    queue_row_op(cuda_of(device),
                 (struct row_op){ROW_DOT, .pieces = 1, .output = output, .input = a, .other = b});
}

static void cuda_xielu(struct device *device, struct rows rows, const buffer *const parameters[XIELU_PARAMS])
{
    queue_row_op(cuda_of(device),
                 (struct row_op){ROW_XIELU, .output = rows,
                                 .input = rows_over(parameters[XIELU_ALPHA_P], sizeof(float)),
                                 .other = rows_over(parameters[XIELU_ALPHA_N], sizeof(float)),
                                 .vector = (const float *)parameters[XIELU_BETA],
                                 .indices = (const uint32_t *)parameters[XIELU_EPS]});
}

static void cuda_modulate(struct device *device, struct rows output, struct rows input, struct rows gains,
                          const buffer *base)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_MODULATE, .output = output, .input = input,
                                                  .other = gains, .vector = (const float *)base});
}

static void cuda_to_bf16(struct device *device, buffer *to, const buffer *from, uint32_t count)
{
    queue_row_op(cuda_of(device), (struct row_op){ROW_TO_BF16, .pieces = (uint32_t)divide_up(count, PIECE),
                                                  .output = rows_over(to, sizeof(uint16_t) * count),
                                                  .input = rows_over(from, sizeof(float) * count)});
}

static void cuda_rope(struct device *device, struct rows heads, struct rows cos_sin,
                      enum rope_style rope_style)
{
    if (cos_sin.width)
        queue_row_op(cuda_of(device),
                     (struct row_op){ROW_ROPE, .pieces = (uint32_t)divide_up(cos_sin.width, PIECE),
                                     .int_arg = rope_style, .output = heads, .input = cos_sin});
}

static void cuda_conv1d(struct device *device, const struct conv1d *conv)
{
    queue_launch(cuda_of(device), KERNEL_causal_conv1d,
                 (struct launch_grid){(uint32_t)divide_up(conv->input.width, THREADS_causal_conv1d), 1, 1},
                 conv);
}

static void cuda_ssm_scan(struct device *device, const struct ssm_scan *scan)
{
    struct ssm_shape shape = scan->shape;
    if (shape.key_dim > STATE_DIM_LIMIT)
        error_set(&cuda_of(device)->failure, SL_ERROR_UNSUPPORTED,
                  "this model's recurrent state is too large for a GPU; use --device cpu");
    queue_launch(cuda_of(device), KERNEL_ssm_scan_heads,
                 (struct launch_grid){(uint32_t)divide_up(shape.value_dim, WARP), shape.value_heads, 1},
                 scan);
}

static void cuda_pool_scan(struct device *device, const struct pool_scan *scan)
{
    queue_launch(
        cuda_of(device), KERNEL_pool_scan_columns,
        (struct launch_grid){(uint32_t)divide_up(scan->output.width, THREADS_pool_scan_columns), 1, 1}, scan);
}

static void cuda_mix_streams(struct device *device, const struct stream_mix *mix)
{
    struct launch_grid grid = {mix->output.count, (uint32_t)divide_up(mix->width, THREADS_mix_stream_columns),
                               1};
    queue_launch(cuda_of(device), KERNEL_mix_stream_columns, grid, mix);
}

static void cuda_sinkhorn(struct device *device, const struct sinkhorn *sinkhorn)
{
    queue_launch(cuda_of(device), KERNEL_sinkhorn_rows, (struct launch_grid){sinkhorn->weights.count, 1, 1},
                 sinkhorn);
}

static int compare_columns(const void *left, const void *right)
{
    const struct top_k_entry *a = left, *b = right;
    return (a->column > b->column) - (a->column < b->column);
}

static uint32_t cuda_top_k(struct device *device, struct rows row, uint32_t k, sl_token *columns,
                           float *values)
{
    struct cuda_device *cuda = cuda_of(device);
    struct top_k_result result = {0};
    struct top_k_args args = {(const float *)row.data, row.width, k,
                              (float *)buffer_at(cuda->workspace, sizeof result),
                              .result = (struct top_k_result *)cuda->workspace};
    queue_launch(cuda, KERNEL_slice_maxima, (struct launch_grid){TOP_K_SLICES, 1, 1}, &args);
    queue_launch(cuda, KERNEL_top_k, (struct launch_grid){1, 1, 1}, &args);
    cuda_read(device, &result, cuda->workspace, sizeof result);
    if (!device->check(device, &(sl_error){0}) || result.count > TOP_K_CAPACITY)
        return 0;
    qsort(result.entries, result.count, sizeof *result.entries, compare_columns);
    for (uint32_t i = 0; i < result.count; i++) {
        columns[i] = (sl_token)result.entries[i].column;
        values[i] = result.entries[i].value;
    }
    return result.count;
}

void cuda_provide_rows(struct device *device)
{
    device->copy_rows = cuda_copy_rows;
    device->to_bf16 = cuda_to_bf16;
    device->scale = cuda_scale;
    device->scale_by = cuda_scale_by;
    device->softcap = cuda_softcap;
    device->glu = cuda_glu;
    device->activate = cuda_activate;
    device->subtract_mean = cuda_subtract_mean;
    device->softmax = cuda_softmax;
    device->dot = cuda_dot;
    device->xielu = cuda_xielu;
    device->modulate = cuda_modulate;
    device->rope = cuda_rope;
    device->conv1d = cuda_conv1d;
    device->ssm_scan = cuda_ssm_scan;
    device->pool_scan = cuda_pool_scan;
    device->mix_streams = cuda_mix_streams;
    device->sinkhorn = cuda_sinkhorn;
    device->top_k = cuda_top_k;
}
