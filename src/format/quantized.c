#include "format/quantized.h"

#include "format/builder.h"

#include <stdio.h>
#include <string.h>

enum { SMALLEST_GROUP = 32, LARGEST_AFFINE_GROUP = 128, LARGEST_FP8_GROUP = 1 << 16 };

#define UNSUPPORTED(joiner, format, ...)                                                                     \
    FAIL((joiner)->error, SL_ERROR_UNSUPPORTED,                                                              \
         "%s: " format " is not supported; use an MLX affine, MXFP4, block FP8 or GGUF model",               \
         (joiner)->catalog->path, __VA_ARGS__)

/* What the settings say of a matrix. */
struct scheme {
    enum dtype type;
    uint32_t group_rows, group_columns;
};

static const struct scheme mxfp4_scheme = {DTYPE_FP4, 1, 32};

struct joiner {
    struct catalog *catalog;
    const json_object *settings;
    struct scheme usual;
    sl_error *error;
};

struct name {
    char text[TENSOR_NAME_LIMIT + 16];
};

/* The tensor's name with another ending in place of `old`. */
static struct name renamed(const struct tensor *tensor, const char *old, const char *new)
{
    struct name name;
    snprintf(name.text, sizeof name.text, "%.*s%s", (int)(strlen(tensor->name) - strlen(old)), tensor->name,
             new);
    return name;
}

static bool is_stored_as(const struct tensor *tensor, const char *type_name)
{
    return strcmp(tensor->type_name, type_name) == 0;
}

/* Zero for anything but a positive integer of a sane size. */
static uint32_t count_of(const json_object *value)
{
    int64_t count = json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : 0;
    return count > 0 && count <= INT32_MAX ? (uint32_t)count : 0;
}

static bool is_group_size(uint32_t columns, uint32_t largest)
{
    return columns >= SMALLEST_GROUP && columns <= largest && !(columns & (columns - 1));
}

/* Finds the scales or the biases of codes that have their true shape, and checks them. */
static const struct tensor *find_plane(const struct joiner *j, const struct tensor *codes, struct name name)
{
    const struct tensor *plane = catalog_find(j->catalog, name.text);
    if (!plane) {
        error_set(j->error, SL_ERROR_FORMAT, "%s lacks the tensor %.200s; download the whole model again",
                  j->catalog->path, name.text);
        return NULL;
    }
    if (codes->type == DTYPE_FP4 ? !is_stored_as(plane, "U8") : plane->type > DTYPE_BF16) {
        (void)UNSUPPORTED(j, "the type %s of %.200s, beside %s codes,", plane->type_name, plane->name,
                          dtypes[codes->type].name);
        return NULL;
    }
    uint64_t shape[TENSOR_RANK_LIMIT];
    memcpy(shape, codes->shape, sizeof shape);
    uint64_t *rows = &shape[codes->rank - 2], *columns = rows + 1;
    bool whole = codes->type == DTYPE_FP8 || *columns % codes->grouping.columns == 0;
    *rows = divide_up(*rows, codes->grouping.rows);
    *columns = divide_up(*columns, codes->grouping.columns);
    if (whole && plane->rank == codes->rank &&
        memcmp(shape, plane->shape, plane->rank * sizeof *shape) == 0) {
        j->catalog->tensors[plane - j->catalog->tensors].is_plane = true;
        return plane;
    }
    error_set(j->error, SL_ERROR_FORMAT,
              "%s: the shape of %.200s does not fit %s codes in groups of %u x %u, as config.json has them; "
              "download the model again",
              j->catalog->path, plane->name, dtypes[codes->type].name, codes->grouping.rows,
              codes->grouping.columns);
    return NULL;
}

/* The codes come with their shape in bytes. `ending` is what their name has in place of `scales`. */
static bool join(const struct joiner *j, struct tensor *codes, struct scheme scheme, const char *ending,
                 const char *scales)
{
    const struct dtype_info *type = &dtypes[scheme.type];
    uint64_t *columns = &codes->shape[codes->rank - 1];
    /* Binding ignores dimensions of one, and here one would change which rows share scales. */
    bool padded = codes->rank > 2 && columns[-1] == 1 && scheme.group_rows > 1;
    if (codes->rank < 2 || padded || *columns % type->block_bytes)
        return FAIL(j->error, SL_ERROR_FORMAT,
                    "%s: the shape of %.200s does not fit %s codes, as config.json has them; download the "
                    "model again",
                    j->catalog->path, codes->name, type->name);
    *columns = *columns / type->block_bytes * type->block_length;
    codes->type = scheme.type;
    codes->type_name = type->name;
    codes->grouping = (struct grouping){SCALE_E8M0, scheme.group_rows, .columns = scheme.group_columns};
    codes->scales = find_plane(j, codes, renamed(codes, ending, scales));
    if (codes->scales && scheme.type != DTYPE_FP4)
        codes->grouping.type = (enum scale_type)codes->scales->type;
    return codes->scales != NULL;
}

/* Beside these, the outermost object has modules' own settings: an object, or whether it is quantized. */
static bool check_mlx_keys(const struct joiner *j, const json_object *settings)
{
    for (struct lh_entry *entry = lh_table_head(json_object_get_object(settings)); entry;
         entry = lh_entry_next(entry)) {
        const char *key = lh_entry_k(entry);
        json_object *value = lh_entry_v(entry);
        bool module =
            json_object_is_type(value, json_type_object) || json_object_is_type(value, json_type_boolean);
        if (value && !(module && settings == j->settings) && strcmp(key, "bits") != 0 &&
            strcmp(key, "group_size") != 0 && strcmp(key, "mode") != 0)
            return UNSUPPORTED(j, "MLX quantization with the %.40s '%.40s'", key,
                               json_object_get_string(value));
    }
    return true;
}

/* What is left out has MLX's defaults, and not the outer object's values. */
static bool read_mlx_scheme(const struct joiner *j, const json_object *settings, struct scheme *scheme)
{
    json_object *mode = json_member(settings, "mode"), *bits = json_member(settings, "bits"),
                *group = json_member(settings, "group_size");
    const char *name = mode ? json_object_get_string(mode) : "affine";
    bool affine = strcmp(name, "affine") == 0;
    if (!affine && strcmp(name, "mxfp4") != 0)
        return UNSUPPORTED(j, "MLX's quantization mode '%.40s'", name);

    uint32_t width = bits ? count_of(bits) : 4, columns = group ? count_of(group) : affine ? 64 : 32;
    for (enum dtype type = DTYPE_COUNT; type < DTYPE_LIMIT; type++)
        if ((affine ? dtype_is_affine(type) : type == DTYPE_FP4) && dtypes[type].block_bytes / 4 == width &&
            is_group_size(columns, affine ? LARGEST_AFFINE_GROUP : SMALLEST_GROUP)) {
            *scheme = (struct scheme){type, 1, columns};
            return check_mlx_keys(j, settings);
        }
    return UNSUPPORTED(j, "MLX's %s quantization with %u bits and a group_size of %u", name, width, columns);
}

static bool join_mlx(const struct joiner *j, struct tensor *codes)
{
    if (!path_ends_with(codes->name, ".weight"))
        return true;
    if (!is_stored_as(codes, "U32"))
        return !catalog_find(j->catalog, renamed(codes, ".weight", ".scales").text) ||
               DAMAGED(j->error, j->catalog->path, "tensor %.200s has scales, but is of type %s", codes->name,
                       codes->type_name);

    struct scheme scheme = j->usual;
    const json_object *own = json_member(j->settings, renamed(codes, ".weight", "").text);
    if (json_object_is_type(own, json_type_object) && !read_mlx_scheme(j, own, &scheme))
        return false;
    codes->shape[codes->rank - 1] *= sizeof(uint32_t);
    if (!join(j, codes, scheme, ".weight", ".scales"))
        return false;
    if (!dtype_is_affine(codes->type))
        return true;
    codes->biases = find_plane(j, codes, renamed(codes, ".weight", ".biases"));
    return codes->biases && (codes->biases->type == codes->scales->type ||
                             DAMAGED(j->error, j->catalog->path,
                                     "the scales and biases of %.200s differ in type", codes->name));
}

/* The bytes of each group have a dimension of their own. */
static bool join_mxfp4(const struct joiner *j, struct tensor *codes)
{
    if (!path_ends_with(codes->name, "_blocks") || !is_stored_as(codes, "U8"))
        return true;
    if (codes->rank < 2 || codes->shape[codes->rank - 1] != dtypes[DTYPE_FP4].block_bytes)
        return DAMAGED(j->error, j->catalog->path, "the shape of %.200s does not end in blocks of 16 bytes",
                       codes->name);
    codes->rank--;
    codes->shape[codes->rank - 1] *= dtypes[DTYPE_FP4].block_bytes;
    return join(j, codes, mxfp4_scheme, "_blocks", "_scales");
}

static bool read_fp8_scheme(const struct joiner *j, struct scheme *scheme)
{
    const json_object *block = json_member(j->settings, "weight_block_size");
    const char *format = json_string(j->settings, "fmt");
    if (format && strcmp(format, "e4m3") != 0)
        return UNSUPPORTED(j, "FP8 in the format '%.40s'", format);
    if (json_length(block) == 2)
        *scheme = (struct scheme){DTYPE_FP8, count_of(json_object_array_get_idx(block, 0)),
                                  count_of(json_object_array_get_idx(block, 1))};
    return (scheme->group_rows && is_group_size(scheme->group_columns, LARGEST_FP8_GROUP)) ||
           UNSUPPORTED(j, "FP8 with a weight_block_size of %.40s",
                       json_object_to_json_string((json_object *)block));
}

static bool join_fp8(const struct joiner *j, struct tensor *codes)
{
    return !is_stored_as(codes, "F8_E4M3") || join(j, codes, j->usual, "", "_scale_inv");
}

static bool join_all(const struct joiner *j, bool (*join_one)(const struct joiner *, struct tensor *))
{
    for (size_t i = 0; i < j->catalog->tensor_count; i++)
        if (!join_one(j, &j->catalog->tensors[i]))
            return false;
    json_object_object_del(j->catalog->settings, "quantization");
    json_object_object_del(j->catalog->settings, "quantization_config");
    return true;
}

bool quantized_join(struct catalog *catalog, sl_error *error)
{
    if (catalog->format != FORMAT_SAFETENSORS || !catalog->tensor_count)
        return true;
    /* MLX leaves a copy of its settings in quantization_config, or those of the model that it converted. */
    struct joiner j = {catalog, json_member(catalog->settings, "quantization"), .error = error};
    if (json_object_is_type(j.settings, json_type_object))
        return read_mlx_scheme(&j, j.settings, &j.usual) && join_all(&j, join_mlx);

    j.settings = json_member(catalog->settings, "quantization_config");
    if (!j.settings)
        j.settings = json_member(json_member(catalog->settings, "text_config"), "quantization_config");
    const char *method = json_string(j.settings, "quant_method");
    if (method && strcmp(method, "mxfp4") == 0)
        return join_all(&j, join_mxfp4);
    if (method && strcmp(method, "fp8") == 0)
        return read_fp8_scheme(&j, &j.usual) && join_all(&j, join_fp8);
    return true;
}
