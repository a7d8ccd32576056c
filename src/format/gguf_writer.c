#include "format/gguf.h"

#include "base/arith.h"

#include <stdio.h>
#include <string.h>

enum { VERSION = 3, TENSOR_COUNT_AT = 8, KEY_COUNT_AT = 16 };

static void add(struct gguf_writer *writer, const void *bytes, size_t length)
{
    writer->failed = writer->failed || !string_append(&writer->header, bytes, length, writer->error);
}

static void add_32(struct gguf_writer *writer, uint32_t value)
{
    add(writer, &value, sizeof value);
}

static void add_64(struct gguf_writer *writer, uint64_t value)
{
    add(writer, &value, sizeof value);
}

void gguf_add_text(struct gguf_writer *writer, const char *text, size_t length)
{
    add_64(writer, length);
    add(writer, text, length);
}

void gguf_add_integer(struct gguf_writer *writer, int32_t value)
{
    add(writer, &value, sizeof value);
}

void gguf_add_float(struct gguf_writer *writer, float value)
{
    add(writer, &value, sizeof value);
}

static void add_key(struct gguf_writer *writer, const char *key, enum gguf_value_type type)
{
    char name[128];
    snprintf(name, sizeof name, "%s.%s", writer->section, key);
    gguf_add_text(writer, name, strlen(name));
    add_32(writer, type);
    writer->key_count++;
}

void gguf_start(struct gguf_writer *writer, sl_error *error)
{
    *writer = (struct gguf_writer){.section = "general", .error = error};
    add(writer, "GGUF", 4);
    add_32(writer, VERSION);
    add_64(writer, 0); /* gguf_finish fills in these two counts */
    add_64(writer, 0);
}

void gguf_put_count(struct gguf_writer *writer, const char *key, uint32_t value)
{
    add_key(writer, key, GGUF_U32);
    add_32(writer, value);
}

void gguf_put_integer(struct gguf_writer *writer, const char *key, int32_t value)
{
    add_key(writer, key, GGUF_I32);
    gguf_add_integer(writer, value);
}

void gguf_put_float(struct gguf_writer *writer, const char *key, float value)
{
    add_key(writer, key, GGUF_F32);
    gguf_add_float(writer, value);
}

void gguf_put_flag(struct gguf_writer *writer, const char *key, bool value)
{
    add_key(writer, key, GGUF_BOOL);
    add(writer, &(uint8_t){value}, 1);
}

void gguf_put_text(struct gguf_writer *writer, const char *key, const char *text, size_t length)
{
    add_key(writer, key, GGUF_STRING);
    gguf_add_text(writer, text, length);
}

void gguf_put_name(struct gguf_writer *writer, const char *key, const char *name)
{
    gguf_put_text(writer, key, name, strlen(name));
}

void gguf_put_array(struct gguf_writer *writer, const char *key, enum catalog_element element, uint64_t count)
{
    static const enum gguf_value_type types[] = {
        [CATALOG_STRINGS] = GGUF_STRING, [CATALOG_INTEGERS] = GGUF_I32, [CATALOG_FLOATS] = GGUF_F32};
    add_key(writer, key, GGUF_ARRAY);
    add_32(writer, types[element]);
    add_64(writer, count);
}

static uint32_t ggml_type_number(enum dtype type)
{
    uint32_t number = 0;
    while (strcmp(gguf_tensor_type(number)->name, dtypes[type].name) != 0)
        number++;
    return number;
}

uint64_t gguf_put_tensor(struct gguf_writer *writer, const char *name, enum dtype type, const uint32_t *shape,
                         uint32_t rank)
{
    uint64_t offset = writer->data_bytes, length = 1;
    gguf_add_text(writer, name, strlen(name));
    add_32(writer, rank);
    for (uint32_t i = rank; i-- > 0;) {
        add_64(writer, shape[i]);
        length *= shape[i];
    }
    add_32(writer, ggml_type_number(type));
    add_64(writer, offset);
    writer->tensor_count++;
    writer->data_bytes += round_up(dtype_bytes(type, length), GGUF_ALIGNMENT);
    return offset;
}

bool gguf_finish(struct gguf_writer *writer)
{
    static const char zeros[GGUF_ALIGNMENT];
    add(writer, zeros, round_up(writer->header.count, GGUF_ALIGNMENT) - writer->header.count);
    if (writer->failed)
        return false;
    memcpy(writer->header.items + TENSOR_COUNT_AT, &writer->tensor_count, sizeof writer->tensor_count);
    memcpy(writer->header.items + KEY_COUNT_AT, &writer->key_count, sizeof writer->key_count);
    return true;
}

void gguf_explain_unwritable(sl_error *error)
{
    sl_error cause = *error;
    error_set(error, cause.status, "%s cannot be written to GGUF; run the checkpoint as it is",
              cause.message);
}
