#include "base/temporary.h"

#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

int temporary_open(const char *folder)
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
    while ((file->fd = temporary_open(folder)) < 0)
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
