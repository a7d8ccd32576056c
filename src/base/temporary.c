#include "base/temporary.h"

#include "base/file.h"
#include "base/path.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REMEDY "point XDG_CACHE_HOME at a disk with free space"

bool temporary_create(struct temporary *file, sl_error *error)
{
    static const char first_block[TEMPORARY_BLOCK];
    char *folder = path_user_cache(error);
    char *path = folder && path_make_private_folder(folder, REMEDY, error)
                     ? path_join(folder, "spill-XXXXXX", error)
                     : NULL;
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

bool temporary_write(const struct temporary *file, uint64_t offset, const void *bytes, uint64_t length,
                     sl_error *error)
{
    return file_write_at(file->fd, offset, bytes, length) ||
           FAIL(error, SL_ERROR_IO, "cannot write the temporary file %s: %s; " REMEDY, file->path,
                strerror(errno));
}

void temporary_empty(const struct temporary *file)
{
    /* If it fails, the space is only held for longer. */
    (void)!ftruncate(file->fd, TEMPORARY_BLOCK);
}
