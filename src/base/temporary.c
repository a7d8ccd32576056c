#include "base/temporary.h"

#include "base/arith.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Returns a descriptor, or -1 and sets errno. */
static int create_nameless(const char *folder)
{
    int fd = disk_open_unnamed(folder);
    if (fd < 0) {
        struct path_text path = path_join(folder, "sluice-XXXXXX");
        fd = mkostemp(path.text, O_CLOEXEC);
        if (fd < 0)
            return -1;
        unlink(path.text);
    }
    fchmod(fd, 0600);
    disk_limit_caching(fd);
    return fd;
}

/* Files in the cache folder */

#define CACHE_REMEDY "point XDG_CACHE_HOME at a disk with free space"

/* Whether the call that has just failed is worth retrying. Preserves errno. */
static bool rival_freed_space(const struct temporary *file)
{
    int cause = errno;
    bool made = file->rival.free_space && file->rival.free_space(file->rival.context, cause);
    errno = cause;
    return made;
}

bool temporary_create(struct temporary *file, struct disk_rival rival, sl_error *error)
{
    static const char first_block[TEMPORARY_BLOCK];
    struct path_text caches;
    if (!path_user_folder(USER_CACHE, &caches, error) ||
        !path_make_private_folder(caches.text, CACHE_REMEDY, error))
        return false;
    char *folder = string_format(error, "%s", caches.text);
    if (!folder)
        return false;
    *file = (struct temporary){folder, .rival = rival};
    while ((file->fd = create_nameless(folder)) < 0)
        if (!rival_freed_space(file))
            return FAIL(error, SL_ERROR_IO, "cannot make a file in %s: %s; " CACHE_REMEDY, folder,
                        strerror(errno));
    disk_alias(file->fd, file->alias);
    return temporary_write(file, 0, first_block, sizeof first_block, error);
}

void temporary_close(struct temporary *file)
{
    if (file->folder && file->fd >= 0)
        close(file->fd);
    free(file->folder);
    *file = (struct temporary){0};
}

bool temporary_write(const struct temporary *file, uint64_t offset, const void *bytes, uint64_t length,
                     sl_error *error)
{
    while (!file_write_at(file->fd, offset, bytes, length))
        if (!rival_freed_space(file))
            return FAIL(error, SL_ERROR_IO, "cannot write the temporary file in %s: %s; " CACHE_REMEDY,
                        file->folder, strerror(errno));
    return true;
}

void temporary_empty(const struct temporary *file)
{
    /* A failure only means that the space is held until the file closes. */
    (void)!ftruncate(file->fd, TEMPORARY_BLOCK);
}

/* Files for timing a disk */

#define SAMPLE_REMEDY "name a model, or set TMPDIR to a folder on the disk to measure"

enum { BLOCK_BYTES = 64 * KIB, FLUSH_BYTES = 4 * MIB };

static bool fail_sample(const char *folder, sl_error *error)
{
    return FAIL(error, SL_ERROR_IO, "cannot write a temporary file in %s: %s; " SAMPLE_REMEDY, folder,
                strerror(errno));
}

/* The bytes are random, so that neither a file system nor a drive can compress them. */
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

static bool fill_sample(struct sample_file *file, const char *folder, uint64_t bytes,
                        const sl_observer *observer, sl_error *error)
{
    if (disk_file_system(file->fd).in_memory)
        return FAIL(error, SL_ERROR_IO, "%s is in memory and not on a disk; " SAMPLE_REMEDY, folder);
    uint64_t state = 1;
    do {
        if (!observer_progress(observer, (sl_progress){.stage = SL_STAGE_MEASURE}, error))
            return false;
        if (!append_noise(file, &state))
            return fail_sample(folder, error);
    } while (file->size < bytes);
    return true;
}

bool sample_file_create(struct sample_file *file, uint64_t bytes, const sl_observer *observer,
                        sl_error *error)
{
    const char *folder = getenv("TMPDIR");
    if (!folder || !*folder)
        folder = "/var/tmp";
    *file = (struct sample_file){.fd = create_nameless(folder)};
    bool ok = file->fd >= 0 ? fill_sample(file, folder, bytes, observer, error) : fail_sample(folder, error);
    disk_alias(file->fd, file->path);
    if (!ok && file->fd >= 0)
        close(file->fd);
    return ok;
}
