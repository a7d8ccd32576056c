#include "base/file.h"

#include "base/arith.h"
#include "base/os/disk.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { CHUNK_BYTES = 1 * MIB, RENAME_MICROSECONDS = 20000 };

/* Reading and writing */

static void explain_open_failure(const char *path, int cause, sl_error *error)
{
    char target[256];
    ssize_t length = cause == ENOENT ? readlink(path, target, sizeof target) : -1;
    if (length > 0)
        error_set(error, SL_ERROR_NOT_FOUND,
                  "%s is a link to %.*s, which is missing; download the file again", path, (int)length,
                  target);
    else
        error_set(error, cause == ENOENT ? SL_ERROR_NOT_FOUND : SL_ERROR_IO,
                  "cannot open %s: %s; check the path and its permissions", path, strerror(cause));
}

int file_open(const char *path, uint64_t *size, sl_error *error)
{
    /* Without O_NONBLOCK, opening a named pipe would wait for ever. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        explain_open_failure(path, errno, error);
        return -1;
    }
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode) || fcntl(fd, F_SETFL, 0) != 0) {
        error_set(error, SL_ERROR_IO, "%s is not a regular file; check the path", path);
        close(fd);
        return -1;
    }
    disk_limit_caching(fd);
    *size = (uint64_t)status.st_size;
    return fd;
}

static bool same_inode(const struct stat *a, const struct stat *b)
{
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

struct direct_file file_open_direct(const char *path, int fd)
{
    struct file_system system = disk_file_system(fd);
    struct direct_file file = {open(path, O_RDONLY | O_CLOEXEC), system.may_cache, system.is_remote};
    if (file.fd < 0)
        return file;
    /* If reads go through the page cache after all, they must not read ahead. */
    disk_limit_caching(file.fd);
    struct stat old, reopened;
    alignas(DISK_BLOCK) char probe[DISK_BLOCK];
    if (fstat(fd, &old) != 0 || fstat(file.fd, &reopened) != 0 || !same_inode(&old, &reopened) ||
        !disk_enable_direct_io(file.fd) || pread(file.fd, probe, sizeof probe, 0) <= 0) {
        close(file.fd);
        file.fd = -1;
    }
    return file;
}

bool file_read_at(int fd, const char *path, uint64_t offset, void *out, size_t length, sl_error *error)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = pread(fd, (char *)out + done, MIN(length - done, CHUNK_BYTES), (off_t)(offset + done));
        if (got < 0 && errno == EINTR)
            continue;
        if (got < 0)
            return FAIL(error, SL_ERROR_IO, "cannot read %s: %s; check the disk", path, strerror(errno));
        if (got == 0)
            return FAIL(error, SL_ERROR_IO, "%s ends early, at byte %" PRIu64 "; download it again", path,
                        offset + done);
        disk_drop_pages(fd, offset + done, (size_t)got);
        done += (size_t)got;
    }
    return true;
}

/* Only clean pages can be dropped. After a direct write there are none, and this costs nothing. */
static bool write_back(int fd, uint64_t offset, size_t length)
{
    if (!disk_write_back(fd, offset, length))
        return false;
    disk_drop_pages(fd, offset, length);
    return true;
}

bool file_write_at(int fd, uint64_t offset, const void *bytes, uint64_t length)
{
    for (uint64_t done = 0; done < length;) {
        errno = ENOSPC; /* reported if pwrite returns 0 */
        ssize_t written =
            pwrite(fd, (const char *)bytes + done, MIN(length - done, CHUNK_BYTES), (off_t)(offset + done));
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0 || !write_back(fd, offset + done, (size_t)written))
            return false;
        done += (uint64_t)written;
    }
    return true;
}

bool file_read(const char *path, uint64_t limit, struct string *out, sl_error *error)
{
    uint64_t size;
    int fd = file_open(path, &size, error);
    if (fd < 0)
        return false;
    bool ok = size <= limit || FAIL(error, SL_ERROR_FORMAT,
                                    "%s has %" PRIu64 " bytes, over the limit of %" PRIu64
                                    " for such a file; check that it is the right one",
                                    path, size, limit);
    ok = ok && ARRAY_RESERVE(out, size + 1, error) &&
         file_read_at(fd, path, 0, out->items + out->count, size, error);
    if (ok) {
        out->count += size;
        out->items[out->count] = '\0';
    }
    close(fd);
    return ok;
}

struct disk_space file_disk_space(int fd)
{
    struct statvfs disk;
    if (fstatvfs(fd, &disk) != 0 || !disk.f_blocks)
        return (struct disk_space){INT64_MAX, INT64_MAX};
    return (struct disk_space){(uint64_t)disk.f_blocks * disk.f_frsize,
                               (uint64_t)disk.f_bavail * disk.f_frsize};
}

bool file_exists(const char *path)
{
    return access(path, F_OK) == 0;
}

bool file_is_folder(const char *path)
{
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

/* Detecting changes */

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

struct file_stamp file_stamp(int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0)
        return (struct file_stamp){0};
    return (struct file_stamp){(uint64_t)status.st_size, nanoseconds(status.st_mtim)};
}

struct file_watch file_watch(int fd, const char *path)
{
    struct stat file, named;
    if (fstat(fd, &file) != 0)
        return (struct file_watch){0};
    return (struct file_watch){.size = (uint64_t)file.st_size,
                               .modified = nanoseconds(file.st_mtim),
                               .changed = nanoseconds(file.st_ctim),
                               .links = file.st_nlink,
                               .moved = stat(path, &named) != 0 || named.st_ino != file.st_ino};
}

/* No program can restore ctime, so it reveals every write. But link, unlink and rename advance it too. */
enum file_change file_watch_check(struct file_watch *watch, int fd, const char *path)
{
    struct stat file;
    if (fstat(fd, &file) != 0)
        return FILE_CHANGED;
    if ((uint64_t)file.st_size < watch->size)
        return FILE_SHORTER;
    if ((uint64_t)file.st_size != watch->size || nanoseconds(file.st_mtim) != watch->modified)
        return FILE_CHANGED;
    if (nanoseconds(file.st_ctim) == watch->changed)
        return FILE_SAME;
    /* A rename in progress has set ctime, but may not have moved the name yet. */
    usleep(RENAME_MICROSECONDS);
    struct file_watch now = file_watch(fd, path);
    if (now.size != watch->size || now.modified != watch->modified ||
        (now.links == watch->links && !now.moved && !watch->moved))
        return FILE_CHANGED;
    *watch = now;
    return FILE_SAME;
}

/* Sets of names */

/* Returns whether the set has the name. *position is its index, or the index at which to insert it. */
static bool names_search(const struct names *names, const char *name, size_t *position)
{
    size_t low = 0, high = names->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (strcmp(names->items[middle], name) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    *position = low;
    return low < names->count && strcmp(names->items[low], name) == 0;
}

bool names_add(struct names *names, const char *name, sl_error *error)
{
    size_t at;
    if (names_search(names, name, &at))
        return true;
    if (!ARRAY_RESERVE(names, 1, error))
        return false;
    char *copy = string_format(error, "%s", name);
    if (!copy)
        return false;
    memmove(names->items + at + 1, names->items + at, (names->count - at) * sizeof *names->items);
    names->items[at] = copy;
    names->count++;
    return true;
}

bool names_contain(const struct names *names, const char *name)
{
    size_t at;
    return names_search(names, name, &at);
}

void names_free(struct names *names)
{
    for (size_t i = 0; i < names->count; i++)
        free(names->items[i]);
    free(names->items);
    *names = (struct names){0};
}

struct names_summary names_summarize(const struct names *names)
{
    enum { LONGEST_NAME = 160, LONGEST_TAIL = 32 };
    struct names_summary summary = {""};
    size_t used = 0, i = 0;
    for (; i < names->count && used + 2 + LONGEST_NAME + LONGEST_TAIL < sizeof summary.text; i++)
        used += snprintf(summary.text + used, sizeof summary.text - used, "%s%.*s", i ? ", " : "",
                         LONGEST_NAME, names->items[i]);
    if (i < names->count)
        snprintf(summary.text + used, sizeof summary.text - used, " and %zu more", names->count - i);
    return summary;
}

/* Paths */

bool path_list(const char *folder, struct names *out, sl_error *error)
{
    DIR *entries = opendir(folder);
    if (!entries)
        return FAIL(error, errno == ENOENT ? SL_ERROR_NOT_FOUND : SL_ERROR_IO,
                    "cannot list %s: %s; check the path and its permissions", folder, strerror(errno));
    bool ok = true;
    for (struct dirent *entry; ok && (entry = readdir(entries));)
        ok = entry->d_name[0] == '.' || names_add(out, entry->d_name, error);
    closedir(entries);
    return ok;
}

struct path_text path_format(const char *format, ...)
{
    struct path_text path;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path.text, sizeof path.text, format, arguments);
    va_end(arguments);
    return path;
}

struct path_text path_join(const char *folder, const char *name)
{
    return path_format("%s%s%s", folder, path_ends_with(folder, "/") ? "" : "/", name);
}

struct path_text path_parent(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? path_format("%.*s", slash == path ? 1 : (int)(slash - path), path) : path_format(".");
}

bool path_user_folder(enum user_folder which, struct path_text *folder, sl_error *error)
{
    const char *variable = which == USER_CACHE ? "XDG_CACHE_HOME" : "XDG_STATE_HOME";
    const char *base = getenv(variable), *home = getenv("HOME");
    /* A relative path would scatter the typed history over the user's working folders. */
    if (base && *base && (which == USER_CACHE || *base == '/'))
        *folder = path_join(base, "sluice");
    else if (home && *home)
        *folder = path_join(home, which == USER_CACHE ? ".cache/sluice" : ".local/state/sluice");
    else
        return FAIL(error, SL_ERROR_ARGUMENT, "there is no home folder; set HOME or %s", variable);
    return true;
}

int path_make_parents(const char *path, unsigned mode)
{
    int cause = 0;
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        if (mkdir(path_format("%.*s", (int)(slash - path), path).text, mode) == 0 || errno == EEXIST)
            cause = 0;
        else if (!cause)
            cause = errno;
    }
    return cause;
}

bool path_make_private_folder(const char *folder, const char *remedy, sl_error *error)
{
    path_make_parents(folder, 0700);
    int fd =
        mkdir(folder, 0700) == 0 || errno == EEXIST ? open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC) : -1;
    if (fd < 0)
        return FAIL(error, SL_ERROR_IO, "cannot make %s: %s; %s", folder, strerror(errno), remedy);
    bool in_memory = disk_file_system(fd).in_memory;
    close(fd);
    if (in_memory)
        return FAIL(error, SL_ERROR_IO, "%s is in memory, so a file there would break the budget; %s", folder,
                    remedy);
    return true;
}

const char *path_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool path_ends_with(const char *path, const char *suffix)
{
    size_t length = strlen(path), suffix_length = strlen(suffix);
    return length >= suffix_length && strcasecmp(path + length - suffix_length, suffix) == 0;
}

bool path_is_same_file(const char *path, const char *other)
{
    struct stat a, b;
    return stat(path, &a) == 0 && stat(other, &b) == 0 && same_inode(&a, &b);
}

bool path_is_descriptor(const char *path, int fd)
{
    struct stat a, b;
    return stat(path, &a) == 0 && fstat(fd, &b) == 0 && same_inode(&a, &b);
}

bool path_is_in(const char *folder, const char *name)
{
    struct stat status;
    return lstat(path_join(folder, name).text, &status) == 0;
}

bool path_stays_inside(const char *name, size_t length)
{
    size_t start = 0;
    for (size_t at = 0; at <= length; at++) {
        if (at < length && ((unsigned char)name[at] < ' ' || name[at] == '\\'))
            return false;
        if (at < length && name[at] != '/')
            continue;
        /* A component may not be "", "." or "..". */
        if (at - start <= 2 && memcmp(name + start, "..", at - start) == 0)
            return false;
        start = at + 1;
    }
    return length < PATH_MAX;
}
