/* Headers, small files and caches. Weights go through store/reader.h instead. */
#pragma once

#include "base/array.h"

/* Opens a regular file to read. Returns its descriptor, or -1. */
int file_open(const char *path, uint64_t *size, sl_error *error);

/* Reads exactly `length` bytes and leaves none of them in the page cache, which counts against the budget.
 * The path is for messages. */
bool file_read_at(int fd, const char *path, uint64_t offset, void *out, size_t length, sl_error *error);

/* Writes through to the disk, for the same reason. It sets errno. */
bool file_write_at(int fd, uint64_t offset, const void *bytes, uint64_t length);

/* Appends a whole file of at most `limit` bytes. A missing one is SL_ERROR_NOT_FOUND. */
bool file_read(const char *path, uint64_t limit, struct string *out, sl_error *error);

/* Writes a small file whole or not at all, by way of a name that mkostemp makes of `pattern`. It sets errno.
 */
bool file_replace(const char *path, char *pattern, const void *bytes, size_t length, unsigned mode);

bool file_exists(const char *path);
bool file_is_folder(const char *path);
