/* macOS cannot drop a file's pages. Instead F_NOCACHE keeps them from being cached, at any alignment. */
#include "base/os/disk.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <unistd.h>

struct file_system disk_file_system(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system) != 0)
        return (struct file_system){0};
    return (struct file_system){.in_memory = strcmp(system.f_fstypename, "tmpfs") == 0,
                                .may_cache = !(system.f_flags & MNT_LOCAL)};
}

void disk_limit_caching(int fd)
{
    disk_enable_direct_io(fd);
}

void disk_drop_pages(int fd, uint64_t offset, uint64_t length)
{
    (void)fd, (void)offset, (void)length;
}

bool disk_write_back(int fd, uint64_t offset, uint64_t length)
{
    (void)fd, (void)offset, (void)length;
    return true;
}

bool disk_sync(int fd)
{
    return fsync(fd) == 0;
}

bool disk_enable_direct_io(int fd)
{
    fcntl(fd, F_RDAHEAD, 0);
    return fcntl(fd, F_NOCACHE, 1) != -1;
}

bool disk_reserve(int fd, uint64_t bytes)
{
    fstore_t wanted = {.fst_flags = F_ALLOCATEALL, .fst_posmode = F_PEOFPOSMODE, .fst_length = (off_t)bytes};
    return fcntl(fd, F_PREALLOCATE, &wanted) != -1;
}

int disk_open_unnamed(const char *folder)
{
    (void)folder;
    errno = ENOTSUP;
    return -1;
}

void disk_alias(int fd, char path[DISK_ALIAS_BYTES])
{
    snprintf(path, DISK_ALIAS_BYTES, "/dev/fd/%d", fd);
}

bool disk_rename_exclusively(const char *from, const char *to)
{
    return renamex_np(from, to, RENAME_EXCL) == 0;
}
