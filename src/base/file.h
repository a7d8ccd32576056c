/* Headers, small files and caches. Weights go through store/reader.h instead. */
#pragma once

#include "base/array.h"

/* Opens a regular file to read. Returns its descriptor, or -1. */
int file_open(const char *path, uint64_t *size, sl_error *error);

/* What a write to a file changes. The system changes it before the bytes, so those that were read are the old
 * ones if it is still the same afterwards. It is all zeros where the system cannot say. */
struct file_stamp {
    uint64_t size, nanoseconds;
};
struct file_stamp file_stamp(int fd);

/* Notices writes to an open file, also those after which its size and modification time are put back, as cp
 * -p does. The system marks a file before it changes the bytes, so those that were read are the old ones if
 * no change shows afterwards. Renaming, linking or removing the file is no change, but touch and chmod are.
 */
struct file_watch {
    uint64_t size, modified, changed, links;
    bool moved; /* its path no longer leads to it */
};
enum file_change { FILE_SAME, FILE_SHORTER, FILE_CHANGED };
struct file_watch file_watch(int fd, const char *path);
enum file_change file_watch_check(struct file_watch *watch, int fd, const char *path);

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

/* A file for this user alone, which goes when it is closed, however the process ends. Returns its descriptor,
 * or -1 and sets errno. */
int file_create_nameless(const char *folder);

/* The size of the disk that a file or folder is on, and what an ordinary user can still write to it. A disk
 * that does not say has room for anything. */
struct disk_space {
    uint64_t total, free;
};
struct disk_space file_disk_space(int fd);

bool file_exists(const char *path);
bool file_is_folder(const char *path);
