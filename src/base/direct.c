#include "base/direct.h"

#include <fcntl.h>
#include <stdalign.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum { BLOCK = 4096 };
enum { MAGIC_ZFS = 0x2fc12fc1, MAGIC_NFS = 0x6969, MAGIC_FUSE = 0x65735546, MAGIC_9P = 0x01021997 };

static bool same_file(int a, int b)
{
    struct stat first, second;
    return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

/* Some file systems quietly buffer a read that they cannot do directly, and only statx tells. */
static bool alignment_suits(int fd)
{
#ifdef STATX_DIOALIGN
    struct statx status;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 && status.stx_mask & STATX_DIOALIGN)
        return status.stx_dio_offset_align && status.stx_dio_offset_align <= BLOCK &&
               status.stx_dio_mem_align <= BLOCK;
#endif
    (void)fd;
    return true;
}

struct direct_file direct_open(const char *path, int fd)
{
    struct statfs system;
    long type = fstatfs(fd, &system) == 0 ? (long)system.f_type : 0;
    struct direct_file file = {
        .fd = open(path, O_RDONLY | O_CLOEXEC | O_DIRECT),
        .may_cache = type == MAGIC_ZFS || type == MAGIC_NFS || type == MAGIC_FUSE || type == MAGIC_9P,
        .is_remote = type == MAGIC_9P,
    };
    alignas(BLOCK) char probe[BLOCK];
    if (file.fd >= 0 &&
        !(same_file(file.fd, fd) && alignment_suits(file.fd) && pread(file.fd, probe, BLOCK, 0) > 0)) {
        close(file.fd);
        file.fd = -1;
    }
    return file;
}
