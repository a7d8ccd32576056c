#include "format/gguf_arrays.h"

#include "format/gguf_numbers.h"

#include <stdlib.h>

static bool load_strings(struct cursor *cursor, const struct deferred_array *array, struct catalog_array *out)
{
    uint64_t total = array->bytes - array->count * sizeof(uint64_t);
    out->text = allocate(total, 1, cursor->error);
    out->starts = allocate(array->count + 1, sizeof *out->starts, cursor->error);
    if (!out->text || !out->starts)
        return false;
    for (uint64_t i = 0, length; i < array->count; i++) {
        if (!CURSOR_READ(cursor, &length))
            return false;
        if (length > total - out->starts[i])
            return FAIL(cursor->error, SL_ERROR_IO, "%s changed while it was open; try again",
                        cursor->file->path);
        if (!cursor_read(cursor, out->text + out->starts[i], length))
            return false;
        out->starts[i + 1] = out->starts[i] + length;
    }
    return true;
}

static bool load_integers(struct cursor *cursor, const struct deferred_array *array,
                          struct catalog_array *out)
{
    out->integers = allocate(array->count, sizeof *out->integers, cursor->error);
    for (uint64_t i = 0; out->integers && i < array->count; i++) {
        union gguf_number number;
        if (!gguf_read_number(cursor, array->type, &number))
            return false;
        if (number.integer > INT32_MAX || number.integer < (gguf_is_signed(array->type) ? INT32_MIN : 0))
            return DAMAGED(cursor->error, cursor->file->path, "%.100s holds a number beyond 32 bits",
                           array->key);
        out->integers[i] = (int32_t)number.integer;
    }
    return out->integers != NULL;
}

static bool load_floats(struct cursor *cursor, const struct deferred_array *array, struct catalog_array *out)
{
    out->floats = allocate(array->count, sizeof *out->floats, cursor->error);
    for (uint64_t i = 0; out->floats && i < array->count; i++) {
        union gguf_number number;
        if (!gguf_read_number(cursor, array->type, &number))
            return false;
        out->floats[i] = gguf_is_float(array->type)    ? (float)number.real
                         : gguf_is_signed(array->type) ? (float)number.integer
                                                       : (float)number.natural;
    }
    return out->floats != NULL;
}

bool gguf_array_load(const struct catalog_file *file, const struct deferred_array *array,
                     enum catalog_element element, struct catalog_array *out, sl_error *error)
{
    static const struct {
        const char *name;
        bool (*load)(struct cursor *, const struct deferred_array *, struct catalog_array *);
    } kinds[] = {
        [CATALOG_STRINGS] = {"strings", load_strings},
        [CATALOG_INTEGERS] = {"integers", load_integers},
        [CATALOG_FLOATS] = {"numbers", load_floats},
    };
    if ((element == CATALOG_STRINGS) != (array->type == STRING) ||
        (element == CATALOG_INTEGERS && gguf_is_float(array->type)))
        return DAMAGED(error, file->path, "%.100s is not an array of %s", array->key, kinds[element].name);
    struct cursor *cursor = cursor_open(file, array->offset, error);
    bool ok = cursor && kinds[element].load(cursor, array, out);
    out->count = array->count;
    free(cursor);
    return ok;
}
