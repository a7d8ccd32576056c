/* Writing a file atomically: it appears under its path whole, or not at all.
 *
 * Where the file system allows it (O_TMPFILE), the file has no name while it is written, so a crash leaves
 * nothing behind. Committing links it to a temporary name, and renames that to the path. Elsewhere the file
 * has the temporary name from the start.
 *
 * A call that fails sets errno as well as the error, for callers that word their own message. */
#pragma once

#include "base/os/disk.h"
#include "sluice.h"

/* Zero is the default for each member. */
struct staged_options {
    unsigned mode; /* its permission bits are set exactly. Default: 0666 less the umask */
    /* The temporary name is the prefix, 16 random hex digits and the suffix. A caller that sweeps up after
     * crashes chooses a name that it will recognize. Default: ".sluice-" in the path's folder, and no suffix.
     */
    const char *temp_prefix, *temp_suffix;
    bool skip_sync;       /* no fsync, for a file that has a checksum or that the caller has synced */
    uint64_t modified_us; /* the modification time to set, in microseconds since 1970 */
};

/* A zeroed struct is closed. */
struct staged {
    const char *path; /* borrowed */
    struct staged_options options;
    char *temp_path;
    bool has_temp_path; /* the file is linked there now */
    int fd;
    char alias[DISK_ALIAS_BYTES];
};

/* Writes a small file in one call, and replaces any that is at the path. */
bool staged_save(const char *path, const void *bytes, size_t length, struct staged_options options,
                 sl_error *error);

/* Starts an empty file, to be written through staged_write or file->fd. Call staged_close even after a
 * failure. */
bool staged_create(struct staged *file, const char *path, struct staged_options options, sl_error *error);

/* Like staged_create with the default options, but the file starts as `bytes` zeros that take no space. */
bool staged_open(struct staged *file, const char *path, uint64_t bytes, sl_error *error);

/* A path that opens what has been written so far. */
const char *staged_path(const struct staged *file);

/* Allocates the space, where the file system can, so that a full disk shows before the work and not after. */
bool staged_reserve(const struct staged *file, uint64_t bytes, sl_error *error);

/* Any thread may call it. It leaves nothing in the page cache. */
bool staged_write(const struct staged *file, uint64_t offset, const void *bytes, uint64_t length,
                  sl_error *error);

/* Puts the file at its path. Without `replace`, it fails if the path exists. */
bool staged_commit(struct staged *file, bool replace, sl_error *error);

/* Discards the file unless it was committed. Preserves errno. */
void staged_close(struct staged *file);
