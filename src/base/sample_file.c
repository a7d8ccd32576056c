#include "base/sample_file.h"

#include "base/arith.h"
#include "base/file.h"
#include "base/observer.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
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
    if (!disk_sync(file->fd))
        return false;
    disk_drop_pages(file->fd, 0, 0);
    return true;
}

static bool fill(struct sample_file *file, const char *folder, uint64_t bytes, const sl_observer *observer,
                 sl_error *error)
{
    if (disk_file_system(file->fd).in_memory)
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
    *file = (struct sample_file){.fd = file_create_nameless(folder)};
    bool ok = file->fd >= 0 ? fill(file, folder, bytes, observer, error) : refuse(folder, error);
    disk_alias(file->fd, file->path);
    if (!ok && file->fd >= 0)
        close(file->fd);
    return ok;
}
