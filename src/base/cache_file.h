/* A struct that is kept in the user's cache folder for later runs. It never leaves the machine, so it has the
 * machine's own layout. It only ever saves time, so one that cannot be read or written is no error. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct cache_file {
    const char *name; /* the file's is this, a dash and the key */
    char magic[8];
    uint32_t version, bytes;
    uint64_t key;
};

/* It also removes the stale files of this name, and with them any that a killed process left half written. */
void cache_file_save(struct cache_file spec, const void *contents);

/* Leaves the contents alone and returns false if the file is missing, damaged, stale or of another version.
 */
bool cache_file_load(struct cache_file spec, void *contents);
