/* Builds a GGUF header in memory: first the keys, then the tensors. Running out of memory sticks, so a caller
 * writes on without checking until gguf_finish. */
#pragma once

#include "format/catalog.h"

/* Of the header's end and of every tensor. It is the format's default, and llama.cpp's tools write damaged
 * copies of a file that has another. */
enum { GGUF_ALIGNMENT = 32 };

struct gguf_writer {
    struct string header; /* the caller frees it */
    const char *section;  /* goes before each key, with a dot; the caller changes it at will */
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

/* Exactly `count` items must follow. */
void gguf_put_array(struct gguf_writer *writer, const char *key, enum catalog_element element,
                    uint64_t count);
void gguf_add_text(struct gguf_writer *writer, const char *text, size_t length);
void gguf_add_integer(struct gguf_writer *writer, int32_t value);
void gguf_add_float(struct gguf_writer *writer, float value);

/* The shape is outermost first. Returns where the tensor's bytes go, counted from the header's end. */
uint64_t gguf_put_tensor(struct gguf_writer *writer, const char *name, enum dtype type, const uint32_t *shape,
                         uint32_t rank);

/* Completes and pads the header. The file is that and `data_bytes` more. */
bool gguf_finish(struct gguf_writer *writer);
