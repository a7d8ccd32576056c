/* Products. A batch of them, such as a layer's experts, goes to the GPU in one launch for each kernel. */
#include "backend/codebooks.h"
#include "backend/cuda/cuda_device.h"

#include <string.h>

_Static_assert(2 * sizeof(struct input_group) * SUPER_BLOCK / GROUP == 768, "operand_bytes holds two forms");

enum { WARPS_A_PROCESSOR = 32 };

static const struct {
    enum dtype type;
    size_t entries;
} grids[] = {
    {DTYPE_IQ3_S, COUNT_OF(iq3_s_grid)},     {DTYPE_IQ3_XXS, COUNT_OF(iq3_xxs_grid)},
    {DTYPE_IQ2_S, COUNT_OF(iq2_s_grid)},     {DTYPE_IQ2_XS, COUNT_OF(iq2_xs_grid)},
    {DTYPE_IQ2_XXS, COUNT_OF(iq2_xxs_grid)}, {DTYPE_IQ1_S, COUNT_OF(iq1_grid)},
    {DTYPE_IQ1_M, COUNT_OF(iq1_grid)},
};

static void load_book(struct cuda_device *cuda, enum dtype type, struct codebook from, size_t entries)
{
    struct book book = {.unit = from.unit};
    memcpy(book.levels, from.levels, sizeof book.levels);
    if (entries)
        memcpy(book.grid, from.grid, entries * sizeof *from.grid);
    cuda_write(&cuda->device, (buffer *)&cuda->books[type], &book, sizeof book);
}

void cuda_load_codebooks(struct cuda_device *cuda)
{
    for (size_t i = 0; i < COUNT_OF(grids); i++)
        load_book(cuda, grids[i].type, codebook_of(grids[i].type), grids[i].entries);
    load_book(cuda, DTYPE_IQ4_NL, (struct codebook){.levels = iq4_levels}, 0);
    load_book(cuda, DTYPE_IQ4_XS, (struct codebook){.levels = iq4_levels}, 0);
    load_book(cuda, DTYPE_MXFP4, (struct codebook){.levels = mxfp4_levels}, 0);
    load_book(cuda, DTYPE_FP4, (struct codebook){.levels = mxfp4_levels}, 0);
}

static struct matrix_view view_of(const struct cuda_device *cuda, const struct weights *w)
{
    struct matrix_view view = {(const uint8_t *)w->data,
                               .book = &cuda->books[w->type],
                               .rows = w->rows,
                               .columns = w->columns,
                               .row_bytes = (uint32_t)dtype_bytes(w->type, w->columns),
                               .type = (uint8_t)w->type};
    view.aligned = ((uintptr_t)w->data | view.row_bytes) % 16 == 0 && w->columns % 8 == 0;
    if (!dtype_is_bare(w->type))
        return view;
    struct grouping grouping = w->scales.grouping;
    view.steps = (const uint8_t *)w->scales.steps;
    view.biases = (const uint8_t *)w->scales.biases;
    view.group_rows = grouping.rows;
    view.skipped_rows = grouping.skipped_rows;
    view.scale_stride = (uint32_t)grouping_stride(grouping, w->columns);
    view.scale_type = (uint8_t)grouping.type;
    view.group_shift = (uint8_t)__builtin_ctz(grouping.columns);
    return view;
}

static void count_work(struct device *device, const struct weights *w, uint32_t inputs, bool floats)
{
    device->done.bytes += weights_bytes(*w);
    *(floats ? &device->done.float_multiply_adds : &device->done.integer_multiply_adds) +=
        (uint64_t)w->rows * w->columns * inputs;
}

static const uint32_t *list_picks(struct cuda_device *cuda, const uint32_t *picks, uint32_t count)
{
    return picks ? (const uint32_t *)queue_list(cuda, picks, count * sizeof *picks) : NULL;
}

/* The operand as weights of this type take it: floats, or integers with the scales that the CPU would use. */
static struct rows prepare(struct cuda_device *cuda, struct operand *operand, enum dtype type)
{
    struct rows input = operand->rows;
    if (input_form(type) == FORM_FLOAT)
        return input;
    unsigned form = input_form(type) == FORM_SUPER;
    uint32_t width = (uint32_t)(operand_bytes(input.width) / 2 / sizeof(float));
    struct rows groups =
        rows_range((struct rows){operand->workspace, 0, width, width}, form * input.count, input.count);
    if (!(operand->prepared & 1U << form))
        queue_step(cuda,
                   (struct step){STEP_QUANTIZE, .pieces = (uint32_t)divide_up(input.width, 2 * PIECE),
                                 .choice = form ? SUPER_BLOCK : GROUP, .output = groups, .input = input});
    operand->prepared |= 1U << form;
    return groups;
}

static void prepare_early(struct device *device, struct operand *operand, enum dtype type)
{
    prepare(cuda_of(device), operand, type);
}

static struct product_job job_for(struct cuda_device *cuda, const struct matmul *p)
{
    struct rows input = prepare(cuda, p->input, p->weights.type);
    struct product_job job = {view_of(cuda, &p->weights),
                              (const uint8_t *)input.data,
                              .output = (float *)p->output.data,
                              .odd_output = (float *)p->odd_output,
                              .inputs = p->output.count,
                              .input_bytes = input.count > 1 ? input.stride * (uint32_t)sizeof(float) : 0,
                              .output_stride = p->output.stride};
    job.weights.aligned &= ((uintptr_t)job.input | job.input_bytes) % 16 == 0;
    return job;
}

/* Each kernel, and the rows of weights and the inputs that one of its blocks takes. */
static const struct tiling {
    enum kernel kernel;
    uint32_t rows, inputs;
} tilings[] = {
    {KERNEL_multiply_few, FEWEST_ROWS, 1},
    {KERNEL_multiply_few, FEW_ROWS, 1},
    {KERNEL_multiply_many, TILE_ROWS, TILE_INPUTS},
    {KERNEL_multiply_few_floats, FEW_ROWS, FEW_FLOAT_INPUTS},
    {KERNEL_multiply_many_floats, TILE_ROWS, TILE_INPUTS},
};

/* With too few rows to fill the GPU, long ones get a warp each. */
static const struct tiling *tiling_for(const struct product_job *job, bool is_small)
{
    if (input_form(job->weights.type) == FORM_FLOAT)
        return &tilings[3 + (job->inputs > FEW_FLOAT_INPUTS)];
    return &tilings[job->inputs > FEW_INPUTS ? 2 : !(is_small && job->weights.columns > WARP * GROUP)];
}

static void launch_those_of(struct cuda_device *cuda, const struct tiling *tiling,
                            const struct product_job *jobs, uint32_t count, bool is_small)
{
    struct product_list list;
    list.rows = tiling->rows;
    struct grid grid = {0};
    for (const struct product_job *job = jobs; job < jobs + count; job++) {
        if (tiling_for(job, is_small) != tiling)
            continue;
        list.jobs[grid.z++] = *job;
        grid.x = MAX(grid.x, (uint32_t)divide_up(job->weights.rows, tiling->rows));
        grid.y = MAX(grid.y, (uint32_t)divide_up(job->inputs, tiling->inputs));
        if (grid.z == MATMUL_LIMIT) {
            queue_launch(cuda, tiling->kernel, grid, &list);
            grid = (struct grid){0};
        }
    }
    queue_launch(cuda, tiling->kernel, grid, &list);
}

static void multiply(struct device *device, const struct matmul *matmuls, uint32_t count)
{
    struct cuda_device *cuda = cuda_of(device);
    struct product_job jobs[MATMUL_BATCH];
    uint64_t rows = 0;
    for (uint32_t i = 0; i < count; i++) {
        const struct matmul *p = &matmuls[i];
        jobs[i] = job_for(cuda, p);
        rows += (uint64_t)p->weights.rows * p->output.count;
        if (i && p->input_rows == p[-1].input_rows && p->input == p[-1].input &&
            p->output.count == p[-1].output.count)
            jobs[i].picks = jobs[i - 1].picks;
        else if (p->input->rows.count > 1)
            jobs[i].picks = list_picks(cuda, p->input_rows, p->output.count);
        count_work(device, &p->weights, p->output.count, input_form(p->weights.type) == FORM_FLOAT);
    }
    for (size_t i = 0; i < COUNT_OF(tilings); i++)
        launch_those_of(cuda, &tilings[i], jobs, count,
                        rows <= (uint64_t)WARPS_A_PROCESSOR * cuda->gpu->processors);
}

static void multiply_transposed(struct device *device, const struct transposed_matmul *p)
{
    struct cuda_device *cuda = cuda_of(device);
    uint32_t inputs = p->outputs->count;
    struct transposed_job job = {view_of(cuda, &p->weights),
                                 p->input,
                                 {p->outputs[0], p->outputs[1]},
                                 list_picks(cuda, p->input_rows, inputs),
                                 p->ways};
    struct grid grid = {(uint32_t)divide_up(p->weights.columns, TRANSPOSED_COLUMNS),
                        (uint32_t)divide_up(inputs, TRANSPOSED_INPUTS), 1};
    queue_launch(cuda, KERNEL_multiply_transposed, grid, &job);
    count_work(device, &p->weights, inputs, true);
}

static void decode(struct device *device, struct rows output, struct weights weights)
{
    struct cuda_device *cuda = cuda_of(device);
    queue_launch(cuda, KERNEL_decode_rows, (struct grid){weights.rows, 1, 1},
                 &(struct decoding){view_of(cuda, &weights), output});
}

void cuda_provide_matmul(struct device *device)
{
    device->quantize_input = prepare_early;
    device->dequantize = decode;
    device->matmul = multiply;
    device->matmul_transposed = multiply_transposed;
}
