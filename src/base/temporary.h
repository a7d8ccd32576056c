/* Temporary files, which only this process can reach. They have no name, so they vanish when they are closed,
 * however the process ends. They are never put in /tmp, which is often memory. Writes leave nothing in the
 * page cache. */
#pragma once

#include "base/os/disk.h"
#include "sluice.h"

/* Creates one in any folder. Returns a descriptor, or -1 and sets errno. */
int temporary_open(const char *folder);

/* Writes are aligned to this. A new file holds one such block, so that a reader can probe it. */
enum { TEMPORARY_BLOCK = 4096 };

/* A cache that may share the disk. `free_space` gets the errno of a failed write, and returns whether it has
 * freed any space. It may be NULL. */
struct disk_rival {
    bool (*free_space)(void *context, int cause);
    void *context;
};

/* A file in the user's cache folder, for data that does not fit in memory. A zeroed struct is closed. */
struct temporary {
    char *folder;
    int fd;
    struct disk_rival rival;
    char alias[DISK_ALIAS_BYTES]; /* a path that reopens the file */
};

/* Call temporary_close even after a failure. */
bool temporary_create(struct temporary *file, struct disk_rival rival, sl_error *error);
void temporary_close(struct temporary *file);

bool temporary_write(const struct temporary *file, uint64_t offset, const void *bytes, uint64_t length,
                     sl_error *error);

/* Frees all of the file's disk space but the first block. */
void temporary_empty(const struct temporary *file);
