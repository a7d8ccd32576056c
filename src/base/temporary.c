#include "base/temporary.h"

#include "base/arith.h"
#include "base/path.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define REMEDY "point XDG_CACHE_HOME at a disk with free space"

/* The most that a buffered write holds in the page cache. */
enum { PIECE = 1 * MIB };

/* Whatever goes wrong in making it shows when it is looked at. */
static bool prepare_folder(const char *folder, sl_error *error)
{
    path_make_parents(folder, 0700);
    struct statfs system;
    if ((mkdir(folder, 0700) != 0 && errno != EEXIST) || statfs(folder, &system) != 0)
        return FAIL(error, SL_ERROR_IO, "cannot make %s: %s; " REMEDY, folder, strerror(errno));
    if (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC)
        return FAIL(error, SL_ERROR_IO, "%s is in memory, so a file there would break the budget; " REMEDY,
                    folder);
    return true;
}

bool temporary_create(struct temporary *file, sl_error *error)
{
    static const char first_block[TEMPORARY_BLOCK];
    char *folder = path_user_cache(error);
    char *path = folder && prepare_folder(folder, error) ? path_join(folder, "spill-XXXXXX", error) : NULL;
    int fd = path ? mkostemp(path, O_CLOEXEC) : -1;
    if (path && fd < 0)
        error_set(error, SL_ERROR_IO, "cannot make a file in %s: %s; " REMEDY, folder, strerror(errno));
    free(folder);
    if (fd < 0) {
        free(path);
        return false;
    }
    *file = (struct temporary){path, fd};
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
    if (temporary_write(file, 0, first_block, sizeof first_block, error))
        return true;
    unlink(path);
    temporary_close(file);
    return false;
}

void temporary_hide(struct temporary *file, bool write_directly)
{
    unlink(file->path);
    if (write_directly)
        fcntl(file->fd, F_SETFL, O_DIRECT);
}

void temporary_close(struct temporary *file)
{
    if (file->path)
        close(file->fd);
    free(file->path);
    *file = (struct temporary){0};
}

/* Only clean pages can be dropped. After a direct write there are none, and this costs nothing. */
static bool drop_pages(int fd, off_t offset, off_t length)
{
    unsigned all = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    if (sync_file_range(fd, offset, length, all) != 0 && (errno != ENOSYS || fdatasync(fd) != 0))
        return false;
    posix_fadvise(fd, offset, length, POSIX_FADV_DONTNEED);
    return true;
}

bool temporary_write(const struct temporary *file, uint64_t offset, const void *bytes, uint64_t length,
                     sl_error *error)
{
    for (uint64_t done = 0; done < length;) {
        off_t at = (off_t)(offset + done);
        ssize_t written = pwrite(file->fd, (const char *)bytes + done, MIN(length - done, PIECE), at);
        if (written < 0 && errno == EINTR)
            continue;
        if (written <= 0 || !drop_pages(file->fd, at, written))
            return FAIL(error, SL_ERROR_IO, "cannot write the temporary file %s: %s; " REMEDY, file->path,
                        strerror(written ? errno : ENOSPC));
        done += (uint64_t)written;
    }
    return true;
}

void temporary_empty(const struct temporary *file)
{
    /* If it fails, the space is only held for longer. */
    (void)!ftruncate(file->fd, TEMPORARY_BLOCK);
}
