/* The numbers of the GGUF format, and a writer of its header. gguf.c reads the format into a catalog. */
#pragma once

#include "format/catalog.h"

/* The types of metadata values, numbered as in a file. */
enum gguf_value_type {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_VALUE_TYPE_COUNT
};

/* Returns the tensor type with this ggml number, or NULL if the number is not assigned. */
const struct dtype_info *gguf_tensor_type(uint32_t number);

/* The format's default, to which the writer pads the header and every tensor. llama.cpp's tools write damaged
 * copies of a file with any other alignment. */
enum { GGUF_ALIGNMENT = 32 };

/* Builds a header in memory: first the keys, then the tensors. If memory runs out, later calls do nothing and
 * gguf_finish fails, so a caller checks only once. */
struct gguf_writer {
    struct string header; /* the caller frees it */
    const char *section;  /* keys are written as "section.key"; the caller may change it at any time */
    uint64_t key_count, tensor_count, data_bytes;
    sl_error *error;
    bool failed;
};

/* Starts in the section "general". */
void gguf_start(struct gguf_writer *writer, sl_error *error);

void gguf_put_count(struct gguf_writer *writer, const char *key, uint32_t value);
void gguf_put_integer(struct gguf_writer *writer, const char *key, int32_t value);
void gguf_put_float(struct gguf_writer *writer, const char *key, float value);
void gguf_put_flag(struct gguf_writer *writer, const char *key, bool value);
void gguf_put_text(struct gguf_writer *writer, const char *key, const char *text, size_t length);
void gguf_put_name(struct gguf_writer *writer, const char *key, const char *name);

/* Starts an array. Exactly `count` calls of the matching gguf_add function must follow. */
void gguf_put_array(struct gguf_writer *writer, const char *key, enum catalog_element element,
                    uint64_t count);
void gguf_add_text(struct gguf_writer *writer, const char *text, size_t length);
void gguf_add_integer(struct gguf_writer *writer, int32_t value);
void gguf_add_float(struct gguf_writer *writer, float value);

/* `shape` is [..., rows, columns]. Returns the offset of the tensor's bytes from the end of the header. */
uint64_t gguf_put_tensor(struct gguf_writer *writer, const char *name, enum dtype type, const uint32_t *shape,
                         uint32_t rank);

/* Completes and pads the header. The file is the header followed by `data_bytes` of tensors. */
bool gguf_finish(struct gguf_writer *writer);

/* Refuses a model that Sluice can run but cannot write. The printf-style arguments name the obstacle. */
#define UNWRITABLE(error, ...)                                                                               \
    (error_set(error, SL_ERROR_UNSUPPORTED, __VA_ARGS__), gguf_explain_unwritable(error), false)
void gguf_explain_unwritable(sl_error *error);
