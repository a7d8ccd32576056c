#include "base/os/disk.h"

#include "base/arith.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define DESCRIPTORS "/proc/self/fd/"

enum { MAGIC_ZFS = 0x2fc12fc1, MAGIC_FUSE = 0x65735546, MAGIC_XFS = 0x58465342 };
enum { COMPRESSED_EXTENT_BYTES = 128 * KIB };

enum direct_support { DIRECT_UNKNOWN, DIRECT_WORKS, DIRECT_IS_BUFFERED };

/* Some file systems quietly buffer a read that they cannot do directly, and only statx tells. */
static enum direct_support direct_support(int fd)
{
#ifdef STATX_DIOALIGN
    struct statx status;
    if (statx(fd, "", AT_EMPTY_PATH, STATX_DIOALIGN, &status) == 0 && status.stx_mask & STATX_DIOALIGN) {
        bool works = status.stx_dio_offset_align && status.stx_dio_offset_align <= DISK_BLOCK &&
                     status.stx_dio_mem_align <= DISK_BLOCK;
        return works ? DIRECT_WORKS : DIRECT_IS_BUFFERED;
    }
#endif
    (void)fd;
    return DIRECT_UNKNOWN;
}

/* btrfs reads compressed extents through the page cache. An unlisted file system may also cache, or may sit
 * on one that does, as a container's overlay can. So it is trusted only if statx reports direct I/O. */
static bool may_cache(int fd, uint32_t type)
{
    switch (type) {
    case EXT4_SUPER_MAGIC:
    case MAGIC_XFS:
    case TMPFS_MAGIC:
    case RAMFS_MAGIC: return false;
    case BTRFS_SUPER_MAGIC:
    case MAGIC_ZFS:
    case NFS_SUPER_MAGIC:
    case MAGIC_FUSE:
    case V9FS_MAGIC: return true;
    default: return direct_support(fd) != DIRECT_WORKS;
    }
}

struct file_system disk_file_system(int fd)
{
    struct statfs system;
    uint32_t type = fstatfs(fd, &system) == 0 ? (uint32_t)system.f_type : 0;
    return (struct file_system){
        .in_memory = type == TMPFS_MAGIC || type == RAMFS_MAGIC,
        .may_cache = may_cache(fd, type),
        .is_remote = type == V9FS_MAGIC,
    };
}

void disk_limit_caching(int fd)
{
    posix_fadvise(fd, 0, 0, POSIX_FADV_RANDOM);
}

/* The range is widened twice. The kernel keeps a page that the range covers only in part, and a read on btrfs
 * also caches the rest of the compressed extent that it ends in. */
void disk_drop_pages(int fd, uint64_t offset, uint64_t length)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE), start = round_down(offset, page);
    uint64_t span = length ? round_up(offset + length + COMPRESSED_EXTENT_BYTES, page) - start : 0;
    posix_fadvise(fd, (off_t)start, (off_t)span, POSIX_FADV_DONTNEED);
}

bool disk_write_back(int fd, uint64_t offset, uint64_t length)
{
    unsigned all = SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;
    return sync_file_range(fd, (off_t)offset, (off_t)length, all) == 0 || (errno == ENOSYS && disk_sync(fd));
}

bool disk_sync(int fd)
{
    return fdatasync(fd) == 0;
}

bool disk_enable_direct_io(int fd)
{
    return direct_support(fd) != DIRECT_IS_BUFFERED && fcntl(fd, F_SETFL, O_DIRECT) == 0;
}

bool disk_reserve(int fd, uint64_t bytes)
{
    return fallocate(fd, 0, 0, (off_t)bytes) == 0;
}

int disk_open_unnamed(const char *folder)
{
    return access(DESCRIPTORS, F_OK) == 0 ? open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0666) : -1;
}

void disk_alias(int fd, char path[DISK_ALIAS_BYTES])
{
    snprintf(path, DISK_ALIAS_BYTES, DESCRIPTORS "%d", fd);
}

bool disk_rename_exclusively(const char *from, const char *to)
{
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0)
        return true;
    if (errno == EINVAL || errno == ENOSYS)
        errno = ENOTSUP;
    return false;
}
