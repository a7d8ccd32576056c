#include "format/catalog.h"

#include "base/file.h"
#include "base/json/size.h"
#include "format/folder.h"
#include "format/gguf.h"
#include "format/gguf_arrays.h"
#include "format/quantized.h"
#include "format/sniff.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { TEXT_FILE_LIMIT = 128 * MIB, JSON_FILE_LIMIT = 8 * MIB };

/* Goes by content, since some tools store models under their hash. */
static bool read_file(struct catalog *catalog, const char *path, sl_error *error)
{
    struct catalog_file file = {.path = (char *)path};
    file.fd = file_open(path, &file.size, error);
    if (file.fd < 0)
        return false;
    struct file_head head;
    bool ok = sniff_read(&file, &head, error);
    close(file.fd);
    if (!ok)
        return false;
    if (sniff_is(&head, FORMAT_GGUF) ||
        !(sniff_is(&head, FORMAT_SAFETENSORS) || path_ends_with(path, ".safetensors")))
        return gguf_read(catalog, path, error);

    char *folder = path_parent(path, error);
    ok = folder && folder_read(catalog, folder, path_name(path), error);
    free(folder);
    return ok;
}

static bool fill(struct catalog *catalog, const char *path, struct headers *headers, uint64_t room,
                 sl_error *error)
{
    catalog->headers_only = headers != NULL;
    catalog->private->headers = headers;
    catalog->private->room = room ? &room : NULL;
    bool ok =
        file_is_folder(path) ? folder_read(catalog, path, NULL, error) : read_file(catalog, path, error);
    catalog->private->headers = NULL;
    catalog->private->room = NULL;
    return ok && builder_finish(catalog, error) && quantized_join(catalog, error);
}

struct catalog *catalog_peek(const char *path, struct headers *headers, uint64_t room, sl_error *error)
{
    struct catalog *catalog = allocate(1, sizeof *catalog, error);
    if (!catalog)
        return NULL;
    catalog->private = allocate(1, sizeof *catalog->private, error);
    if (catalog->private && fill(catalog, path, headers, room, error))
        return catalog;
    catalog_close(catalog);
    return NULL;
}

struct catalog *catalog_open(const char *path, sl_error *error)
{
    return catalog_peek(path, NULL, 0, error);
}

void catalog_close(struct catalog *catalog)
{
    if (!catalog)
        return;
    for (size_t i = 0; i < catalog->file_count; i++) {
        if (catalog->files[i].fd >= 0)
            close(catalog->files[i].fd);
        free(catalog->files[i].path);
    }
    for (size_t i = 0; i < catalog->tensor_count; i++)
        free((char *)catalog->tensors[i].name);
    if (catalog->private) {
        for (size_t i = 0; i < catalog->private->arrays.count; i++)
            free(catalog->private->arrays.items[i].key);
        free(catalog->private->arrays.items);
    }
    json_object_put(catalog->settings);
    free(catalog->private);
    free(catalog->tensors);
    free(catalog->files);
    free(catalog->path);
    free(catalog);
}

static int compare_to_tensor(const void *name, const void *tensor)
{
    return strcmp(name, ((const struct tensor *)tensor)->name);
}

const struct tensor *catalog_find(const struct catalog *catalog, const char *name)
{
    if (!catalog->tensor_count)
        return NULL;
    return bsearch(name, catalog->tensors, catalog->tensor_count, sizeof(struct tensor), compare_to_tensor);
}

/* Upper estimates of what malloc and json-c take. Paths count as fixed, so that moving a model does not
 * change its plan. */
enum {
    BLOCK_OVERHEAD = 32,
    FILE_BYTES = 512,
    JSON_VALUE_BYTES = 96,
    JSON_ARRAY_BYTES = 320,
    JSON_OBJECT_BYTES = 768,
    JSON_MEMBER_BYTES = 128,
};

static uint64_t json_bytes(json_object *value)
{
    uint64_t bytes = JSON_VALUE_BYTES + json_object_get_string_len(value);
    if (json_object_is_type(value, json_type_array)) {
        bytes += JSON_ARRAY_BYTES;
        for (size_t i = 0; i < json_object_array_length(value); i++)
            bytes += json_bytes(json_object_array_get_idx(value, i));
    } else if (json_object_is_type(value, json_type_object)) {
        bytes += JSON_OBJECT_BYTES;
        json_object_iter member;
        json_object_object_foreachC(value, member)
        {
            bytes += JSON_MEMBER_BYTES + BLOCK_OVERHEAD + strlen(member.key) + json_bytes(member.val);
        }
    }
    return bytes;
}

uint64_t catalog_bytes(const struct catalog *catalog)
{
    const struct deferred_arrays *arrays = &catalog->private->arrays;
    uint64_t bytes = (catalog->file_count + 2) * FILE_BYTES + json_bytes(catalog->settings) +
                     arrays->capacity * sizeof *arrays->items;
    for (size_t i = 0; i < arrays->count; i++)
        bytes += BLOCK_OVERHEAD + strlen(arrays->items[i].key);
    for (size_t i = 0; i < catalog->tensor_count; i++)
        bytes += sizeof(struct tensor) + BLOCK_OVERHEAD + strlen(catalog->tensors[i].name);
    return bytes;
}

bool catalog_has_file(const struct catalog *catalog, const char *name)
{
    return catalog->format == FORMAT_SAFETENSORS && path_is_in(catalog->path, name);
}

static bool read_downloaded(const char *path, uint64_t limit, struct string *out, sl_error *error)
{
    size_t start = out->count;
    return file_read(path, limit, out, error) &&
           sniff_check_downloaded(path, out->items + start, out->count - start, error);
}

bool catalog_read_text(const struct catalog *catalog, const char *name, struct string *out, sl_error *error)
{
    if (!catalog_has_file(catalog, name))
        return true;
    char *path = path_join(catalog->path, name, error);
    bool ok = path && read_downloaded(path, TEXT_FILE_LIMIT, out, error);
    free(path);
    return ok;
}

bool catalog_read_json(const struct catalog *catalog, const char *name, json_object **out, sl_error *error)
{
    *out = NULL;
    if (!catalog_has_file(catalog, name))
        return true;
    struct string text = {0};
    char *path = path_join(catalog->path, name, error);
    if (path && builder_can_read(catalog, catalog->path, name, error) &&
        read_downloaded(path, JSON_FILE_LIMIT, &text, error) &&
        room_has(catalog->private->room, json_tree_bytes(&text) + 4 * text.count, error))
        *out = json_parse_object(text.items, text.count, path, error);
    free(text.items);
    free(path);
    return *out != NULL;
}

bool catalog_read_array(const struct catalog *catalog, const char *key, enum catalog_element element,
                        struct catalog_array *out, sl_error *error)
{
    *out = (struct catalog_array){0};
    const struct deferred_arrays *arrays = &catalog->private->arrays;
    for (size_t i = 0; i < arrays->count; i++) {
        if (strcmp(arrays->items[i].key, key) != 0 || arrays->items[i].count == 0)
            continue;
        if (gguf_array_load(&catalog->files[0], &arrays->items[i], element, out, error))
            return true;
        catalog_array_free(out);
        return false;
    }
    return true;
}

void catalog_array_free(struct catalog_array *array)
{
    free(array->text);
    free(array->starts);
    free(array->integers);
    free(array->floats);
    *array = (struct catalog_array){0};
}

uint64_t catalog_file_bytes(const struct catalog *catalog)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < catalog->file_count; i++)
        bytes += catalog->files[i].size;
    return bytes;
}

static uint64_t add_file(uint64_t seed, const struct stat *status)
{
    /* The device is left out, since its number can change at a reboot. Tools such as tar and cp -p set the
     * modification time back, but none can set the change time. */
    uint64_t facts[] = {status->st_ino,
                        (uint64_t)status->st_size,
                        (uint64_t)status->st_mtim.tv_sec,
                        (uint64_t)status->st_mtim.tv_nsec,
                        (uint64_t)status->st_ctim.tv_sec,
                        (uint64_t)status->st_ctim.tv_nsec};
    return XXH3_64bits_withSeed(facts, sizeof facts, seed);
}

uint64_t catalog_fingerprint(const struct catalog *catalog, uint64_t seed)
{
    for (size_t i = 0; i < catalog->file_count; i++) {
        struct stat status = {0};
        fstat(catalog->files[i].fd, &status);
        seed = add_file(seed, &status);
    }
    for (size_t i = 0; i < catalog->tensor_count; i++) {
        const struct tensor *tensor = &catalog->tensors[i];
        uint32_t facts[] = {tensor->type, tensor->grouping.rows, tensor->grouping.columns};
        if (tensor->scales)
            seed = XXH3_64bits_withSeed(facts, sizeof facts, seed);
    }
    const char *settings =
        catalog->format == FORMAT_GGUF ? NULL : json_object_to_json_string(catalog->settings);
    return settings ? XXH3_64bits_withSeed(settings, strlen(settings), seed) : seed;
}
