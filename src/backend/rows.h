/* A device's memory, and rows of floats in it. */
#pragma once

#include <stdint.h>

/* Only a device looks inside. */
typedef struct buffer buffer;

static inline buffer *buffer_at(const buffer *start, uint64_t bytes)
{
    return (buffer *)((const char *)start + bytes);
}

/* `count` rows of `width` floats, each `stride` floats after the one before. */
struct rows {
    buffer *data;
    uint32_t count, width, stride;
};

static inline struct rows rows_range(struct rows rows, uint32_t first, uint32_t count)
{
    return (struct rows){buffer_at(rows.data, sizeof(float) * first * rows.stride), count, rows.width,
                         rows.stride};
}

static inline struct rows rows_columns(struct rows rows, uint32_t first, uint32_t width)
{
    return (struct rows){buffer_at(rows.data, sizeof(float) * first), rows.count, width, rows.stride};
}

/* Cuts each of these gapless rows into rows of `width`. */
static inline struct rows rows_split(struct rows rows, uint32_t width)
{
    return (struct rows){rows.data, rows.count * (rows.width / width), width, width};
}

/* Limits of sifting a row for its largest values. */
enum { TOP_K_LIMIT = 256, TOP_K_CAPACITY = 511 };
