/* Reads a GGUF header from front to back through a small buffer. Numbers are little-endian, as is every
 * machine that Sluice runs on. */
#pragma once

#include "format/catalog.h"

struct cursor {
    const struct catalog_file *file;
    struct headers *headers; /* that fetch the file as it is read, or NULL */
    uint64_t *room;          /* as in room.h */
    sl_error *error;
    uint64_t position;
    uint64_t buffer_start, buffer_end; /* the part of the file that the buffer holds */
    char buffer[];
};

/* The caller frees it. Later failures go to the same `error`. */
struct cursor *cursor_open(const struct catalog_file *file, uint64_t position, sl_error *error);

bool cursor_read(struct cursor *cursor, void *out, size_t length);
#define CURSOR_READ(cursor, out) cursor_read(cursor, out, sizeof *(out))

/* Fails unless the rest of the file, and of the longest header, can hold `count` items of `size` bytes. */
bool cursor_expect(const struct cursor *cursor, uint64_t count, uint64_t size);

bool cursor_skip(struct cursor *cursor, uint64_t count, uint64_t size);

/* Replaces `out` with the next string, which is `what` and may be `limit` bytes long. */
bool cursor_string(struct cursor *cursor, const char *what, uint64_t limit, struct string *out);
