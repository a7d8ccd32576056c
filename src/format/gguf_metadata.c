#include "format/gguf_metadata.h"

#include "format/gguf_values.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEY_LIMIT = 1024,
    KEY_COUNT_LIMIT = 4096,
    VALUE_COUNT_LIMIT = 1 << 17, /* these two bound the memory of the settings */
    TEXT_LIMIT = 8 * MIB,
    DEPTH_LIMIT = 8,
    DEFERRED_COUNT_LIMIT = 1 << 22,
    DEFERRED_BYTES_LIMIT = 256 * MIB,
};

/* For a string or an array, the least that one takes. */
static const uint8_t value_bytes[VALUE_TYPE_COUNT] = {
    [U8] = 1,   [I8] = 1,     [U16] = 2,    [I16] = 2, [U32] = 4, [I32] = 4, [F32] = 4,
    [BOOL] = 1, [STRING] = 8, [ARRAY] = 12, [U64] = 8, [I64] = 8, [F64] = 8,
};

struct parser {
    struct cursor *cursor;
    struct string key, text;
    uint64_t value_count, text_bytes;
};

#define BAD_VALUE(parser, format, ...)                                                                       \
    DAMAGED((parser)->cursor->error, (parser)->cursor->file->path, "%.100s " format, (parser)->key.items,    \
            __VA_ARGS__)

/* Numbers */

static bool is_float(enum value_type type)
{
    return type == F32 || type == F64;
}

static bool is_signed(enum value_type type)
{
    return type == I8 || type == I16 || type == I32 || type == I64;
}

union number {
    uint64_t natural;
    int64_t integer;
    double real;
    float narrow;
};

/* Widens the number to the member that its type calls for. */
static bool read_number(struct cursor *cursor, enum value_type type, union number *number)
{
    number->natural = 0;
    if (!cursor_read(cursor, number, value_bytes[type]))
        return false;
    if (type == F32) {
        float narrow = number->narrow;
        number->real = narrow;
    } else if (is_signed(type)) {
        uint64_t sign = (uint64_t)1 << (8 * value_bytes[type] - 1);
        number->natural = (number->natural ^ sign) - sign;
    }
    return true;
}

static json_object *number_to_json(enum value_type type, union number number)
{
    if (type == BOOL)
        return json_object_new_boolean(number.natural != 0);
    if (is_float(type))
        return json_object_new_double(number.real);
    if (is_signed(type) || number.integer >= 0)
        return json_object_new_int64(number.integer);
    return json_object_new_uint64(number.natural);
}

/* Settings */

static bool read_type(struct parser *parser, uint32_t *type)
{
    return CURSOR_READ(parser->cursor, type) &&
           (*type < VALUE_TYPE_COUNT || BAD_VALUE(parser, "has the unknown value type %" PRIu32, *type));
}

static bool read_array_head(struct parser *parser, uint32_t *type, uint64_t *count)
{
    return read_type(parser, type) && CURSOR_READ(parser->cursor, count) &&
           cursor_expect(parser->cursor, *count, value_bytes[*type]);
}

static bool read_value(struct parser *parser, enum value_type type, int depth, json_object **out);

static bool read_elements(struct parser *parser, int depth, json_object *array)
{
    uint32_t type;
    uint64_t count;
    if (depth == DEPTH_LIMIT)
        return BAD_VALUE(parser, "nests arrays over %d deep", DEPTH_LIMIT);
    bool ok = read_array_head(parser, &type, &count);
    for (uint64_t i = 0; ok && i < count; i++) {
        json_object *element = NULL;
        ok = read_value(parser, type, depth + 1, &element) &&
             (json_object_array_add(array, element) == 0 || FAIL_MEMORY(parser->cursor->error));
        if (!ok)
            json_object_put(element);
    }
    return ok;
}

/* The caller releases *out, after a failure too. */
static bool read_value(struct parser *parser, enum value_type type, int depth, json_object **out)
{
    if (++parser->value_count > VALUE_COUNT_LIMIT)
        return BAD_VALUE(parser, "takes the metadata over the limit of %d values", VALUE_COUNT_LIMIT);
    if (type == ARRAY) {
        *out = json_object_new_array();
    } else if (type == STRING) {
        if (!cursor_string(parser->cursor, "a metadata string", TEXT_LIMIT, &parser->text))
            return false;
        parser->text_bytes += parser->text.count;
        if (parser->text_bytes > TEXT_LIMIT)
            return BAD_VALUE(parser, "takes the metadata over the limit of %d bytes of text", TEXT_LIMIT);
        *out = json_object_new_string_len(parser->text.items, (int)parser->text.count);
    } else {
        union number number;
        if (!read_number(parser->cursor, type, &number))
            return false;
        *out = number_to_json(type, number);
    }
    if (!*out)
        return FAIL_MEMORY(parser->cursor->error);
    return type != ARRAY || read_elements(parser, depth, *out);
}

static bool add_setting(struct parser *parser, enum value_type type, json_object *settings)
{
    json_object *value = NULL;
    bool ok = read_value(parser, type, 0, &value) &&
              (json_object_object_add(settings, parser->key.items, value) == 0 ||
               FAIL_MEMORY(parser->cursor->error));
    if (!ok)
        json_object_put(value);
    return ok;
}

static bool skip_strings(struct cursor *cursor, uint64_t count)
{
    for (uint64_t i = 0, length; i < count; i++)
        if (!CURSOR_READ(cursor, &length) || !cursor_skip(cursor, length, 1))
            return false;
    return true;
}

static bool defer_array(struct parser *parser, struct deferred_arrays *arrays)
{
    struct cursor *cursor = parser->cursor;
    struct deferred_array array;
    if (!read_array_head(parser, &array.type, &array.count))
        return false;
    if (array.type == ARRAY || array.count > DEFERRED_COUNT_LIMIT)
        return BAD_VALUE(parser, "is not a flat array of at most %d items", DEFERRED_COUNT_LIMIT);
    array.offset = cursor->position;
    if (!(array.type == STRING ? skip_strings(cursor, array.count)
                               : cursor_skip(cursor, array.count, value_bytes[array.type])))
        return false;
    array.bytes = cursor->position - array.offset;
    if (array.bytes > DEFERRED_BYTES_LIMIT)
        return BAD_VALUE(parser, "is over the limit of %d bytes", DEFERRED_BYTES_LIMIT);
    if (!arrays)
        return true;
    if (!ARRAY_RESERVE(arrays, 1, cursor->error))
        return false;
    array.key = string_format(cursor->error, "%s", parser->key.items);
    return array.key && (arrays->items[arrays->count++] = array, true);
}

static bool read_pair(struct parser *parser, struct names *seen, json_object *settings,
                      struct deferred_arrays *arrays)
{
    static const char deferred_prefix[] = "tokenizer.ggml.";
    struct cursor *cursor = parser->cursor;
    uint32_t type;
    if (!cursor_string(cursor, "a metadata key", KEY_LIMIT, &parser->key) || !read_type(parser, &type))
        return false;
    const char *key = parser->key.items;
    if (strlen(key) != parser->key.count)
        return DAMAGED(cursor->error, cursor->file->path, "a metadata key has a zero byte");
    if (names_contain(seen, key))
        return DAMAGED(cursor->error, cursor->file->path, "key %.100s is listed twice", key);
    if (!names_add(seen, key, cursor->error))
        return false;

    if (type == ARRAY && strncmp(key, deferred_prefix, sizeof deferred_prefix - 1) == 0)
        return defer_array(parser, arrays);
    /* A whole tokenizer.json, which repeats what those arrays hold. */
    if (type == STRING && strcmp(key, "tokenizer.huggingface.json") == 0)
        return skip_strings(cursor, 1);
    return add_setting(parser, type, settings);
}

bool gguf_metadata_read(struct cursor *cursor, uint64_t count, json_object *settings,
                        struct deferred_arrays *arrays)
{
    struct parser parser = {.cursor = cursor};
    struct names seen = {0};
    bool ok = count <= KEY_COUNT_LIMIT ||
              DAMAGED(cursor->error, cursor->file->path,
                      "it has %" PRIu64 " metadata keys, over the limit of %d", count, KEY_COUNT_LIMIT);
    for (uint64_t i = 0; ok && i < count; i++)
        ok = read_pair(&parser, &seen, settings, arrays);
    names_free(&seen);
    free(parser.key.items);
    free(parser.text.items);
    return ok;
}

/* Deferred arrays */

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
        union number number;
        if (!read_number(cursor, array->type, &number))
            return false;
        if (number.integer > INT32_MAX || number.integer < (is_signed(array->type) ? INT32_MIN : 0))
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
        union number number;
        if (!read_number(cursor, array->type, &number))
            return false;
        out->floats[i] = is_float(array->type)    ? (float)number.real
                         : is_signed(array->type) ? (float)number.integer
                                                  : (float)number.natural;
    }
    return out->floats != NULL;
}

bool gguf_metadata_load(const struct catalog_file *file, const struct deferred_array *array,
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
        (element == CATALOG_INTEGERS && is_float(array->type)))
        return DAMAGED(error, file->path, "%.100s is not an array of %s", array->key, kinds[element].name);
    struct cursor *cursor = cursor_open(file, array->offset, error);
    bool ok = cursor && kinds[element].load(cursor, array, out);
    out->count = array->count;
    free(cursor);
    return ok;
}
