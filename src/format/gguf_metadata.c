#include "format/gguf_metadata.h"

#include "format/gguf_numbers.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    KEY_LIMIT = 1024,
    KEY_COUNT_LIMIT = 4096,
    VALUE_COUNT_LIMIT = 1 << 17, /* these two bound the memory of the settings */
    TEXT_LIMIT = 8 * MIB,
    JSON_VALUE_BYTES = 400, /* the most that json-c takes for one, which is for an array */
    DEPTH_LIMIT = 8,
    DEFERRED_COUNT_LIMIT = 1 << 22,
};

struct parser {
    struct cursor *cursor;
    struct string key, text;
    uint64_t value_count, text_bytes;
};

#define BAD_VALUE(parser, format, ...)                                                                       \
    DAMAGED((parser)->cursor->error, (parser)->cursor->file->path, "%.100s " format, (parser)->key.items,    \
            __VA_ARGS__)

static json_object *number_to_json(enum value_type type, union gguf_number number)
{
    if (type == BOOL)
        return json_object_new_boolean(number.natural != 0);
    if (gguf_is_float(type))
        return json_object_new_double(number.real);
    if (gguf_is_signed(type) || number.integer >= 0)
        return json_object_new_int64(number.integer);
    return json_object_new_uint64(number.natural);
}

static bool read_type(struct parser *parser, uint32_t *type)
{
    return CURSOR_READ(parser->cursor, type) &&
           (*type < VALUE_TYPE_COUNT || BAD_VALUE(parser, "has the unknown value type %" PRIu32, *type));
}

static bool read_array_head(struct parser *parser, uint32_t *type, uint64_t *count)
{
    return read_type(parser, type) && CURSOR_READ(parser->cursor, count) &&
           cursor_expect(parser->cursor, *count, gguf_value_bytes[*type]);
}

static bool add_value(struct parser *parser, enum value_type type, int depth, json_object *container,
                      const char *key);

static bool read_elements(struct parser *parser, int depth, json_object *array)
{
    uint32_t type;
    uint64_t count;
    if (depth == DEPTH_LIMIT)
        return BAD_VALUE(parser, "nests arrays over %d deep", DEPTH_LIMIT);
    bool ok = read_array_head(parser, &type, &count);
    for (uint64_t i = 0; ok && i < count; i++)
        ok = add_value(parser, type, depth + 1, array, NULL);
    return ok;
}

/* Adds the next value to an object, or to an array if there is no key. */
static bool add_value(struct parser *parser, enum value_type type, int depth, json_object *container,
                      const char *key)
{
    json_object *value;
    if (++parser->value_count > VALUE_COUNT_LIMIT)
        return BAD_VALUE(parser, "takes the metadata over the limit of %d values", VALUE_COUNT_LIMIT);
    if (!room_take(parser->cursor->room, JSON_VALUE_BYTES, parser->cursor->error))
        return false;
    if (type == ARRAY) {
        value = json_object_new_array();
    } else if (type == STRING) {
        if (!cursor_string(parser->cursor, "a metadata string", TEXT_LIMIT, &parser->text))
            return false;
        parser->text_bytes += parser->text.count;
        if (parser->text_bytes > TEXT_LIMIT)
            return BAD_VALUE(parser, "takes the metadata over the limit of %d bytes of text", TEXT_LIMIT);
        value = json_object_new_string_len(parser->text.items, (int)parser->text.count);
    } else {
        union gguf_number number;
        if (!gguf_read_number(parser->cursor, type, &number))
            return false;
        value = number_to_json(type, number);
    }
    return json_add(container, key, value, parser->cursor->error) &&
           (type != ARRAY || read_elements(parser, depth, value));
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
                               : cursor_skip(cursor, array.count, gguf_value_bytes[array.type])))
        return false;
    array.bytes = cursor->position - array.offset;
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
    return add_value(parser, type, 0, settings, key);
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
