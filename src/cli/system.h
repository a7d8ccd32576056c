/* What the program, which does not see src/base, does differently on Linux and on macOS. */
#pragma once

#include <stdbool.h>

#define DESCRIPTORS "/proc/self/fd/"

/* The page cache counts against the budget. Call the first after opening a file, and the second after using
 * it. Written pages can be dropped only after system_sync. */
void system_cache_sparingly(int fd);
void system_drop_pages(int fd);

/* Pipes and devices have nothing to sync, which is no failure. */
bool system_sync(int fd);

/* A new file to write, with no name until its entry in DESCRIPTORS is linked to one. -1 if there can be none.
 */
int system_open_unnamed(const char *folder);

/* Whether it is a regular file on tmpfs or the like, whose pages cannot be dropped. */
bool system_file_is_in_memory(int fd);
