#include "cli/system.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#ifdef __APPLE__

#include <string.h>
#include <sys/mount.h>

static bool is_in_memory(const struct statfs *system)
{
    return strcmp(system->f_fstypename, "tmpfs") == 0;
}

void system_cache_sparingly(int fd)
{
    fcntl(fd, F_NOCACHE, 1);
}

void system_drop_pages(int fd)
{
    (void)fd;
}

bool system_sync(int fd)
{
    return fsync(fd) == 0 || errno == EINVAL || errno == ENOTSUP;
}

int system_open_unnamed(const char *folder)
{
    (void)folder;
    return -1;
}

#else

#include <linux/magic.h>
#include <sys/vfs.h>

static bool is_in_memory(const struct statfs *system)
{
    return system->f_type == TMPFS_MAGIC || system->f_type == RAMFS_MAGIC;
}

void system_cache_sparingly(int fd)
{
    (void)fd;
}

void system_drop_pages(int fd)
{
    posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
}

bool system_sync(int fd)
{
    return fdatasync(fd) == 0 || errno == EINVAL;
}

int system_open_unnamed(const char *folder)
{
    return access(DESCRIPTORS, X_OK) == 0 ? open(folder, O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666) : -1;
}

#endif

bool system_file_is_in_memory(int fd)
{
    struct stat status;
    struct statfs system;
    return fstat(fd, &status) == 0 && S_ISREG(status.st_mode) && fstatfs(fd, &system) == 0 &&
           is_in_memory(&system);
}
