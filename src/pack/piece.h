/* A few rows of the output: how they are cut, read from the checkpoint, rearranged and converted. */
#pragma once

#include "pack/copier.h"

/* Rows of the output, within one matrix and, where heads are interleaved, within one head. */
struct piece {
    const struct entry *entry;
    uint32_t matrix, row, count;
};

struct worker {
    uint8_t *in, *out, *spare;
    sl_error error;
};

/* The bytes of a worker's buffers. */
struct needs {
    uint64_t in, out, spare;
};

struct needs piece_needs(const struct entry *entry);

/* Takes a piece from where `next` points, and moves that on. */
struct piece piece_take(const struct copy *copy, struct piece *next);

/* Into the worker's `out`. */
bool piece_fill(const struct copy *copy, struct piece piece, struct worker *worker);

static inline uint64_t bytes_of(const struct entry *entry, enum dtype type, uint64_t rows)
{
    return dtype_bytes(type, rows * entry->columns);
}
