#include "base/temporary.h"

#include "base/file.h"
#include "base/path.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REMEDY "point XDG_CACHE_HOME at a disk with free space"

/* Whether what has just failed is worth another try. It keeps errno. */
static bool made_room(const struct temporary *file)
{
    int cause = errno;
    bool made = file->rival.give_way && file->rival.give_way(file->rival.context, cause);
    errno = cause;
    return made;
}

bool temporary_create(struct temporary *file, struct disk_rival rival, sl_error *error)
{
    static const char first_block[TEMPORARY_BLOCK];
    char *folder = path_user_cache(error);
    if (!folder || !path_make_private_folder(folder, REMEDY, error)) {
        free(folder);
        return false;
    }
    *file = (struct temporary){folder, .rival = rival};
    while ((file->fd = file_create_nameless(folder)) < 0)
        if (!made_room(file))
            return FAIL(error, SL_ERROR_IO, "cannot make a file in %s: %s; " REMEDY, folder, strerror(errno));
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
        if (!made_room(file))
            return FAIL(error, SL_ERROR_IO, "cannot write the temporary file in %s: %s; " REMEDY,
                        file->folder, strerror(errno));
    return true;
}

void temporary_empty(const struct temporary *file)
{
    /* If it fails, the space is only held for longer. */
    (void)!ftruncate(file->fd, TEMPORARY_BLOCK);
}
