/* A file for this process alone, on the disk that holds the user's cache folder. /tmp would not do: it is
 * often memory. Writes leave nothing in the page cache, which counts against the budget. */
#pragma once

#include "base/os/disk.h"
#include "sluice.h"

/* Writes are aligned to this. The file starts with one such block, so that a reader has something to try. */
enum { TEMPORARY_BLOCK = 4096 };

/* A cache that may be on the same disk. It is told the errno of a failed write, and returns whether it has
 * given space back. A zeroed one is none. */
struct disk_rival {
    bool (*give_way)(void *context, int cause);
    void *context;
};

/* A zeroed one is closed. */
struct temporary {
    char *folder;
    int fd;
    struct disk_rival rival;
    char alias[DISK_ALIAS_BYTES]; /* opens it again, for it has no name */
};

/* Call temporary_close even after a failure. */
bool temporary_create(struct temporary *file, struct disk_rival rival, sl_error *error);
void temporary_close(struct temporary *file);

bool temporary_write(const struct temporary *file, uint64_t offset, const void *bytes, uint64_t length,
                     sl_error *error);

/* Gives back all the disk space but the first block. */
void temporary_empty(const struct temporary *file);
