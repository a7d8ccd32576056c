/* Operations on rows. Most are steps, which steps.cuh runs. */
#include "backend/cuda/cuda_device.h"

#include <stdlib.h>

static void copy_rows(struct device *device, struct rows to, struct rows from)
{
    queue_step(gpu_of(device), (struct step){STEP_COPY, .output = to, .input = from});
}

static void normalize(struct device *device, struct rows output, struct rows input, const buffer *gain,
                      float epsilon)
{
    struct gpu *gpu = gpu_of(device);
    uint32_t pieces = (uint32_t)divide_up(input.width, PIECE);
    uint32_t most = WORKSPACE_BYTES / sizeof(float) / MAX(pieces, 1);
    for (uint32_t first = 0; first < output.count; first += most) {
        uint32_t count = MIN(output.count - first, most);
        struct rows some = rows_range(input, first, count);
        struct rows sums = {gpu->workspace, pieces > 1 ? count : 0, pieces, pieces};
        queue_step(gpu, (struct step){STEP_SQUARES, .pieces = pieces, .output = sums, .input = some});
        queue_step(gpu,
                   (struct step){STEP_NORMALIZE, .output = rows_range(output, first, count), .input = some,
                                 .other = sums, .vector = (const float *)gain, .number = epsilon});
    }
}

static void scale(struct device *device, struct rows rows, float factor)
{
    queue_step(gpu_of(device), (struct step){STEP_SCALE, .output = rows, .number = factor});
}

static void scale_by(struct device *device, struct rows rows, const buffer *factor)
{
    queue_step(gpu_of(device),
               (struct step){STEP_SCALE, .output = rows, .input = rows_over(factor, sizeof(float)),
                             .vector = (const float *)factor});
}

static void cap(struct device *device, struct rows rows, float limit)
{
    queue_step(gpu_of(device), (struct step){STEP_CAP, .output = rows, .number = limit});
}

static void add(struct device *device, struct rows sum, struct rows addend, float factor)
{
    queue_step(gpu_of(device), (struct step){STEP_ADD, .output = sum, .input = addend, .number = factor});
}

static void gate(struct device *device, struct rows output, struct rows gates, struct rows value,
                 enum activation activation)
{
    queue_step(gpu_of(device), (struct step){STEP_GATE, .choice = activation, .output = output,
                                             .input = gates, .other = value});
}

static void xielu(struct device *device, struct rows rows, const buffer *const numbers[XIELU_NUMBERS])
{
    queue_step(gpu_of(device), (struct step){STEP_XIELU, .output = rows,
                                             .input = rows_over(numbers[XIELU_ABOVE], sizeof(float)),
                                             .other = rows_over(numbers[XIELU_BELOW], sizeof(float)),
                                             .vector = (const float *)numbers[XIELU_SLOPE],
                                             .picks = (const uint32_t *)numbers[XIELU_EDGE]});
}

static void modulate(struct device *device, struct rows output, struct rows input, struct rows gains,
                     const buffer *base)
{
    queue_step(gpu_of(device), (struct step){STEP_MODULATE, .output = output, .input = input, .other = gains,
                                             .vector = (const float *)base});
}

static void shorten(struct device *device, buffer *to, const buffer *from, uint32_t count)
{
    queue_step(gpu_of(device), (struct step){STEP_SHORTEN, .pieces = (uint32_t)divide_up(count, PIECE),
                                             .output = rows_over(to, sizeof(uint16_t) * count),
                                             .input = rows_over(from, sizeof(float) * count)});
}

static void rotate(struct device *device, struct rows heads, struct rows turns, enum pairing pairing)
{
    if (turns.width)
        queue_step(gpu_of(device),
                   (struct step){STEP_ROTATE, .pieces = (uint32_t)divide_up(turns.width, PIECE),
                                 .choice = pairing, .output = heads, .input = turns});
}

/* The weights are listed last, so waiting for them covers the picks. */
static void blend(struct device *device, struct rows output, struct rows input, const uint32_t *picks,
                  const float *weights, uint32_t each)
{
    struct gpu *gpu = gpu_of(device);
    uint64_t uses = (uint64_t)output.count * each;
    struct step step = {STEP_BLEND, .choice = each, .output = output, .input = input};
    step.picks = (const uint32_t *)queue_list(gpu, picks, uses * sizeof *picks);
    step.other = (struct rows){queue_list(gpu, weights, uses * sizeof *weights), output.count, each, each};
    queue_step(gpu, step);
}

static void convolve(struct device *device, const struct convolution *convolution)
{
    queue_launch(gpu_of(device), KERNEL_convolve,
                 (struct grid){(uint32_t)divide_up(convolution->input.width, THREADS_convolve), 1, 1},
                 convolution);
}

static void recur(struct device *device, const struct recurrence *recurrence)
{
    struct memory_shape shape = recurrence->shape;
    queue_launch(gpu_of(device), KERNEL_recur,
                 (struct grid){(uint32_t)divide_up(shape.value_size, WARP), shape.value_heads, 1},
                 recurrence);
}

static int compare_columns(const void *left, const void *right)
{
    const struct found *a = left, *b = right;
    return (a->column > b->column) - (a->column < b->column);
}

static uint32_t sift(struct device *device, struct rows row, uint32_t wanted, sl_token *columns,
                     float *values)
{
    struct gpu *gpu = gpu_of(device);
    struct sifted sifted = {0};
    queue_launch(
        gpu, KERNEL_sift, (struct grid){1, 1, 1},
        &(struct sifting){(const float *)row.data, row.width, wanted, (struct sifted *)gpu->workspace});
    gpu_read(device, &sifted, gpu->workspace, sizeof sifted);
    if (!device->check(device, &(sl_error){0}) || sifted.count > SIFT_CAPACITY)
        return 0;
    qsort(sifted.found, sifted.count, sizeof *sifted.found, compare_columns);
    for (uint32_t i = 0; i < sifted.count; i++) {
        columns[i] = (sl_token)sifted.found[i].column;
        values[i] = sifted.found[i].value;
    }
    return sifted.count;
}

void gpu_provide_rows(struct device *device)
{
    device->copy_rows = copy_rows;
    device->normalize = normalize;
    device->scale = scale;
    device->scale_by = scale_by;
    device->cap = cap;
    device->add = add;
    device->gate = gate;
    device->xielu = xielu;
    device->modulate = modulate;
    device->shorten = shorten;
    device->rotate = rotate;
    device->blend = blend;
    device->convolve = convolve;
    device->recur = recur;
    device->sift = sift;
}
