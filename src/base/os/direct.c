#include "base/os/direct.h"

#include "base/os/disk.h"

#include <fcntl.h>
#include <stdalign.h>
#include <sys/stat.h>
#include <unistd.h>

static bool same_file(int a, int b)
{
    struct stat first, second;
    return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

struct direct_file direct_open(const char *path, int fd)
{
    struct file_system system = disk_file_system(fd);
    struct direct_file file = {open(path, O_RDONLY | O_CLOEXEC), system.may_cache, system.is_remote};
    alignas(DISK_BLOCK) char probe[DISK_BLOCK];
    /* A read that goes through the page cache after all must not read ahead. */
    if (file.fd >= 0)
        disk_cache_sparingly(file.fd);
    if (file.fd >= 0 &&
        !(same_file(file.fd, fd) && disk_go_direct(file.fd) && pread(file.fd, probe, sizeof probe, 0) > 0)) {
        close(file.fd);
        file.fd = -1;
    }
    return file;
}
