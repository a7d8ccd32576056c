/* A struct that is saved, with a checksum, in the user's cache folder for later runs. The file never leaves
 * the machine, so it has the machine's own layout. It only saves time, so failing to read or write it is no
 * error. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct cache_file {
    const char *name; /* the file is called NAME-KEY */
    char magic[8];
    uint32_t version, bytes;
    uint64_t key;
};

/* Also removes the NAME-* files that are over 30 days old, including any that a killed process left behind.
 */
void cache_file_save(struct cache_file spec, const void *contents);

/* Returns false, with the contents untouched, if the file is missing, damaged, stale or of another version.
 */
bool cache_file_load(struct cache_file spec, void *contents);
