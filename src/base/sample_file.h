/* A temporary file of noise, for timing a disk. It has no name, so it goes when it is closed, however the
 * process ends. */
#pragma once

#include "base/os/disk.h"
#include "sluice.h"

struct sample_file {
    int fd;
    char path[DISK_ALIAS_BYTES]; /* opens the file again while `fd` is open */
    uint64_t size;
};

/* Writes about `bytes` under TMPDIR, or else /var/tmp, and leaves none of them in the page cache. On success
 * the caller closes file->fd. */
bool sample_file_create(struct sample_file *file, uint64_t bytes, const sl_observer *observer,
                        sl_error *error);
