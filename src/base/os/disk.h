/* Calls on files that differ from system to system. linux/ and darwin/ each implement them. Those that can
 * fail set errno. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Direct reads and writes are aligned to this. */
enum { DISK_BLOCK = 4096 };

struct file_system {
    bool in_memory;
    bool may_cache; /* it accepts direct reads, but may cache them anyway */
    bool is_remote; /* reads cross a slow bridge, as to a Windows drive under WSL */
};

struct file_system disk_file_system(int fd);

/* The page cache counts against the budget. A file stays out of it if it is given to disk_limit_caching
 * when it is opened, and to disk_drop_pages after each use: Linux needs both, and macOS only the first. */
void disk_limit_caching(int fd);

/* Drops every page that a read of the range may have cached, except dirty ones. A length of 0 means to the
 * end. */
void disk_drop_pages(int fd, uint64_t offset, uint64_t length);

/* disk_write_back cleans a range of pages, so that they can be dropped. disk_sync makes the whole file
 * durable. */
bool disk_write_back(int fd, uint64_t offset, uint64_t length);
bool disk_sync(int fd);

/* Turns on direct I/O: aligned reads and writes then bypass the page cache. Returns false where they would
 * not. */
bool disk_enable_direct_io(int fd);

/* Allocates disk space for the file's first `bytes`. */
bool disk_reserve(int fd, uint64_t bytes);

/* Creates a file in the folder that has no name until its alias is linked (O_TMPFILE). Returns -1 if
 * unsupported. */
int disk_open_unnamed(const char *folder);

/* An alias is a path, such as /proc/self/fd/3, that opens the same file for as long as `fd` is open. */
enum { DISK_ALIAS_BYTES = 32 };
void disk_alias(int fd, char path[DISK_ALIAS_BYTES]);

/* Fails with EEXIST if `to` exists, and ENOTSUP if the file system cannot check and rename in one step. */
bool disk_rename_exclusively(const char *from, const char *to);
