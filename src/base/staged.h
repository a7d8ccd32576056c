/* A large file that appears under its name whole, or not at all. */
#pragma once

#include "base/os/disk.h"
#include "sluice.h"

/* A zeroed one is closed. */
struct staged {
    const char *path;
    char *hidden; /* a name beside it, which the bytes have just before the path */
    bool named;   /* whether they have that name now */
    int fd;
    char alias[DISK_ALIAS_BYTES];
};

/* The file reads as `bytes` zeros, and takes no space yet. Call staged_close even after a failure. */
bool staged_open(struct staged *file, const char *path, uint64_t bytes, sl_error *error);

/* A path that opens what has been written so far. */
const char *staged_path(const struct staged *file);

/* Claims the space, where the file system can, so that a full disk shows before the work and not after. */
bool staged_reserve(const struct staged *file, uint64_t bytes, sl_error *error);

/* Any thread may call it. It leaves nothing in the page cache. */
bool staged_write(const struct staged *file, uint64_t offset, const void *bytes, uint64_t length,
                  sl_error *error);

/* Without `replace`, it fails if the path has been taken meanwhile. */
bool staged_commit(struct staged *file, bool replace, sl_error *error);

/* Discards whatever was not committed. */
void staged_close(struct staged *file);
