/* The numbers in GGUF metadata, of whatever width. */
#pragma once

#include "format/cursor.h"
#include "format/gguf_values.h"

/* For a string or an array, the least that one takes. */
extern const uint8_t gguf_value_bytes[VALUE_TYPE_COUNT];

static inline bool gguf_is_float(enum value_type type)
{
    return type == F32 || type == F64;
}

static inline bool gguf_is_signed(enum value_type type)
{
    return type == I8 || type == I16 || type == I32 || type == I64;
}

union gguf_number {
    uint64_t natural;
    int64_t integer;
    double real;
    float narrow;
};

/* Widens the number to the member that its type calls for. */
bool gguf_read_number(struct cursor *cursor, enum value_type type, union gguf_number *number);
