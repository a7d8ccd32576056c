#include "format/builder.h"

#include "base/file.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

void builder_damaged(sl_error *error, const char *path, const char *format, ...)
{
    char cause[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(error, SL_ERROR_FORMAT, "%s is damaged: %s; download it again", path, cause);
}

bool builder_check_present(const char *model, const char *folder, const struct names *files, sl_error *error)
{
    struct names missing = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < files->count; i++) {
        const char *file = files->items[i];
        if (!(folder ? path_is_in(folder, file) : file_exists(file)))
            ok = names_add(&missing, folder ? file : path_name(file), error);
    }
    if (ok && missing.count)
        ok = FAIL(error, SL_ERROR_NOT_FOUND,
                  "%s is missing %zu of its %zu shards: %s; download them to the same folder", model,
                  missing.count, files->count, names_summarize(&missing).text);
    names_free(&missing);
    return ok;
}

bool builder_can_read(const struct catalog *catalog, const char *folder, const char *name, sl_error *error)
{
    struct stat status;
    char *path = path_join(folder, name, error);
    bool ok = path &&
              (stat(path, &status) != 0 || room_has(catalog->private->room, (uint64_t)status.st_size, error));
    free(path);
    return ok;
}

const struct catalog_file *builder_add_file(struct catalog *catalog, const char *path, sl_error *error)
{
    if (!array_reserve(&catalog->files, &catalog->private->file_capacity, catalog->file_count, 1,
                       sizeof *catalog->files, error))
        return NULL;
    struct catalog_file *file = &catalog->files[catalog->file_count++];
    file->path = string_format(error, "%s", path);
    file->fd = file->path ? file_open(path, &file->size, error) : -1;
    if (file->fd >= 0)
        file->size = headers_whole_size(catalog->private->headers, path, file->size);
    return file->fd < 0 ? NULL : file;
}

static enum dtype find_dtype(const char *name)
{
    for (enum dtype type = 0; type < DTYPE_COUNT; type++)
        if (strcmp(dtypes[type].name, name) == 0)
            return type;
    return DTYPE_UNSUPPORTED;
}

bool builder_add_tensor(struct catalog *catalog, struct tensor tensor, size_t name_length, sl_error *error)
{
    tensor.file = catalog->file_count - 1;
    const char *path = catalog->files[tensor.file].path;
    if (name_length > TENSOR_NAME_LIMIT || strlen(tensor.name) != name_length)
        return DAMAGED(error, path, "the name of tensor %.100s is too long or has a zero byte", tensor.name);
    if (catalog->tensor_count == TENSOR_LIMIT)
        return DAMAGED(error, path, "the model has over %d tensors", TENSOR_LIMIT);
    /* Twice, for the array's growth and for what is built on it. */
    if (!room_take(catalog->private->room, 2 * sizeof tensor + name_length, error) ||
        !array_reserve(&catalog->tensors, &catalog->private->tensor_capacity, catalog->tensor_count, 1,
                       sizeof tensor, error))
        return false;

    tensor.type = find_dtype(tensor.type_name);
    if (tensor.rank == 0)
        tensor.shape[tensor.rank++] = 1;
    tensor.name = strdup(tensor.name);
    if (!tensor.name)
        return FAIL_MEMORY(error);
    catalog->tensors[catalog->tensor_count++] = tensor;
    return true;
}

static int compare_offsets(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    return (a->offset > b->offset) - (a->offset < b->offset);
}

bool builder_place_tensors(struct catalog *catalog, uint64_t data_start, sl_error *error)
{
    const struct catalog_file *file = &catalog->files[catalog->file_count - 1];
    size_t first = catalog->tensor_count;
    while (first > 0 && catalog->tensors[first - 1].file == catalog->file_count - 1)
        first--;
    if (first < catalog->tensor_count)
        qsort(catalog->tensors + first, catalog->tensor_count - first, sizeof(struct tensor),
              compare_offsets);

    uint64_t end = 0;
    for (size_t i = first; i < catalog->tensor_count; i++) {
        struct tensor *tensor = &catalog->tensors[i];
        uint64_t previous_end = end;
        if (!checked_add(tensor->offset, data_start, &tensor->offset) ||
            !checked_add(tensor->offset, tensor->bytes, &end) || end > INT64_MAX)
            return DAMAGED(error, file->path, "tensor %.100s lies beyond the end of any file", tensor->name);
        if (tensor->offset < previous_end)
            return DAMAGED(error, file->path, "tensors %.100s and %.100s overlap", tensor[-1].name,
                           tensor->name);
    }
    return end <= file->size ||
           FAIL(error, SL_ERROR_FORMAT,
                "%s is truncated: %" PRIu64 " of its %" PRIu64 " bytes are missing; download it again",
                file->path, end - file->size, end);
}

static int compare_names(const void *left, const void *right)
{
    const struct tensor *a = left, *b = right;
    return strcmp(a->name, b->name);
}

bool builder_finish(struct catalog *catalog, sl_error *error)
{
    struct tensor *fitted = realloc(catalog->tensors, MAX(catalog->tensor_count, 1) * sizeof *fitted);
    if (!fitted)
        return FAIL_MEMORY(error);
    catalog->tensors = fitted;
    catalog->private->tensor_capacity = catalog->tensor_count;

    qsort(catalog->tensors, catalog->tensor_count, sizeof(struct tensor), compare_names);
    for (size_t i = 1; i < catalog->tensor_count; i++) {
        const struct tensor *a = &catalog->tensors[i - 1], *b = a + 1;
        if (strcmp(a->name, b->name) != 0)
            continue;
        const char *path = catalog->files[MIN(a->file, b->file)].path;
        if (a->file == b->file)
            return DAMAGED(error, path, "tensor %.100s is listed twice", a->name);
        return FAIL(error, SL_ERROR_FORMAT,
                    "tensor %.100s is in both %s and %s; keep each model's files in a folder of their own",
                    a->name, path, path_name(catalog->files[MAX(a->file, b->file)].path));
    }
    return true;
}

bool builder_count_elements(const struct tensor *tensor, uint64_t *count)
{
    *count = 1;
    for (uint32_t i = 0; i < tensor->rank; i++)
        if (!checked_mul(*count, tensor->shape[i], count))
            return false;
    return true;
}
