/* The parts of the GGUF format that its reader, its writer and the catalog share. */
#pragma once

#include "format/catalog.h"

/* The types of metadata values, numbered as in a file. */
enum gguf_value_type {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    F32,
    BOOL,
    STRING,
    ARRAY,
    U64,
    I64,
    F64,
    VALUE_TYPE_COUNT
};

/* Returns the tensor type with this ggml number, or NULL if the number is not assigned. */
const struct dtype_info *gguf_tensor_type(uint32_t number);

/* The place of a metadata array that stays in the first file until it is asked for. */
struct gguf_array {
    char *key;
    uint32_t type; /* the elements' gguf_value_type */
    uint64_t count, offset, bytes;
};

/* Fills in a zeroed `out`. The caller frees it, after a failure too. */
bool gguf_load_array(const struct catalog_file *file, const struct gguf_array *array,
                     enum catalog_element element, struct catalog_array *out, sl_error *error);
