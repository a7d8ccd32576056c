#include "model/binder.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Large enough for a disk to read at full speed, and small enough for two to fit any budget. */
enum {
    SLAB_BYTES = 2 * MIB,
    GPU_SLAB_BYTES = 8 * MIB,
    SLAB_ROW_STEP = 32,
    VECTOR_ALIGNMENT = 64,
    VECTOR_LIMIT = 1 << 24
};

void bind_take(struct binder *binder, const struct tensor *tensor)
{
    if (tensor)
        binder->taken[tensor - binder->names.catalog->tensors] = true;
}

bool bind_has_taken(const struct binder *binder, const struct tensor *tensor)
{
    return tensor->is_plane || binder->taken[tensor - binder->names.catalog->tensors];
}

static const struct tensor *take(struct binder *binder, struct tensor_key key, char expected[NAME_LIMIT])
{
    const struct tensor *tensor = tensor_names_find(&binder->names, key, expected);
    bind_take(binder, tensor);
    return tensor;
}

void bind_take_role(struct binder *binder, enum tensor_role role)
{
    char expected[NAME_LIMIT];
    take(binder, (struct tensor_key){role, .layer = binder->layer}, expected);
    take(binder, (struct tensor_key){role, binder->layer, .bias = true}, expected);
}

static const struct tensor *find(struct binder *binder, struct tensor_key key)
{
    const struct catalog *catalog = binder->layout->catalog;
    char expected[NAME_LIMIT];
    const struct tensor *tensor = take(binder, key, expected);
    if (!tensor && !binder->failed) {
        /* A GGUF file that lost a part does not open, so this one was written without the tensor. */
        error_set(binder->error, SL_ERROR_FORMAT, "%s lacks the tensor %s; %s", catalog->path, expected,
                  catalog->format == FORMAT_GGUF ? "use another conversion of the model"
                                                 : "download the whole model again");
        binder->failed = true;
    }
    return binder->failed ? NULL : tensor;
}

const struct tensor *bind_optional(const struct binder *binder, enum tensor_role role, uint32_t expert)
{
    char expected[NAME_LIMIT];
    return tensor_names_find(&binder->names, (struct tensor_key){role, binder->layer, expert, false},
                             expected);
}

const struct tensor *bind_required(struct binder *binder, enum tensor_role role, uint32_t expert)
{
    return find(binder, (struct tensor_key){role, binder->layer, expert, false});
}

void bind_require_bias(struct binder *binder, enum tensor_role role)
{
    find(binder, (struct tensor_key){role, binder->layer, .bias = true});
}

/* Sizes of one say nothing about the layout, so they are left out. */
static void format_shape(char *text, size_t size, const uint64_t *shape, uint32_t rank)
{
    size_t length = 0;
    for (uint32_t i = 0; i < rank; i++)
        if (shape[i] != 1 || i == rank - 1)
            length +=
                (size_t)snprintf(text + length, size - length, "%s%" PRIu64, length ? " x " : "", shape[i]);
}

bool bind_check(struct binder *binder, const struct tensor *tensor, uint64_t stack, uint64_t rows,
                uint64_t columns)
{
    if (!tensor || binder->failed)
        return false;
    const char *path = binder->layout->catalog->files[tensor->file].path;
    char actual[TENSOR_RANK_LIMIT * 24] = "", expected[sizeof actual] = "";
    format_shape(actual, sizeof actual, tensor->shape, tensor->rank);
    format_shape(expected, sizeof expected, (uint64_t[]){stack, rows, columns}, 3);
    if (tensor->type == DTYPE_UNSUPPORTED)
        error_set(
            binder->error, SL_ERROR_UNSUPPORTED,
            "%s: the weight type %s of %s is not supported; use a Q4_K_M, Q5_K_M, Q6_K, Q8_0 or BF16 file",
            path, tensor->type_name, tensor->name);
    else if (strcmp(actual, expected) != 0)
        error_set(
            binder->error, SL_ERROR_FORMAT,
            "%s: the tensor %s has the shape %s, but the settings call for %s; download the model again",
            path, tensor->name, actual, expected);
    else
        return true;
    binder->failed = true;
    return false;
}

static struct vector place_vector(struct binder *binder, struct vector_source source, uint32_t length)
{
    struct model_layout *layout = binder->layout;
    source.vector = (struct vector){layout->vector_bytes, length};
    layout->vector_bytes += round_up(sizeof(float) * length, VECTOR_ALIGNMENT);
    binder->failed = binder->failed || !ARRAY_PUSH(&layout->vectors, source, binder->error);
    return source.vector;
}

static struct vector add_vector(struct binder *binder, struct vector_source source, uint32_t rows,
                                uint32_t columns)
{
    struct model_layout *layout = binder->layout;
    /* MLX gives a convolution a last dimension of one, which changes no weight's place. */
    bool upright = source.conv_kernel && source.tensor && source.tensor->shape[source.tensor->rank - 1] == 1;
    if (!(upright ? bind_check(binder, source.tensor, rows, columns, 1)
                  : bind_check(binder, source.tensor, 1, rows, columns)))
        return (struct vector){0};
    if ((uint64_t)rows * columns > VECTOR_LIMIT) {
        error_set(binder->error, SL_ERROR_UNSUPPORTED,
                  "%s: %s is too large to keep in memory; use another model", layout->catalog->path,
                  source.tensor->name);
        binder->failed = true;
        return (struct vector){0};
    }
    return place_vector(binder, source, rows * columns);
}

struct vector bind_vector(struct binder *binder, enum tensor_role role, uint32_t length)
{
    return add_vector(binder, (struct vector_source){.tensor = bind_required(binder, role, 0)}, 1, length);
}

struct vector bind_groups(struct binder *binder, enum tensor_role role, uint32_t groups, uint32_t length)
{
    uint32_t rows = binder->layout->catalog->format == FORMAT_GGUF ? groups : 1;
    return add_vector(binder, (struct vector_source){.tensor = bind_required(binder, role, 0)}, rows,
                      length / rows);
}

struct vector bind_constant(struct binder *binder, float value, uint32_t length)
{
    return place_vector(binder, (struct vector_source){.constant = value}, length);
}

struct vector bind_norm(struct binder *binder, enum tensor_role role, uint32_t length)
{
    /* GGUF has the one added already. */
    bool add_one = binder->config->norms_add_one && binder->layout->catalog->format != FORMAT_GGUF;
    struct vector_source source = {.tensor = bind_required(binder, role, 0), .add_one = add_one};
    return add_vector(binder, source, 1, length);
}

struct vector bind_convolution(struct binder *binder, enum tensor_role role, uint32_t columns, uint32_t taps)
{
    struct vector_source source = {.tensor = bind_required(binder, role, 0), .conv_kernel = taps};
    return add_vector(binder, source, columns, taps);
}

struct vector bind_biases(struct binder *binder, enum tensor_role role, uint32_t stack, uint32_t rows,
                          uint32_t ways)
{
    const struct tensor *tensor = find(binder, (struct tensor_key){role, binder->layer, .bias = true});
    return add_vector(binder, (struct vector_source){.tensor = tensor, .conv_kernel = ways}, stack,
                      rows * ways);
}

const struct tensor *bind_table(struct binder *binder, enum tensor_role role, uint32_t columns)
{
    const struct tensor *tensor = bind_required(binder, role, 0);
    if (!bind_check(binder, tensor, 1, binder->layout->vocab_size, columns))
        return NULL;
    struct weight_index *weight_index = &binder->layout->weight_index;
    struct slab whole = tensor_rows(tensor, 0, binder->layout->vocab_size);
    weight_index_allow_rows(weight_index, tensor_rows(tensor, 0, 1));
    for (size_t i = 0; i < SLAB_RANGES && whole.ranges[i].bytes && !binder->failed; i++)
        binder->failed = !ARRAY_PUSH(&weight_index->tables, whole.ranges[i], binder->error);
    return tensor;
}

/* Cuts `rows` of a tensor, from `first` on, into slabs at multiples of `step`. */
static struct matrix add_slabs(struct binder *binder, const struct tensor *tensor, uint32_t total,
                               uint32_t first, uint32_t rows, uint32_t step)
{
    struct weight_index *weight_index = &binder->layout->weight_index;
    uint64_t slab_bytes = binder->layout->for_gpu ? GPU_SLAB_BYTES : SLAB_BYTES;
    uint64_t most_rows = round_down(slab_bytes / divide_up(tensor_bytes(tensor), total), step);
    uint64_t slabs = divide_up(rows, MAX(most_rows, step));
    struct matrix matrix = {tensor->type,
                            rows,
                            (uint32_t)tensor->shape[tensor->rank - 1],
                            (uint32_t)weight_index->slabs.count,
                            .slab_rows = (uint32_t)round_up(divide_up(rows, slabs), step),
                            .grouping = tensor_grouping(tensor, first)};
    for (uint32_t row = 0; row < rows && !binder->failed; row += matrix.slab_rows)
        binder->failed =
            !ARRAY_PUSH(&weight_index->slabs,
                        tensor_rows(tensor, first + row, MIN(matrix.slab_rows, rows - row)), binder->error);
    return matrix;
}

struct matrix bind_stack(struct binder *binder, enum tensor_role role, uint32_t stack, uint32_t rows,
                         uint32_t columns)
{
    const struct tensor *tensor = bind_required(binder, role, 0);
    bool flat = tensor && tensor->rank < 3;
    if (!bind_check(binder, tensor, flat ? 1 : stack, flat ? stack * rows : rows, columns))
        return (struct matrix){0};
    return add_slabs(binder, tensor, stack * rows, 0, stack * rows, rows);
}

struct matrix bind_rows(struct binder *binder, enum tensor_role role, uint32_t total, uint32_t first,
                        uint32_t rows, uint32_t columns)
{
    const struct tensor *tensor = bind_required(binder, role, 0);
    if (!bind_check(binder, tensor, 1, total, columns))
        return (struct matrix){0};
    struct matrix matrix = add_slabs(binder, tensor, total, first, rows, SLAB_ROW_STEP);

    char expected[NAME_LIMIT];
    const struct tensor *bias =
        take(binder, (struct tensor_key){role, binder->layer, .bias = true}, expected);
    struct vector all = add_vector(binder, (struct vector_source){.tensor = bias}, 1, total);
    if (all.length)
        matrix.bias = (struct vector){all.offset + first * sizeof(float), rows};
    return matrix;
}

struct matrix bind_matrix(struct binder *binder, enum tensor_role role, uint32_t rows, uint32_t columns)
{
    return bind_rows(binder, role, rows, 0, rows, columns);
}
