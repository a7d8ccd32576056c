#include "base/sample_file.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/observer.h"
#include "base/path.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#define REMEDY "name a model, or set TMPDIR to a folder on the disk to measure"

enum { BLOCK_BYTES = 64 * KIB, FLUSH_BYTES = 4 * MIB };

static bool refuse(const char *folder, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot write a temporary file in %s: %s; " REMEDY, folder,
                strerror(errno));
}

/* Noise, so that neither a file system nor a drive can compress it. */
static bool append_noise(struct sample_file *file, uint64_t *state)
{
    uint64_t block[BLOCK_BYTES / sizeof(uint64_t)];
    for (uint64_t end = file->size + FLUSH_BYTES; file->size < end;) {
        for (size_t i = 0; i < COUNT_OF(block); i++) {
            *state = *state * 6364136223846793005U + 1442695040888963407U;
            block[i] = *state ^ *state >> 32;
        }
        ssize_t written = write(file->fd, block, sizeof block);
        if (written < 0 && errno != EINTR)
            return false;
        file->size += (uint64_t)MAX(written, 0);
    }
    if (fdatasync(file->fd) != 0)
        return false;
    posix_fadvise(file->fd, 0, 0, POSIX_FADV_DONTNEED);
    return true;
}

static bool fill(struct sample_file *file, const char *folder, uint64_t bytes, const sl_observer *observer,
                 sl_error *error)
{
    struct statfs system;
    if (fstatfs(file->fd, &system) == 0 && (system.f_type == TMPFS_MAGIC || system.f_type == RAMFS_MAGIC))
        return FAIL(error, SL_ERROR_IO, "%s is in memory and not on a disk; " REMEDY, folder);
    uint64_t state = 1;
    do {
        if (!observer_progress(observer, (sl_progress){.stage = SL_STAGE_MEASURE}, error))
            return false;
        if (!append_noise(file, &state))
            return refuse(folder, error);
    } while (file->size < bytes);
    return true;
}

bool sample_file_create(struct sample_file *file, uint64_t bytes, const sl_observer *observer,
                        sl_error *error)
{
    const char *folder = getenv("TMPDIR");
    if (!folder || !*folder)
        folder = "/var/tmp"; /* /tmp is often memory */
    char *name = path_join(folder, "sluice-XXXXXX", error);
    if (!name)
        return false;
    *file = (struct sample_file){.fd = mkostemp(name, O_CLOEXEC)};
    bool ok = file->fd >= 0 && unlink(name) == 0 ? fill(file, folder, bytes, observer, error)
                                                 : refuse(folder, error);
    free(name);
    snprintf(file->path, sizeof file->path, "/proc/self/fd/%d", file->fd);
    if (!ok && file->fd >= 0)
        close(file->fd);
    return ok;
}
