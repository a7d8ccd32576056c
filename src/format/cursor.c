#include "format/cursor.h"

#include "base/file.h"
#include "format/builder.h"

#include <inttypes.h>
#include <string.h>

enum { BUFFER_BYTES = 64 * KIB, HEADER_LIMIT = 256 * MIB };

struct cursor *cursor_open(const struct catalog_file *file, uint64_t position, sl_error *error)
{
    struct cursor *cursor = allocate(1, sizeof *cursor + BUFFER_BYTES, error);
    if (cursor)
        *cursor = (struct cursor){.file = file, .error = error, .position = position};
    return cursor;
}

bool cursor_expect(const struct cursor *cursor, uint64_t count, uint64_t size)
{
    uint64_t bytes, left = cursor->file->size - cursor->position;
    if (!checked_mul(count, size, &bytes))
        return DAMAGED(cursor->error, cursor->file->path, "it gives a count of %" PRIu64 " at byte %" PRIu64,
                       count, cursor->position);
    if (bytes > left)
        return FAIL(cursor->error, SL_ERROR_FORMAT,
                    "%s is truncated or damaged: at least %" PRIu64
                    " bytes of its header are missing; download it again",
                    cursor->file->path, bytes - left);
    return cursor->position + bytes <= HEADER_LIMIT ||
           DAMAGED(cursor->error, cursor->file->path, "its header is over the limit of %d bytes",
                   HEADER_LIMIT);
}

bool cursor_skip(struct cursor *cursor, uint64_t count, uint64_t size)
{
    if (!cursor_expect(cursor, count, size))
        return false;
    cursor->position += count * size;
    return true;
}

static bool refill(struct cursor *cursor)
{
    const struct catalog_file *file = cursor->file;
    size_t length = MIN(BUFFER_BYTES, file->size - cursor->position);
    cursor->buffer_start = cursor->position;
    cursor->buffer_end = cursor->position + length;
    /* One buffer further, so that a later cursor can fill its own anywhere in the header. */
    return headers_reach(cursor->headers, file->path, cursor->buffer_end + BUFFER_BYTES, cursor->error) &&
           file_read_at(file->fd, file->path, cursor->position, cursor->buffer, length, cursor->error);
}

bool cursor_read(struct cursor *cursor, void *out, size_t length)
{
    if (!cursor_expect(cursor, length, 1))
        return false;
    for (size_t done = 0; done < length;) {
        if (cursor->position >= cursor->buffer_end && !refill(cursor))
            return false;
        size_t part = MIN(length - done, cursor->buffer_end - cursor->position);
        memcpy((char *)out + done, cursor->buffer + (cursor->position - cursor->buffer_start), part);
        cursor->position += part;
        done += part;
    }
    return true;
}

bool cursor_string(struct cursor *cursor, const char *what, uint64_t limit, struct string *out)
{
    uint64_t length;
    if (!CURSOR_READ(cursor, &length))
        return false;
    if (length > limit)
        return DAMAGED(cursor->error, cursor->file->path,
                       "%s has %" PRIu64 " bytes, over the limit of %" PRIu64, what, length, limit);
    out->count = 0;
    if (!cursor_expect(cursor, length, 1) || !room_take(cursor->room, 2 * length, cursor->error) ||
        !ARRAY_RESERVE(out, length + 1, cursor->error) || !cursor_read(cursor, out->items, length))
        return false;
    out->count = length;
    out->items[length] = '\0';
    return true;
}
