/* The GPU's matmuls. A batch of them, such as a layer's queries, keys and values, takes one launch for each
 * kernel that it needs. */
#include "backend/cuda/matmul.h"

#include "backend/codebooks.h"

#include <string.h>

_Static_assert(2 * sizeof(struct gpu_q8_block) <= 768, "matmul_input_bytes holds two quantized copies");

static void load_codebook(struct cuda_device *cuda, enum dtype type, struct codebook from)
{
    struct gpu_codebook codebook = {.unit = from.unit, .zero_point = (float)from.zero_point};
    for (size_t i = 0; i < sizeof codebook.levels; i++)
        ((int8_t *)codebook.levels)[i] = (int8_t)(from.levels[i] + from.zero_point);
    if (from.grid)
        memcpy(codebook.grid, from.grid, from.entries * sizeof *from.grid);
    cuda_write(&cuda->device, (buffer *)&cuda->codebooks[type], &codebook, sizeof codebook);
}

void cuda_load_codebooks(struct cuda_device *cuda)
{
    for (enum dtype type = DTYPE_IQ3_S; type <= DTYPE_IQ1_M; type++)
        load_codebook(cuda, type, codebook_of(type));
    load_codebook(cuda, DTYPE_IQ4_NL, (struct codebook){.levels = iq4_levels});
    load_codebook(cuda, DTYPE_IQ4_XS, (struct codebook){.levels = iq4_levels});
    load_codebook(cuda, DTYPE_MXFP4, (struct codebook){.levels = mxfp4_levels});
    load_codebook(cuda, DTYPE_NVFP4, (struct codebook){.levels = mxfp4_levels});
    load_codebook(cuda, DTYPE_FP4_16, (struct codebook){.levels = mxfp4_levels});
    load_codebook(cuda, DTYPE_FP4, (struct codebook){.levels = mxfp4_levels});
}

/* Arguments */

static struct matrix_view view_of(const struct cuda_device *cuda, const struct weights *w)
{
    struct grouping grouping = w->scales.grouping;
    struct matrix_view view = {(const uint8_t *)w->data,
                               (const uint8_t *)w->scales.steps,
                               (const uint8_t *)w->scales.biases,
                               &cuda->codebooks[w->type],
                               .rows = w->rows,
                               .columns = w->columns,
                               .row_bytes = (uint32_t)dtype_bytes(w->type, w->columns),
                               .super_bytes = (uint16_t)dtype_bytes(w->type, SUPER_COLUMNS),
                               .type = (uint8_t)w->type,
                               .terms = (uint8_t)terms_of(w->type),
                               .factor = (uint8_t)grouping.factor};
    view.aligned = ((uintptr_t)w->data | view.row_bytes) % 16 == 0 && w->columns % 8 == 0;
    if (!dtype_is_bare(w->type))
        return view;
    view.group_rows = grouping.rows;
    view.skipped_rows = grouping.skipped_rows;
    view.scale_stride = (uint32_t)grouping_stride(grouping, w->columns);
    view.scale_type = (uint8_t)grouping.type;
    view.group_shift = (uint8_t)__builtin_ctz(grouping.columns);
    return view;
}

struct matmul_args matmul_args_of(const struct cuda_device *cuda, const struct weights *weights,
                                  struct rows input, struct rows output)
{
    struct matmul_args args = {view_of(cuda, weights),
                               (const uint8_t *)input.data,
                               (float *)output.data,
                               .inputs = output.count,
                               .input_bytes = input.count > 1 ? input.stride * (uint32_t)sizeof(float) : 0,
                               .output_stride = output.stride};
    if (args.weights.terms == TERMS_FLOAT)
        args.weights.aligned &= ((uintptr_t)args.input | args.input_bytes) % 16 == 0;
    return args;
}

void matmul_use_quantized(struct matmul_args *args, struct rows quantized)
{
    args->input = (const uint8_t *)quantized.data;
    args->input_bytes = quantized.stride * (uint32_t)sizeof(float);
    args->input_form = INPUT_QUANTIZED;
}

/* The workspace has a copy with a scale for each group, then one with a scale for each super-block. */
static struct rows quantize(struct cuda_device *cuda, struct matmul_input *input, bool one_scale)
{
    struct rows copy = matmul_input_copy(input, one_scale);
    if (!(input->quantized & 1U << one_scale) && !chain_quantize(cuda, copy, input->rows, one_scale))
        queue_row_op(cuda, (struct row_op){ROW_QUANTIZE,
                                           .pieces = (uint32_t)divide_up(input->rows.width, SUPER_COLUMNS),
                                           .int_arg = one_scale, .output = copy, .input = input->rows});
    input->quantized |= 1U << one_scale;
    return copy;
}

static void cuda_quantize_input(struct device *device, struct matmul_input *input, enum dtype type)
{
    if (terms_of(type) < TERMS_FP8)
        quantize(cuda_of(device), input, has_super_blocks(terms_of(type)));
}

/* Each block of a matvec would quantize the whole input. That beats a launch while the blocks are few, but
 * not a norm that can do it on the way. */
void matmul_quantize(struct cuda_device *cuda, struct matmul_args *args, enum kernel kernel,
                     struct matmul_input *input)
{
    enum { SMALL_WEIGHTS_PER_SM = 128 * 1024 };
    bool one_scale = has_super_blocks(args->weights.terms);
    uint64_t work = (uint64_t)args->weights.rows * args->weights.columns * args->inputs;
    bool by_itself = kernel == KERNEL_matvec_quantized && !(input->quantized & 1U << one_scale) &&
                     cuda->chain.args.normed.data != input->rows.data &&
                     work <= (uint64_t)SMALL_WEIGHTS_PER_SM * cuda->gpu->sm_count;
    if (args->weights.terms < TERMS_FP8 && kernel != KERNEL_matmul_transposed && !by_itself)
        matmul_use_quantized(args, quantize(cuda, input, one_scale));
}

/* Shapes */

enum kernel matmul_kernel(const struct matrix_view *weights, bool transposed, bool few)
{
    if (transposed)
        return KERNEL_matmul_transposed;
    if (weights->terms == TERMS_FLOAT)
        return few ? KERNEL_matvec_float : KERNEL_matmul_float;
    if (few)
        return KERNEL_matvec_quantized;
    return weights->terms == TERMS_FP8 ? KERNEL_matmul_fp8 : KERNEL_matmul_quantized;
}

/* A staged row may start anywhere in its first 16 bytes. An odd number of such units spreads the rows over
 * the banks. */
static uint32_t stage_pitch(const struct matrix_view *weights, uint32_t columns)
{
    return 16 * ((uint32_t)divide_up(columns / SUPER_COLUMNS * weights->super_bytes + 15, 16) | 1);
}

static uint32_t tile_shared_bytes(const struct matrix_view *weights, uint32_t inputs)
{
    return (TILE_ROWS + inputs) * (uint32_t)sizeof(struct gpu_q8_block) +
           TILE_ROWS * stage_pitch(weights, SUPER_COLUMNS) + TILE_LIST_BYTES;
}

uint32_t matmul_tile_inputs(const struct cuda_device *cuda, enum kernel kernel,
                            const struct matmul_args *args, uint32_t inputs)
{
    uint32_t tile = TILE_INPUTS;
    switch (kernel) {
    case KERNEL_matvec_quantized: return 1;
    case KERNEL_matvec_float: return FLOAT_MATVEC_INPUTS;
    case KERNEL_matmul_transposed: return TRANSPOSED_INPUTS;
    case KERNEL_matmul_quantized:
        while (tile > TILE_INPUTS / 4 &&
               (tile / 2 >= inputs || tile_shared_bytes(&args->weights, tile) > cuda->driver->shared_bytes))
            tile /= 2;
        return tile;
    default: return FLOAT_TILE_INPUTS;
    }
}

enum {
    MATVEC_COLUMNS = 4096,
    MATVEC_ROWS = 64,
    MATVEC_SHARED_BYTES = 46 * KIB,
    MATVEC_LEAST_WEIGHTS = 128 * THREADS_matvec_quantized, /* that keep a block's threads busy */
};

/* A block takes as many rows as fit, unless that leaves SMs idle. `all_rows` counts the whole launch's.
 * Returns the bytes of shared memory. */
static uint32_t shape_matvec(const struct cuda_device *cuda, struct matmul_args *args, uint64_t all_rows)
{
    const struct matrix_view *w = &args->weights;
    uint32_t blocks =
        (uint32_t)divide_up(divide_up(w->columns, SUPER_COLUMNS), divide_up(w->columns, MATVEC_COLUMNS));
    uint32_t columns = blocks * SUPER_COLUMNS, pitch = stage_pitch(w, columns), rows = MATVEC_ROWS;
    uint32_t term_pitch = (has_super_blocks(w->terms) ? blocks : columns / GROUP) | 1;
    uint32_t row_bytes = pitch + term_pitch * (uint32_t)sizeof(float[2]);
    uint32_t input_bytes = blocks * (uint32_t)(w->terms == TERMS_FP8 ? sizeof(float[SUPER_COLUMNS])
                                                                     : sizeof(struct gpu_q8_block));
    while (rows * row_bytes + input_bytes > MATVEC_SHARED_BYTES ||
           (all_rows / rows < 2 * cuda->gpu->sm_count && rows * columns > MATVEC_LEAST_WEIGHTS))
        rows /= 2;
    args->pitch = (uint16_t)pitch;
    args->matvec = (struct matvec_shape){rows, columns, .input_offset = (uint16_t)(rows * pitch),
                                         .terms_offset = (uint16_t)(rows * pitch + input_bytes),
                                         .term_pitch = (uint16_t)term_pitch};
    return rows * row_bytes + input_bytes;
}

static uint32_t bands_of(enum kernel kernel, const struct matmul_args *args)
{
    uint32_t rows = args->weights.rows;
    switch (kernel) {
    case KERNEL_matvec_quantized: return (uint32_t)divide_up(rows, args->matvec.rows);
    case KERNEL_matvec_float: return (uint32_t)divide_up(rows, FLOAT_MATVEC_ROWS);
    case KERNEL_matmul_float: return (uint32_t)divide_up(rows, FLOAT_TILE_ROWS);
    case KERNEL_matmul_transposed: return (uint32_t)divide_up(args->weights.columns, TRANSPOSED_COLUMNS);
    default: return (uint32_t)divide_up(rows, TILE_ROWS);
    }
}

void matmul_launch(struct cuda_device *cuda, enum kernel kernel, struct matmul_list *list, uint32_t count,
                   uint32_t tiles)
{
    uint64_t all_rows = 0;
    uint32_t bands = 0, shared_bytes = 0;
    for (uint32_t i = 0; i < count; i++)
        all_rows += (uint64_t)list->matmuls[i].weights.rows * tiles;
    for (struct matmul_args *args = list->matmuls; args < list->matmuls + count; args++) {
        uint32_t bytes = kernel == KERNEL_matvec_quantized ? shape_matvec(cuda, args, all_rows) : 0;
        if (kernel == KERNEL_matmul_quantized) {
            args->pitch = (uint16_t)stage_pitch(&args->weights, SUPER_COLUMNS);
            bytes = tile_shared_bytes(&args->weights, list->tile_inputs);
        }
        shared_bytes = MAX(shared_bytes, bytes);
        bands = MAX(bands, bands_of(kernel, args));
    }
    struct launch_grid grid = {bands, tiles, count};
    if (kernel == KERNEL_matvec_quantized)
        grid = (struct launch_grid){tiles, bands, count};
    uint64_t blocks = (uint64_t)bands * tiles * count;
    if (kernel == KERNEL_matmul_float && blocks >= 4ULL * cuda->gpu->sm_count) {
        kernel = KERNEL_matmul_float_wide;
        grid.x = (uint32_t)divide_up(bands, FLOAT_WIDE_ROWS / FLOAT_TILE_ROWS);
    }
    if (kernel == KERNEL_matvec_float && !list->groups.table &&
        blocks <= MIN(cuda->gpu->sm_count, SPLIT_BAND_LIMIT)) {
        kernel = KERNEL_matvec_float_split;
        grid.x *= PARTIAL_SUMS;
        list->partial_sums = (float *)cuda->workspace;
        list->finished = cuda->finished_blocks;
    }
    queue_launch_shared(cuda, kernel, grid, shared_bytes, list);
}

/* Operations */

/* Launches the matmuls from `first` on that take the same kernel as it, and marks them as launched. */
static void launch_alike(struct cuda_device *cuda, const struct matmul_args *all, enum kernel *kernels,
                         uint32_t first, uint32_t end)
{
    enum kernel kernel = kernels[first];
    struct matmul_list list = {.tile_inputs = UINT32_MAX};
    uint32_t count = 0, inputs = 0;
    for (uint32_t i = first; i < end && count < MATMUL_LIMIT; i++) {
        if (kernels[i] != kernel)
            continue;
        kernels[i] = KERNELS;
        list.matmuls[count++] = all[i];
        list.tile_inputs = MIN(list.tile_inputs, matmul_tile_inputs(cuda, kernel, &all[i], all[i].inputs));
        inputs = MAX(inputs, all[i].inputs);
    }
    matmul_launch(cuda, kernel, &list, count, (uint32_t)divide_up(inputs, list.tile_inputs));
}

static void cuda_matmul(struct device *device, const struct matmul *matmuls, uint32_t count)
{
    struct cuda_device *cuda = cuda_of(device);
    struct matmul_args all[MATMUL_BATCH];
    enum kernel kernels[MATMUL_BATCH];
    for (uint32_t i = 0; i < count; i++) {
        const struct matmul *m = &matmuls[i];
        all[i] = matmul_args_of(cuda, &m->weights, m->input->rows, m->output);
        kernels[i] = matmul_kernel(&all[i].weights, false, m->output.count <= MATVEC_INPUTS);
        matmul_quantize(cuda, &all[i], kernels[i], m->input);
        work_count_matmul(&device->done, m->weights, m->output.count, all[i].weights.terms >= TERMS_FP8);
    }
    for (uint32_t i = 0; i < count; i++)
        if (kernels[i] != KERNELS)
            launch_alike(cuda, all, kernels, i, count);
}

static void cuda_matmul_transposed(struct device *device, const struct transposed_matmul *m)
{
    struct matmul_args args = matmul_args_of(cuda_of(device), &m->weights, m->input, m->output);
    launch_alike(cuda_of(device), &args, &(enum kernel){KERNEL_matmul_transposed}, 0, 1);
    work_count_matmul(&device->done, m->weights, m->output.count, true);
}

static void cuda_dequantize(struct device *device, const struct dequantize *matrices, uint32_t count)
{
    struct cuda_device *cuda = cuda_of(device);
    for (uint32_t first = 0; first < count; first += DEQUANTIZE_LIMIT) {
        struct dequantize_list list = {0};
        struct launch_grid grid = {0, MIN(count - first, DEQUANTIZE_LIMIT), 1};
        for (uint32_t i = 0; i < grid.y; i++) {
            const struct dequantize *m = &matrices[first + i];
            list.matrices[i] = (struct dequantize_args){view_of(cuda, &m->weights), m->output};
            grid.x = MAX(grid.x, m->weights.rows);
        }
        queue_launch(cuda, KERNEL_dequantize_rows, grid, &list);
    }
}

void cuda_provide_matmul(struct device *device)
{
    device->quantize_input = cuda_quantize_input;
    device->dequantize = cuda_dequantize;
    device->matmul = cuda_matmul;
    device->matmul_transposed = cuda_matmul_transposed;
}
