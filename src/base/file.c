#include "base/file.h"

#include "base/arith.h"
#include "base/os/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { CHUNK_BYTES = 1 * MIB, RENAME_MICROSECONDS = 20000 };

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
    disk_cache_sparingly(fd);
    *size = (uint64_t)status.st_size;
    return fd;
}

struct file_stamp file_stamp(int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0)
        return (struct file_stamp){0};
    return (struct file_stamp){(uint64_t)status.st_size, (uint64_t)status.st_mtim.tv_sec * 1000000000 +
                                                             (uint64_t)status.st_mtim.tv_nsec};
}

static uint64_t nanoseconds(struct timespec time)
{
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

struct file_watch file_watch(int fd, const char *path)
{
    struct stat file, named;
    if (fstat(fd, &file) != 0)
        return (struct file_watch){0};
    return (struct file_watch){(uint64_t)file.st_size, nanoseconds(file.st_mtim), nanoseconds(file.st_ctim),
                               file.st_nlink,
                               .moved = stat(path, &named) != 0 || named.st_ino != file.st_ino};
}

/* No program can put the change time back, but it also moves whenever the file gains or loses a name. */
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
    /* A rename that is under way has set the time, and may not have moved the name yet. */
    usleep(RENAME_MICROSECONDS);
    struct file_watch now = file_watch(fd, path);
    if (now.size != watch->size || now.modified != watch->modified ||
        (now.links == watch->links && !now.moved && !watch->moved))
        return FILE_CHANGED;
    *watch = now;
    return FILE_SAME;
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
        errno = ENOSPC; /* for a write of nothing */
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

bool file_replace(const char *path, char *pattern, const void *bytes, size_t length, unsigned mode)
{
    int fd = mkostemp(pattern, O_CLOEXEC);
    if (fd < 0)
        return false;
    fchmod(fd, mode);
    bool ok = file_write_at(fd, 0, bytes, length) && fsync(fd) == 0 && rename(pattern, path) == 0;
    int cause = errno;
    close(fd);
    if (!ok)
        unlink(pattern);
    errno = cause;
    return ok;
}

int file_create_nameless(const char *folder)
{
    char path[PATH_MAX];
    int fd = disk_open_unnamed(folder);
    if (fd < 0) {
        snprintf(path, sizeof path, "%s/sluice-XXXXXX", folder);
        fd = mkostemp(path, O_CLOEXEC);
        if (fd < 0)
            return -1;
        unlink(path);
    }
    fchmod(fd, 0600);
    disk_cache_sparingly(fd);
    return fd;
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
