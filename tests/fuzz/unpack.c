/* Turns a fuzzer's input into a folder of model files. A weights file is given either as its own first bytes,
 * or as JSON from which its lengths and offsets are computed, so that a mutated name or shape gets past those
 * checks:
 *
 *     m.gguf              {"key": value, ..., "tensors": {"name": [type number, dimension, ...], ...}}
 *     model.safetensors   {"name": ["F32", dimension, ...], "other": anything, which is copied, ...}
 *
 * The weights themselves are a hole in the file. */
#include "fuzz.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/json/write.h"
#include "format/gguf.h"
#include "support.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const uint64_t LARGEST_HOLE = (uint64_t)1 << 43; /* that ext4 allows */

static void *parent;

static void remove_parent(void)
{
    folder_teardown(&parent);
}

const char *fresh_folder(void)
{
    static char *folder;
    if (!parent)
        REQUIRE(folder_setup(&parent) == 0 && atexit(remove_parent) == 0);
    if (folder)
        folder_teardown((void **)&folder);
    folder = strdup(path_join(parent, "files/").text);
    REQUIRE(folder);
    path_make_parents(folder, 0700);
    return folder;
}

static void put(struct json_writer *out, uint64_t number, size_t bytes)
{
    json_raw(out, (const char *)&number, bytes);
}

static void put_text(struct json_writer *out, const char *text, size_t length)
{
    put(out, length, 8);
    json_raw(out, text, length);
}

static enum gguf_value_type type_of(json_object *value)
{
    int64_t integer = json_object_get_int64(value);
    switch (json_object_get_type(value)) {
    case json_type_boolean: return GGUF_BOOL;
    case json_type_double: return GGUF_F64;
    case json_type_string: return GGUF_STRING;
    case json_type_array: return GGUF_ARRAY;
    default: break;
    }
    if (integer == (int32_t)integer)
        return GGUF_I32;
    return integer < 0 ? GGUF_I64 : GGUF_U64;
}

static json_object *item(json_object *array, size_t index)
{
    return index < json_length(array) ? json_object_array_get_idx(array, index) : NULL;
}

static void put_value(struct json_writer *out, enum gguf_value_type type, json_object *value)
{
    if (type == GGUF_ARRAY) {
        put(out, type_of(item(value, 0)), 4);
        put(out, json_length(value), 8);
        for (size_t i = 0; i < json_length(value); i++)
            put_value(out, type_of(item(value, 0)), item(value, i));
    } else if (type == GGUF_STRING) {
        size_t length = (size_t)json_object_get_string_len(value);
        put_text(out, length ? json_object_get_string(value) : "", length);
    } else if (type == GGUF_F64) {
        json_raw(out, (const char *)&(double){json_object_get_double(value)}, 8);
    } else if (type == GGUF_U64) {
        put(out, json_object_get_uint64(value), 8);
    } else if (type == GGUF_BOOL) {
        put(out, (uint64_t)json_object_get_int64(value), 1);
    } else {
        put(out, (uint64_t)json_object_get_int64(value), type == GGUF_I32 ? 4 : 8);
    }
}

static uint64_t count_elements(json_object *tensor)
{
    uint64_t count = 1;
    for (size_t i = 1; i < json_length(tensor); i++)
        count *= json_object_get_uint64(item(tensor, i));
    return count;
}

static struct lh_entry *first_member(json_object *object)
{
    return json_object_is_type(object, json_type_object) ? json_object_get_object(object)->head : NULL;
}

/* put_gguf and put_safetensors write a header, and return how many bytes of weights follow it. */
static uint64_t put_gguf(struct json_writer *out, json_object *keys)
{
    json_object *tensors = json_object_get(json_member(keys, "tensors"));
    json_object_object_del(keys, "tensors");
    json_raw(out, "GGUF\3\0\0\0", 8);
    put(out, first_member(tensors) ? (uint64_t)json_object_object_length(tensors) : 0, 8);
    put(out, (uint64_t)json_object_object_length(keys), 8);
    for (struct lh_entry *key = first_member(keys); key; key = key->next) {
        put_text(out, lh_entry_k(key), strlen(lh_entry_k(key)));
        put(out, type_of(lh_entry_v(key)), 4);
        put_value(out, type_of(lh_entry_v(key)), lh_entry_v(key));
    }
    uint64_t end = 0;
    for (struct lh_entry *entry = first_member(tensors); entry; entry = entry->next) {
        json_object *tensor = lh_entry_v(entry);
        uint32_t number = (uint32_t)json_object_get_int(item(tensor, 0));
        const struct dtype_info *type = gguf_tensor_type(number);
        put_text(out, lh_entry_k(entry), strlen(lh_entry_k(entry)));
        put(out, json_length(tensor) - 1, 4);
        for (size_t i = json_length(tensor); i > 1; i--)
            put(out, json_object_get_uint64(item(tensor, i - 1)), 8);
        put(out, number, 4);
        put(out, end, 8);
        end += type ? round_up(count_elements(tensor) / type->block_length * type->block_bytes, 32) : 0;
    }
    json_object_put(tensors);
    return end + 32;
}

static uint64_t put_safetensors(struct json_writer *out, json_object *tensors)
{
    uint64_t end = 0;
    put(out, 0, 8);
    json_print(out, "{");
    for (struct lh_entry *entry = first_member(tensors); entry; entry = entry->next) {
        json_object *tensor = lh_entry_v(entry);
        const char *type = json_object_get_string(item(tensor, 0));
        json_next(out);
        json_print(out, "%s:", (const char *)lh_entry_k(entry));
        if (!type) {
            json_write_value(out, tensor);
            continue;
        }
        uint64_t start = end;
        end += count_elements(tensor) * MAX(strtoull(type + strcspn(type, "123456789"), NULL, 10) / 8, 1);
        json_print(out, "{'dtype':%s,'shape':[", type);
        for (size_t i = 1; i < json_length(tensor); i++) {
            json_next(out);
            json_write_value(out, item(tensor, i));
        }
        json_print(out, "],'data_offsets':[%zu,%zu]}", (size_t)start, (size_t)end);
    }
    json_print(out, "}");
    REQUIRE(!out->failed);
    memcpy(out->text.items, &(uint64_t){out->text.count - 8}, 8);
    return end + KIB;
}

static void write_section(const char *path, struct text_span text)
{
    bool gguf = path_ends_with(path, ".gguf"), weights = gguf || path_ends_with(path, ".safetensors");
    json_object *described = weights ? object_of(text) : NULL;
    struct json_writer out = {0};
    uint64_t hole = weights ? 7 * MIB : 0;
    if (described)
        hole = gguf ? put_gguf(&out, described) : put_safetensors(&out, described);
    else
        json_raw(&out, text.start, span_length(text));
    path_make_parents(path, 0700);
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (fd >= 0) {
        REQUIRE(write(fd, out.text.items, out.text.count) == (ssize_t)out.text.count);
        REQUIRE(ftruncate(fd, (off_t)(out.text.count + MIN(hole, LARGEST_HOLE))) == 0);
        close(fd);
    }
    free(out.text.items);
    json_object_put(described);
}

const char *unpack(struct text_span input)
{
    static char *gguf;
    const char *folder = fresh_folder();
    while (input.start < input.end) {
        struct text_span name = take_until(&input, '\n');
        /* A binary file may hold form feeds, so it takes all the rest of the input. */
        bool binary = memchr(input.start, 0, MIN(span_length(input), 8));
        struct text_span section = binary ? input : take_until(&input, '\f');
        input.start = binary ? input.end : input.start;
        char *path =
            string_format(&(sl_error){0}, "%s%.*s", folder, (int)MIN(span_length(name), 80), name.start);
        REQUIRE(path);
        if (!strstr(path + strlen(folder), ".."))
            write_section(path, section);
        free(path);
    }
    free(gguf);
    gguf = strdup(path_join(folder, "m.gguf").text);
    return file_exists(gguf) ? gguf : folder;
}
