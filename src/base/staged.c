#include "base/staged.h"

#include "base/file.h"
#include "base/ledger.h"
#include "base/os/os.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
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

static char *make_temp_path(const char *path, struct staged_options options, sl_error *error)
{
    if (options.temp_prefix)
        return string_format(error, "%s%016" PRIx64 "%s", options.temp_prefix, os_random(),
                             options.temp_suffix ? options.temp_suffix : "");
    return string_format(error, "%.*s.sluice-%016" PRIx64, (int)(path_name(path) - path), path, os_random());
}

bool staged_create(struct staged *file, const char *path, struct staged_options options, sl_error *error)
{
    *file = (struct staged){path, options, make_temp_path(path, options, error), .fd = -1};
    if (!file->temp_path)
        return false;
    file->fd = disk_open_unnamed(path_parent(file->temp_path).text);
    mode_t mode = options.mode ? options.mode & 0777 : 0666;
    if (file->fd < 0) {
        file->fd = open(file->temp_path, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, mode);
        if (file->fd < 0)
            return fail(file, error);
        file->has_temp_path = true;
    }
    /* A failure is ignored, since some file systems have no permissions. */
    if (options.mode)
        fchmod(file->fd, mode);
    disk_limit_caching(file->fd);
    disk_alias(file->fd, file->alias);
    return true;
}

bool staged_open(struct staged *file, const char *path, uint64_t bytes, sl_error *error)
{
    return staged_create(file, path, (struct staged_options){0}, error) &&
           (ftruncate(file->fd, (off_t)bytes) == 0 || fail_for_room(file, bytes, error));
}

const char *staged_path(const struct staged *file)
{
    return file->has_temp_path ? file->temp_path : file->alias;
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

static bool set_modified(int fd, uint64_t microseconds)
{
    struct timespec time = {(time_t)(microseconds / 1000000), (long)(microseconds % 1000000 * 1000)};
    return futimens(fd, (struct timespec[]){time, time}) == 0;
}

bool staged_commit(struct staged *file, bool replace, sl_error *error)
{
    if (file->options.modified_us && !set_modified(file->fd, file->options.modified_us))
        return fail(file, error);
    if (!file->options.skip_sync && fsync(file->fd) != 0)
        return fail(file, error);
    if (!file->has_temp_path &&
        linkat(AT_FDCWD, file->alias, AT_FDCWD, file->temp_path, AT_SYMLINK_FOLLOW) != 0)
        return fail(file, error);
    bool renamed =
        replace ? rename(file->temp_path, file->path) == 0 : rename_if_free(file->temp_path, file->path);
    file->has_temp_path = !renamed;
    return renamed || fail(file, error);
}

void staged_close(struct staged *file)
{
    int saved_errno = errno;
    if (file->path && file->fd >= 0)
        close(file->fd);
    if (file->has_temp_path)
        unlink(file->temp_path);
    free(file->temp_path);
    *file = (struct staged){0};
    errno = saved_errno;
}

bool staged_save(const char *path, const void *bytes, size_t length, struct staged_options options,
                 sl_error *error)
{
    struct staged file;
    bool ok = staged_create(&file, path, options, error) && staged_write(&file, 0, bytes, length, error) &&
              staged_commit(&file, true, error);
    staged_close(&file);
    return ok;
}
