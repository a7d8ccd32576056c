/* A quantized checkpoint stores each matrix as two or three tensors, and config.json says how to read them.
 * This file turns each such set into one tensor of shape [..., rows, columns], which points to its scales and
 * biases. Those are called planes, and have the shape [..., rows / group_rows, columns / group_columns].
 *
 *     method       quantized codes                          planes
 *     MLX          X.weight   U32 [..., rows, words]        X.scales, and X.biases if affine
 *     MXFP4        X_blocks   U8  [..., rows, groups, 16]   X_scales
 *     block FP8    X          F8_E4M3 [..., rows, columns]  X_scale_inv */
#include "format/builder.h"

#include <string.h>

enum { SMALLEST_GROUP = 32, LARGEST_AFFINE_GROUP = 128, LARGEST_FP8_GROUP = 1 << 16 };

#define UNSUPPORTED(q, format, ...)                                                                          \
    FAIL((q)->error, SL_ERROR_UNSUPPORTED,                                                                   \
         "%s: " format " is not supported; use an MLX affine, MXFP4, block FP8 or GGUF model",               \
         (q)->catalog->path, __VA_ARGS__)

/* How one matrix is quantized. A group is the weights that share a scale. */
struct quant_scheme {
    enum dtype type;
    uint32_t group_rows, group_columns;
};

struct quant_config {
    struct catalog *catalog;
    const json_object *settings; /* the part of config.json that is about quantization */
    struct quant_scheme default_scheme;
    sl_error *error;
};

/* Returns the tensor's name with the suffix `new` in place of `old`. */
static struct phrase replace_suffix(const struct tensor *tensor, const char *old, const char *new)
{
    return phrase("%.*s%s", (int)(strlen(tensor->name) - strlen(old)), tensor->name, new);
}

static bool is_stored_as(const struct tensor *tensor, const char *type_name)
{
    return strcmp(tensor->type_name, type_name) == 0;
}

/* Returns 0 unless the value is an integer from 1 to INT32_MAX. */
static uint32_t positive_integer(const json_object *value)
{
    int64_t count = json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : 0;
    return count > 0 && count <= INT32_MAX ? (uint32_t)count : 0;
}

static bool is_group_size(uint32_t columns, uint32_t largest)
{
    return columns >= SMALLEST_GROUP && columns <= largest && !(columns & (columns - 1));
}

/* Finds the scales or the biases of `codes`, whose type, shape and grouping are already set, and checks that
 * the plane fits them. */
static bool find_plane(const struct quant_config *q, const struct tensor *codes, struct phrase name,
                       const struct tensor **out)
{
    const struct tensor *plane = *out = catalog_find(q->catalog, name.text);
    if (!plane)
        return FAIL(q->error, SL_ERROR_FORMAT, "%s lacks the tensor %.200s; download the whole model again",
                    q->catalog->path, name.text);
    q->catalog->tensors[plane - q->catalog->tensors].is_plane = true;
    bool is_float = plane->type == DTYPE_F32 || plane->type == DTYPE_F16 || plane->type == DTYPE_BF16;
    if (codes->type == DTYPE_FP4 ? !is_stored_as(plane, "U8") : !is_float)
        return UNSUPPORTED(q, "the type %s of %.200s, beside %s codes,", plane->type_name, plane->name,
                           dtypes[codes->type].name);
    uint64_t shape[TENSOR_RANK_LIMIT];
    memcpy(shape, codes->shape, sizeof shape);
    uint64_t *rows = &shape[codes->rank - 2], *columns = rows + 1;
    bool whole_groups = codes->type == DTYPE_FP8 || *columns % codes->grouping.columns == 0;
    *rows = divide_up(*rows, codes->grouping.rows);
    *columns = divide_up(*columns, codes->grouping.columns);
    if (whole_groups && plane->rank == codes->rank &&
        memcmp(shape, plane->shape, plane->rank * sizeof *shape) == 0)
        return true;
    return FAIL(
        q->error, SL_ERROR_FORMAT,
        "%s: the shape of %.200s does not fit %s codes in groups of %u x %u, as config.json has them; "
        "download the model again",
        q->catalog->path, plane->name, dtypes[codes->type].name, codes->grouping.rows,
        codes->grouping.columns);
}

/* On entry, the last dimension of `codes` counts bytes. The name of the scales is that of the codes, with
 * `scales_suffix` in place of `suffix`. */
static bool attach_scales(const struct quant_config *q, struct tensor *codes, struct quant_scheme scheme,
                          const char *suffix, const char *scales_suffix)
{
    const struct dtype_info *type = &dtypes[scheme.type];
    uint64_t *columns = &codes->shape[codes->rank - 1];
    /* The model ignores dimensions of 1 when it binds a tensor. With groups of several rows, ignoring a row
     * count of 1 would change which rows share a scale, so that shape is refused. */
    bool padded = codes->rank > 2 && codes->shape[codes->rank - 2] == 1 && scheme.group_rows > 1;
    if (codes->rank < 2 || padded || *columns % type->block_bytes)
        return FAIL(q->error, SL_ERROR_FORMAT,
                    "%s: the shape of %.200s does not fit %s codes, as config.json has them; download the "
                    "model again",
                    q->catalog->path, codes->name, type->name);
    *columns = *columns / type->block_bytes * type->block_length;
    codes->type = scheme.type;
    codes->type_name = type->name;
    codes->grouping = (struct grouping){.rows = scheme.group_rows, .columns = scheme.group_columns};
    if (!find_plane(q, codes, replace_suffix(codes, suffix, scales_suffix), &codes->scales))
        return false;
    codes->grouping.type = scheme.type == DTYPE_FP4 ? SCALE_E8M0 : (enum scale_type)codes->scales->type;
    return true;
}

/* Refuses keys other than bits, group_size and mode. The outermost object may also have a key for each
 * module, whose value is that module's own settings, or a flag for whether it is quantized. */
static bool check_mlx_keys(const struct quant_config *q, const json_object *settings)
{
    json_object_iter member;
    json_object_object_foreachC(settings, member)
    {
        const char *key = member.key;
        json_object *value = member.val;
        bool module =
            json_object_is_type(value, json_type_object) || json_object_is_type(value, json_type_boolean);
        if (value && !(module && settings == q->settings) && strcmp(key, "bits") != 0 &&
            strcmp(key, "group_size") != 0 && strcmp(key, "mode") != 0)
            return UNSUPPORTED(q, "MLX quantization with the %.40s '%.40s'", key,
                               json_object_get_string(value));
    }
    return true;
}

/* A key that a module's settings leave out takes MLX's default, not the outer object's value. */
static bool read_mlx_scheme(const struct quant_config *q, const json_object *settings,
                            struct quant_scheme *scheme)
{
    json_object *mode = json_member(settings, "mode"), *bits = json_member(settings, "bits"),
                *group = json_member(settings, "group_size");
    const char *name = mode ? json_object_get_string(mode) : "affine";
    bool affine = strcmp(name, "affine") == 0;
    if (!affine && strcmp(name, "mxfp4") != 0)
        return UNSUPPORTED(q, "MLX's quantization mode '%.40s'", name);

    uint32_t default_group = affine ? 64 : 32;
    uint32_t width = bits ? positive_integer(bits) : 4;
    uint32_t columns = group ? positive_integer(group) : default_group;
    for (enum dtype type = DTYPE_COUNT; type < DTYPE_LIMIT; type++) {
        bool of_mode = affine ? dtype_is_affine(type) : type == DTYPE_FP4;
        if (of_mode && 8 * dtypes[type].block_bytes / dtypes[type].block_length == width &&
            is_group_size(columns, affine ? LARGEST_AFFINE_GROUP : SMALLEST_GROUP)) {
            *scheme = (struct quant_scheme){type, 1, columns};
            return check_mlx_keys(q, settings);
        }
    }
    return UNSUPPORTED(q, "MLX's %s quantization with %u bits and a group_size of %u", name, width, columns);
}

static bool attach_mlx(const struct quant_config *q, struct tensor *codes)
{
    if (!path_ends_with(codes->name, ".weight"))
        return true;
    if (!is_stored_as(codes, "U32"))
        return !catalog_find(q->catalog, replace_suffix(codes, ".weight", ".scales").text) ||
               DAMAGED(q->error, q->catalog->path, "tensor %.200s has scales, but is of type %s", codes->name,
                       codes->type_name);

    struct quant_scheme scheme = q->default_scheme;
    const json_object *own = json_member(q->settings, replace_suffix(codes, ".weight", "").text);
    if (json_object_is_type(own, json_type_object) && !read_mlx_scheme(q, own, &scheme))
        return false;
    codes->shape[codes->rank - 1] *= sizeof(uint32_t);
    if (!attach_scales(q, codes, scheme, ".weight", ".scales"))
        return false;
    if (!dtype_is_affine(codes->type))
        return true;
    return find_plane(q, codes, replace_suffix(codes, ".weight", ".biases"), &codes->biases) &&
           (codes->biases->type == codes->scales->type ||
            DAMAGED(q->error, q->catalog->path, "the scales and biases of %.200s differ in type",
                    codes->name));
}

static bool attach_mxfp4(const struct quant_config *q, struct tensor *codes)
{
    if (!path_ends_with(codes->name, "_blocks") || !is_stored_as(codes, "U8"))
        return true;
    if (codes->rank < 2 || codes->shape[codes->rank - 1] != dtypes[DTYPE_FP4].block_bytes)
        return DAMAGED(q->error, q->catalog->path, "the shape of %.200s does not end in blocks of 16 bytes",
                       codes->name);
    codes->rank--;
    codes->shape[codes->rank - 1] *= dtypes[DTYPE_FP4].block_bytes;
    return attach_scales(q, codes, (struct quant_scheme){DTYPE_FP4, 1, 32}, "_blocks", "_scales");
}

static bool read_fp8_scheme(const struct quant_config *q, struct quant_scheme *scheme)
{
    const json_object *block = json_member(q->settings, "weight_block_size");
    const char *format = json_string(q->settings, "fmt");
    if (format && strcmp(format, "e4m3") != 0)
        return UNSUPPORTED(q, "FP8 in the format '%.40s'", format);
    if (json_length(block) == 2)
        *scheme = (struct quant_scheme){DTYPE_FP8, positive_integer(json_object_array_get_idx(block, 0)),
                                        positive_integer(json_object_array_get_idx(block, 1))};
    return (scheme->group_rows && is_group_size(scheme->group_columns, LARGEST_FP8_GROUP)) ||
           UNSUPPORTED(q, "FP8 with a weight_block_size of %.40s",
                       json_object_to_json_string((json_object *)block));
}

static bool attach_fp8(const struct quant_config *q, struct tensor *codes)
{
    return !is_stored_as(codes, "F8_E4M3") || attach_scales(q, codes, q->default_scheme, "", "_scale_inv");
}

static bool attach_all(const struct quant_config *q,
                       bool (*attach)(const struct quant_config *, struct tensor *))
{
    for (size_t i = 0; i < q->catalog->tensor_count; i++)
        if (!attach(q, &q->catalog->tensors[i]))
            return false;
    json_object_object_del(q->catalog->settings, "quantization");
    json_object_object_del(q->catalog->settings, "quantization_config");
    return true;
}

bool quantized_attach_scales(struct catalog *catalog, sl_error *error)
{
    if (catalog->format != FORMAT_SAFETENSORS || !catalog->tensor_count)
        return true;
    /* MLX's "quantization" comes first, because its "quantization_config" may be that of the source model. */
    struct quant_config q = {
        .catalog = catalog, .settings = json_member(catalog->settings, "quantization"), .error = error};
    if (json_object_is_type(q.settings, json_type_object))
        return read_mlx_scheme(&q, q.settings, &q.default_scheme) && attach_all(&q, attach_mlx);

    q.settings = json_member(catalog->settings, "quantization_config");
    if (!q.settings)
        q.settings = json_member(json_member(catalog->settings, "text_config"), "quantization_config");
    const char *method = json_string(q.settings, "quant_method");
    if (text_equals(method, "mxfp4"))
        return attach_all(&q, attach_mxfp4);
    if (text_equals(method, "fp8"))
        return read_fp8_scheme(&q, &q.default_scheme) && attach_all(&q, attach_fp8);
    return true;
}
