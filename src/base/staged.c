#include "base/staged.h"

#include "base/file.h"
#include "base/ledger.h"
#include "base/os/os.h"
#include "base/path.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool fail(const struct staged *file, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot write %s: %s; choose another path", file->path, strerror(errno));
}

static bool fail_for_room(const struct staged *file, uint64_t bytes, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot write the %s of %s: %s; make room or choose another disk",
                size_text(bytes).text, file->path, strerror(errno));
}

/* A file with no name vanishes however the program ends. Not every file system can make one. */
static bool create(struct staged *file, const char *folder)
{
    file->fd = disk_open_unnamed(folder);
    if (file->fd < 0) {
        file->fd = open(file->hidden, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0666);
        file->named = file->fd >= 0;
    }
    if (file->fd < 0)
        return false;
    disk_cache_sparingly(file->fd);
    disk_alias(file->fd, file->alias);
    return true;
}

bool staged_open(struct staged *file, const char *path, uint64_t bytes, sl_error *error)
{
    *file = (struct staged){path, .fd = -1};
    char *folder = path_parent(path, error);
    file->hidden = folder ? string_format(error, "%s/.sluice-%016" PRIx64, folder, os_random()) : NULL;
    bool ok = file->hidden && (create(file, folder) || fail(file, error)) &&
              (ftruncate(file->fd, (off_t)bytes) == 0 || fail_for_room(file, bytes, error));
    free(folder);
    return ok;
}

const char *staged_path(const struct staged *file)
{
    return file->named ? file->hidden : file->alias;
}

bool staged_reserve(const struct staged *file, uint64_t bytes, sl_error *error)
{
    return disk_reserve(file->fd, bytes) || (errno != ENOSPC && errno != EDQUOT) ||
           fail_for_room(file, bytes, error);
}

bool staged_write(const struct staged *file, uint64_t offset, const void *bytes, uint64_t length,
                  sl_error *error)
{
    return file_write_at(file->fd, offset, bytes, length) || fail(file, error);
}

static bool rename_if_free(const char *from, const char *to)
{
    if (disk_rename_exclusively(from, to))
        return true;
    if (errno != ENOTSUP)
        return false;
    bool taken = file_exists(to);
    errno = EEXIST;
    return !taken && rename(from, to) == 0;
}

bool staged_commit(struct staged *file, bool replace, sl_error *error)
{
    if (fsync(file->fd) != 0)
        return fail(file, error);
    file->named =
        file->named || linkat(AT_FDCWD, file->alias, AT_FDCWD, file->hidden, AT_SYMLINK_FOLLOW) == 0;
    if (!file->named ||
        !(replace ? rename(file->hidden, file->path) == 0 : rename_if_free(file->hidden, file->path)))
        return fail(file, error);
    file->named = false;
    return true;
}

void staged_close(struct staged *file)
{
    if (file->path && file->fd >= 0)
        close(file->fd);
    if (file->named)
        unlink(file->hidden);
    free(file->hidden);
    *file = (struct staged){0};
}
