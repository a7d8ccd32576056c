/* Files, paths and folder listings. These calls serve headers, small files and caches; weights are read
 * through store/io/reader.h.
 *
 * The page cache counts against the budget, so the reads and writes here leave nothing in it. */
#pragma once

#include "base/array.h"

#include <limits.h>

/* Reading and writing */

/* Opens a regular file for reading. Returns its descriptor, or -1. */
int file_open(const char *path, uint64_t *size, sl_error *error);

struct direct_file {
    int fd;         /* -1 where direct I/O does not work */
    bool may_cache; /* the file system accepts direct reads, but may cache them anyway */
    bool is_remote; /* reads cross a slow bridge, as to a Windows drive under WSL */
};

/* Reopens `path` for direct I/O, if it is still the file behind `fd`, and tests that with a real read. */
struct direct_file file_open_direct(const char *path, int fd);

/* Reads exactly `length` bytes. The path is for messages. */
bool file_read_at(int fd, const char *path, uint64_t offset, void *out, size_t length, sl_error *error);

/* Writes through to the disk. Sets errno on failure. */
bool file_write_at(int fd, uint64_t offset, const void *bytes, uint64_t length);

/* Appends a whole file of at most `limit` bytes to `out`. A missing file is SL_ERROR_NOT_FOUND. */
bool file_read(const char *path, uint64_t limit, struct string *out, sl_error *error);

/* The size of the disk that holds a file or folder, and how much an ordinary user can still write to it. A
 * disk that does not report its size counts as unlimited. */
struct disk_space {
    uint64_t total, free;
};
struct disk_space file_disk_space(int fd);

bool file_exists(const char *path);
bool file_is_folder(const char *path);

/* Detecting changes. The kernel updates a file's times before its bytes. So if no change shows after a read,
 * the read returned the old contents. */

/* A file's size and modification time, or zeros if they are unknown. */
struct file_stamp {
    uint64_t size, nanoseconds;
};
struct file_stamp file_stamp(int fd);

/* A watch also detects a write after which the size and modification time were restored, as by cp -p.
 * Renaming, linking or removing the file does not count as a change, but touch and chmod do. */
struct file_watch {
    uint64_t size, modified, changed, links;
    bool moved; /* the path no longer leads to this file */
};
enum file_change { FILE_SAME, FILE_SHORTER, FILE_CHANGED };
struct file_watch file_watch(int fd, const char *path);
enum file_change file_watch_check(struct file_watch *watch, int fd, const char *path);

/* Sets of names */

/* A set of strings in strcmp order, which owns its copies of them. A zeroed set is empty. */
struct names ARRAY_OF(char *);

bool names_add(struct names *names, const char *name, sl_error *error);
bool names_contain(const struct names *names, const char *name);
void names_free(struct names *names);

/* "a, b, c and 4 more", short enough to leave room for the rest of a message. */
struct names_summary {
    char text[480];
};
struct names_summary names_summarize(const struct names *names);

/* Paths */

/* Adds the entries of a folder to `out`, except the hidden ones. */
bool path_list(const char *folder, struct names *out, sl_error *error);

/* A path is returned by value, so that building one cannot fail and leaves nothing to free. One that is too
 * long is cut to PATH_MAX bytes. That is still one more than the system takes, so every use of it fails with
 * ENAMETOOLONG, and it never names another file. */
struct path_text {
    char text[PATH_MAX + 1];
};

__attribute__((format(printf, 1, 2))) struct path_text path_format(const char *format, ...);
struct path_text path_join(const char *folder, const char *name);
struct path_text path_parent(const char *path); /* "." for a bare name */

enum user_folder { USER_CACHE, USER_STATE };

/* Finds Sluice's folder under that XDG base directory. The folder may not exist yet. */
bool path_user_folder(enum user_folder which, struct path_text *folder, sl_error *error);

/* Creates the folders that lead to a file. Returns 0, or the errno of the first that could not be created.
 * Most callers ignore that, since creating the file will fail too. */
int path_make_parents(const char *path, unsigned mode);

/* Creates a folder with mode 0700, unless it exists. Fails if the folder is in memory, as on tmpfs. */
bool path_make_private_folder(const char *folder, const char *remedy, sl_error *error);

/* The part after the last slash. */
const char *path_name(const char *path);

/* Ignores letter case. */
bool path_ends_with(const char *path, const char *suffix);

/* Whether two paths, or a path and a descriptor, lead to the same file or folder. */
bool path_is_same_file(const char *path, const char *other);
bool path_is_descriptor(const char *path, int fd);

/* Whether a folder has an entry of this name, even a dangling link. */
bool path_is_in(const char *folder, const char *name);

/* Whether a name from an untrusted source stays below the folder that it is joined to. */
bool path_stays_inside(const char *name, size_t length);
