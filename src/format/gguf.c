#include "format/gguf.h"

#include "base/shards.h"
#include "format/ggml_types.h"
#include "format/gguf_metadata.h"
#include "format/ollama.h"
#include "format/sniff.h"

#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MAGIC_BYTES = 4, DEFAULT_ALIGNMENT = 32, RANK_LIMIT = 4, LINK_LIMIT = 8 };

static bool read_version(struct cursor *cursor)
{
    const char *path = cursor->file->path;
    uint32_t version;
    if (!CURSOR_READ(cursor, &version))
        return false;
    if (version == 2 || version == 3)
        return true;
    if (version && version % (1 << 24) == 0)
        return FAIL(cursor->error, SL_ERROR_UNSUPPORTED,
                    "%s is a big-endian GGUF file; download the little-endian one", path);
    return FAIL(cursor->error, SL_ERROR_UNSUPPORTED,
                "%s is GGUF version %" PRIu32 "; download a copy in version 2 or 3", path, version);
}

/* `fallback` when the setting is absent, and -1 when it is no integer. */
static int64_t integer_setting(const json_object *settings, const char *key, int64_t fallback)
{
    json_object *value = json_member(settings, key);
    if (!value)
        return fallback;
    return json_object_is_type(value, json_type_int) ? json_object_get_int64(value) : -1;
}

static bool check_split(const char *path, const json_object *settings, sl_error *error)
{
    struct shard named = shards_parse(path);
    int64_t index = integer_setting(settings, "split.no", 0);
    int64_t count = integer_setting(settings, "split.count", 1);
    if (count == 0) /* as merging the shards leaves it */
        count = 1;
    if (index < 0 || index >= count)
        return DAMAGED(error, path, "split.no and split.count do not fit together");
    if (index + 1 == named.number && count == named.count)
        return true;
    return FAIL(error, SL_ERROR_FORMAT,
                "%s is shard %" PRId64 " of %" PRId64 ", but is not named so; give it back its name, or "
                "download the shards again",
                path, index + 1, count);
}

static bool measure_tensor(const char *path, uint32_t type_number, struct tensor *tensor, sl_error *error)
{
    const struct dtype_info *type = ggml_types_find(type_number);
    if (!type)
        return FAIL(error, SL_ERROR_UNSUPPORTED,
                    "tensor %.100s in %s has the unknown weight type %" PRIu32
                    "; download another quantization, such as Q4_K_M or Q8_0",
                    tensor->name, path, type_number);
    tensor->type_name = type->name;

    uint64_t elements, row = tensor->rank ? tensor->shape[tensor->rank - 1] : 1;
    if (!builder_count_elements(tensor, &elements) ||
        !checked_mul(elements / type->block_length, type->block_bytes, &tensor->bytes))
        return DAMAGED(error, path, "the dimensions of tensor %.100s overflow", tensor->name);
    if (elements == 0)
        return DAMAGED(error, path, "tensor %.100s has a dimension of zero", tensor->name);
    if (row % type->block_length)
        return DAMAGED(error, path, "tensor %.100s has rows of %" PRIu64 ", which are not whole %s blocks",
                       tensor->name, row, type->name);
    return true;
}

static bool read_tensor(struct catalog *catalog, struct cursor *cursor, uint64_t alignment,
                        struct string *name)
{
    const char *path = cursor->file->path;
    struct tensor tensor = {0};
    if (!cursor_string(cursor, "a tensor's name", TENSOR_NAME_LIMIT, name) ||
        !CURSOR_READ(cursor, &tensor.rank))
        return false;
    tensor.name = name->items;
    if (tensor.rank > RANK_LIMIT)
        return DAMAGED(cursor->error, path, "tensor %.100s has %" PRIu32 " dimensions", tensor.name,
                       tensor.rank);
    for (uint32_t i = tensor.rank; i-- > 0;) /* GGUF lists the innermost first */
        if (!CURSOR_READ(cursor, &tensor.shape[i]))
            return false;

    uint32_t type;
    if (!CURSOR_READ(cursor, &type) || !CURSOR_READ(cursor, &tensor.offset) ||
        !measure_tensor(path, type, &tensor, cursor->error))
        return false;
    if (tensor.offset % alignment)
        return DAMAGED(cursor->error, path, "tensor %.100s is not aligned to %" PRIu64 " bytes", tensor.name,
                       alignment);
    return builder_add_tensor(catalog, tensor, name->count, cursor->error);
}

static bool read_tensors(struct catalog *catalog, struct cursor *cursor, uint64_t count,
                         const json_object *settings)
{
    const char *path = cursor->file->path;
    int64_t alignment = integer_setting(settings, "general.alignment", DEFAULT_ALIGNMENT);
    if (alignment <= 0 || alignment > UINT32_MAX || (alignment & (alignment - 1)))
        return DAMAGED(cursor->error, path, "general.alignment is not a power of two below 2^32");
    if (count > TENSOR_LIMIT)
        return DAMAGED(cursor->error, path, "it has %" PRIu64 " tensors, over the limit of %d", count,
                       TENSOR_LIMIT);

    struct string name = {0};
    bool ok = true;
    for (uint64_t i = 0; ok && i < count; i++)
        ok = read_tensor(catalog, cursor, alignment, &name);
    free(name.items);
    return ok && builder_place_tensors(catalog, round_up(cursor->position, alignment), cursor->error);
}

/* The first shard holds the model's metadata. That of the others only describes their own file. */
static bool read_shard(struct catalog *catalog, const char *path, sl_error *error)
{
    bool first = catalog->file_count == 0;
    const struct catalog_file *file = builder_add_file(catalog, path, error);
    struct file_head head;
    if (!file || !sniff_read(file, &head, error) || !sniff_expect(path, &head, FORMAT_GGUF, error))
        return false;

    json_object *settings = json_object_new_object();
    struct cursor *cursor = cursor_open(file, MAGIC_BYTES, error);
    if (cursor) {
        cursor->headers = catalog->private->headers;
        cursor->room = catalog->private->room;
    }
    uint64_t tensor_count, key_count;
    bool ok = ((settings && cursor) || FAIL_MEMORY(error)) && read_version(cursor) &&
              CURSOR_READ(cursor, &tensor_count) && CURSOR_READ(cursor, &key_count) &&
              gguf_metadata_read(cursor, key_count, settings, first ? &catalog->private->arrays : NULL) &&
              check_split(path, settings, error) && read_tensors(catalog, cursor, tensor_count, settings);
    if (first)
        catalog->settings = settings;
    else
        json_object_put(settings);
    free(cursor);
    return ok;
}

static bool check_total(const struct catalog *catalog, sl_error *error)
{
    int64_t found = (int64_t)catalog->tensor_count;
    int64_t expected = integer_setting(catalog->settings, "split.tensors.count", found);
    if (catalog->file_count == 1 || found == expected)
        return true;
    return FAIL(error, SL_ERROR_FORMAT,
                "the shards of %s hold %" PRId64 " tensors, not %" PRId64
                "; download them all again from one source",
                catalog->path, found, expected);
}

/* Shards are found by name, and resolving a link loses that: the Hugging Face cache links to files named by
 * their hash. So links are followed only until a name has shard numbers, and not at all if none has. */
static bool find_shards(const char *path, struct names *out, sl_error *error)
{
    char current[PATH_MAX], target[PATH_MAX];
    size_t length = strlen(path);
    if (length >= PATH_MAX)
        return shards_of(path, out, error);
    memcpy(current, path, length + 1);
    for (int i = 0; i < LINK_LIMIT && shards_parse(current).count == 1; i++) {
        ssize_t target_length = readlink(current, target, sizeof target);
        size_t kept = target_length > 0 && target[0] != '/' ? (size_t)(path_name(current) - current) : 0;
        if (target_length <= 0 || kept + target_length >= PATH_MAX)
            break;
        memcpy(current + kept, target, target_length);
        current[kept + target_length] = '\0';
    }
    return shards_of(shards_parse(current).count > 1 ? current : path, out, error);
}

bool gguf_read(struct catalog *catalog, const char *path, sl_error *error)
{
    catalog->format = FORMAT_GGUF;
    struct names shards = {0};
    bool ok = find_shards(path, &shards, error) &&
              (shards.count == 1 || builder_check_present(path, NULL, &shards, error)) &&
              (catalog->path = string_format(error, "%s", shards.items[0]));
    for (size_t i = 0; ok && i < shards.count; i++)
        ok = read_shard(catalog, shards.items[i], error);
    names_free(&shards);
    return ok && check_total(catalog, error) && ollama_translate(catalog, error);
}
