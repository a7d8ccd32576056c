/* Operations on rows. Most are steps, which steps.cuh runs. */
#include "backend/cuda/cuda_device.h"

#include <stdlib.h>

static void copy_rows(struct device *device, struct rows to, struct rows from)
{
    queue_step(cuda_of(device), (struct step){STEP_COPY, .output = to, .input = from});
}

static void normalize(struct device *device, struct rows output, struct rows input, const buffer *gain,
                      float epsilon)
{
    struct cuda_device *cuda = cuda_of(device);
    uint32_t pieces = (uint32_t)divide_up(input.width, PIECE);
    uint32_t most = WORKSPACE_BYTES / sizeof(float) / MAX(pieces, 1);
    for (uint32_t first = 0; first < output.count; first += most) {
        uint32_t count = MIN(output.count - first, most);
        struct rows some = rows_range(input, first, count);
        struct rows sums = {cuda->workspace, pieces > 1 ? count : 0, pieces, pieces};
        queue_step(cuda, (struct step){STEP_SQUARES, .pieces = pieces, .output = sums, .input = some});
        queue_step(cuda,
                   (struct step){STEP_NORMALIZE, .output = rows_range(output, first, count), .input = some,
                                 .other = sums, .vector = (const float *)gain, .number = epsilon});
    }
}

static void scale(struct device *device, struct rows rows, float factor)
{
    queue_step(cuda_of(device), (struct step){STEP_SCALE, .output = rows, .number = factor});
}

static void scale_by(struct device *device, struct rows rows, const buffer *factor)
{
    queue_step(cuda_of(device),
               (struct step){STEP_SCALE, .output = rows, .input = rows_over(factor, sizeof(float)),
                             .vector = (const float *)factor});
}

static void cap(struct device *device, struct rows rows, float limit)
{
    queue_step(cuda_of(device), (struct step){STEP_CAP, .output = rows, .number = limit});
}

static void add(struct device *device, struct rows sum, struct rows addend, float factor)
{
    queue_step(cuda_of(device), (struct step){STEP_ADD, .output = sum, .input = addend, .number = factor});
}

static void gate(struct device *device, struct rows output, struct rows gates, struct rows value,
                 enum activation activation)
{
    queue_step(cuda_of(device), (struct step){STEP_GATE, .choice = activation, .output = output,
                                              .input = gates, .other = value});
}

static void xielu(struct device *device, struct rows rows, const buffer *const numbers[XIELU_NUMBERS])
{
    queue_step(cuda_of(device), (struct step){STEP_XIELU, .output = rows,
                                              .input = rows_over(numbers[XIELU_ABOVE], sizeof(float)),
                                              .other = rows_over(numbers[XIELU_BELOW], sizeof(float)),
                                              .vector = (const float *)numbers[XIELU_SLOPE],
                                              .picks = (const uint32_t *)numbers[XIELU_EDGE]});
}

static void modulate(struct device *device, struct rows output, struct rows input, struct rows gains,
                     const buffer *base)
{
    queue_step(cuda_of(device), (struct step){STEP_MODULATE, .output = output, .input = input, .other = gains,
                                              .vector = (const float *)base});
}

static void shorten(struct device *device, buffer *to, const buffer *from, uint32_t count)
{
    queue_step(cuda_of(device), (struct step){STEP_SHORTEN, .pieces = (uint32_t)divide_up(count, PIECE),
                                              .output = rows_over(to, sizeof(uint16_t) * count),
                                              .input = rows_over(from, sizeof(float) * count)});
}

static void rotate(struct device *device, struct rows heads, struct rows turns, enum rope_style rope_style)
{
    if (turns.width)
        queue_step(cuda_of(device),
                   (struct step){STEP_ROTATE, .pieces = (uint32_t)divide_up(turns.width, PIECE),
                                 .choice = rope_style, .output = heads, .input = turns});
}

/* The weights are listed last, so waiting for them covers the picks. */
static void blend(struct device *device, struct rows output, struct rows input, const uint32_t *picks,
                  const float *weights, uint32_t each)
{
    struct cuda_device *cuda = cuda_of(device);
    uint64_t uses = (uint64_t)output.count * each;
    struct step step = {STEP_BLEND, .choice = each, .output = output, .input = input};
    step.picks = (const uint32_t *)queue_list(cuda, picks, uses * sizeof *picks);
    step.other = (struct rows){queue_list(cuda, weights, uses * sizeof *weights), output.count, each, each};
    queue_step(cuda, step);
}

static void convolve(struct device *device, const struct conv1d *conv)
{
    queue_launch(cuda_of(device), KERNEL_convolve,
                 (struct grid){(uint32_t)divide_up(conv->input.width, THREADS_convolve), 1, 1}, conv);
}

static void recur(struct device *device, const struct ssm_scan *scan)
{
    struct ssm_shape shape = scan->shape;
    queue_launch(cuda_of(device), KERNEL_recur,
                 (struct grid){(uint32_t)divide_up(shape.value_dim, WARP), shape.value_heads, 1}, scan);
}

static int compare_columns(const void *left, const void *right)
{
    const struct found *a = left, *b = right;
    return (a->column > b->column) - (a->column < b->column);
}

static uint32_t sift(struct device *device, struct rows row, uint32_t wanted, sl_token *columns,
                     float *values)
{
    struct cuda_device *cuda = cuda_of(device);
    struct sifted sifted = {0};
    queue_launch(
        cuda, KERNEL_sift, (struct grid){1, 1, 1},
        &(struct sifting){(const float *)row.data, row.width, wanted, (struct sifted *)cuda->workspace});
    cuda_read(device, &sifted, cuda->workspace, sizeof sifted);
    if (!device->check(device, &(sl_error){0}) || sifted.count > TOP_K_CAPACITY)
        return 0;
    qsort(sifted.found, sifted.count, sizeof *sifted.found, compare_columns);
    for (uint32_t i = 0; i < sifted.count; i++) {
        columns[i] = (sl_token)sifted.found[i].column;
        values[i] = sifted.found[i].value;
    }
    return sifted.count;
}

void cuda_provide_rows(struct device *device)
{
    device->copy_rows = copy_rows;
    device->rms_norm = normalize;
    device->scale = scale;
    device->scale_by = scale_by;
    device->softcap = cap;
    device->add = add;
    device->glu = gate;
    device->xielu = xielu;
    device->modulate = modulate;
    device->to_bf16 = shorten;
    device->rope = rotate;
    device->moe_combine = blend;
    device->conv1d = convolve;
    device->ssm_scan = recur;
    device->top_k = sift;
}
