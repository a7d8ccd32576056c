/* Calls on files that differ from system to system. linux/ and darwin/ each implement them. Those that can
 * fail set errno. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Direct reads and writes are aligned to this. */
enum { DISK_BLOCK = 4096 };

struct file_system {
    bool in_memory;
    bool may_cache; /* it accepts direct reads and may cache all the same */
    bool is_remote; /* reads go through a slow bridge, as to Windows drives under WSL */
};

struct file_system disk_file_system(int fd);

/* The page cache counts against the budget. A file stays out of it if it is given to disk_cache_sparingly
 * when it is opened, and to disk_drop_pages after each use: Linux needs both, and macOS only the first. */
void disk_cache_sparingly(int fd);

/* All that a read of the range may have cached. Written pages stay until they have reached the disk. A length
 * of 0 reaches to the end. */
void disk_drop_pages(int fd, uint64_t offset, uint64_t length);

/* Waits for written pages to reach the disk: some, so that they can be dropped, or all, to survive a crash.
 */
bool disk_write_back(int fd, uint64_t offset, uint64_t length);
bool disk_sync(int fd);

/* From now on, aligned reads and writes bypass the page cache. False where they would not. */
bool disk_go_direct(int fd);

/* Claims space for the file's first `bytes`. */
bool disk_reserve(int fd, uint64_t bytes);

/* A new file in the folder, with no name until its alias is linked to one. -1 where there are none such. */
int disk_open_unnamed(const char *folder);

/* A path that opens the same file for as long as `fd` is open. */
enum { DISK_ALIAS_BYTES = 32 };
void disk_alias(int fd, char path[DISK_ALIAS_BYTES]);

/* Fails with EEXIST if `to` is taken, and ENOTSUP if the file system cannot look and rename in one step. */
bool disk_rename_exclusively(const char *from, const char *to);
