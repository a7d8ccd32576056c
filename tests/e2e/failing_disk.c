/* Preloaded, makes a program's Nth change to the file system go wrong:
 *
 *     KILL_AT=N   SIGKILL, before the change or half way through a write
 *     FULL_AT=N   ENOSPC, for that change and for all later ones that need room
 *     NO_LOCKS=1  flock is not supported */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(function) ((__typeof__(&(function)))dlsym(RTLD_NEXT, #function))

static long changes;

static bool has_reached(const char *variable, long count)
{
    const char *text = getenv(variable);
    return text && count >= strtol(text, NULL, 10);
}

/* Counts a change, and says whether the disk has room for it. */
static bool has_room(void)
{
    if (has_reached("KILL_AT", ++changes))
        raise(SIGKILL);
    bool full = has_reached("FULL_AT", changes);
    if (full)
        errno = ENOSPC;
    return !full;
}

static bool is_next_doomed(void)
{
    return has_reached("KILL_AT", changes + 1) || has_reached("FULL_AT", changes + 1);
}

static bool exists(const char *path)
{
    return access(path, F_OK) == 0;
}

ssize_t pwrite64(int fd, const void *bytes, size_t length, off64_t offset)
{
    ssize_t written = REAL(pwrite64)(fd, bytes, is_next_doomed() ? length / 2 : length, offset);
    return has_room() ? written : -1;
}

ssize_t write(int fd, const void *bytes, size_t length)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode))
        return REAL(write)(fd, bytes, length);
    ssize_t written = REAL(write)(fd, bytes, is_next_doomed() ? length / 2 : length);
    return has_room() ? written : -1;
}

int open64(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return !(flags & O_CREAT) || exists(path) || has_room() ? REAL(open64)(path, flags, mode) : -1;
}

int mkostemp64(char *pattern, int flags)
{
    return has_room() ? REAL(mkostemp64)(pattern, flags) : -1;
}

int mkdir(const char *path, mode_t mode)
{
    return exists(path) || has_room() ? REAL(mkdir)(path, mode) : -1;
}

int symlink(const char *target, const char *path)
{
    return has_room() ? REAL(symlink)(target, path) : -1;
}

int rename(const char *from, const char *to)
{
    return has_room() ? REAL(rename)(from, to) : -1;
}

/* What a killed program wrote stays without these, so they need not cost the test any time. */
int fsync(int fd)
{
    (void)fd;
    return has_room() ? 0 : -1;
}

int fdatasync(int fd)
{
    return fsync(fd);
}

int flock(int fd, int operation)
{
    errno = ENOSYS;
    return getenv("NO_LOCKS") ? -1 : REAL(flock)(fd, operation);
}
