#include "injection.h"

#include "base/json/json.h"
#include "store/io/queue.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

static _Atomic enum fault armed;
static _Atomic uint64_t calls[FAULTS], first, stride;
static atomic_bool struck;
static _Atomic int64_t mapped;

void fault_arm(enum fault fault, uint64_t nth, uint64_t period)
{
    for (size_t kind = 0; kind < FAULTS; kind++)
        calls[kind] = 0;
    struck = false;
    first = nth;
    stride = period ? period : UINT64_MAX;
    armed = fault;
}

bool fault_heal(void)
{
    if (struck)
        armed = FAULT_NONE;
    return struck;
}

uint64_t fault_calls(enum fault fault)
{
    return calls[fault];
}

int64_t mapped_bytes(void)
{
    return mapped;
}

static bool is_due(enum fault fault)
{
    uint64_t call = ++calls[fault];
    if (armed != fault || call < first || (call - first) % stride)
        return false;
    struck = true;
    return true;
}

/* Whether this call is to fail, in which case it sets errno. */
static bool strikes(enum fault fault)
{
    static const int codes[FAULTS] = {[FAULT_MEMORY] = ENOMEM,
                                      [FAULT_OPEN] = EMFILE,
                                      [FAULT_READ] = EIO,
                                      [FAULT_WRITE] = ENOSPC,
                                      [FAULT_SIGNAL] = EINTR};
    if (fault == FAULT_WRITE && is_due(FAULT_KILL))
        raise(SIGKILL);
    if (!is_due(fault))
        return false;
    errno = codes[fault];
    return true;
}

/* The names are the linker's, and some of the macros' arguments are types. */
/* NOLINTBEGIN(clang-diagnostic-reserved-identifier, bugprone-macro-parentheses) */
#define WRAP(name, type, parameters)                                                                         \
    type __real_##name parameters;                                                                           \
    type __wrap_##name parameters;                                                                           \
    type __wrap_##name parameters

#define FAILS(name, fault, failure, type, parameters, arguments)                                             \
    WRAP(name, type, parameters)                                                                             \
    {                                                                                                        \
        return strikes(FAULT_##fault) ? failure : __real_##name arguments;                                   \
    }

/* clang-format off */
FAILS(malloc, MEMORY, NULL, void *, (size_t a), (a))
FAILS(calloc, MEMORY, NULL, void *, (size_t a, size_t b), (a, b))
FAILS(realloc, MEMORY, NULL, void *, (void *a, size_t b), (a, b))
FAILS(aligned_alloc, MEMORY, NULL, void *, (size_t a, size_t b), (a, b))
FAILS(strdup, MEMORY, NULL, char *, (const char *a), (a))
FAILS(strndup, MEMORY, NULL, char *, (const char *a, size_t b), (a, b))
FAILS(vasprintf, MEMORY, -1, int, (char **a, const char *b, va_list c), (a, b, c))
FAILS(pthread_create, MEMORY, ENOMEM, int, (pthread_t *a, void *b, void *(*c)(void *), void *d), (a, b, c, d))
FAILS(json_tokener_new_ex, MEMORY, NULL, json_tokener *, (int a), (a))
FAILS(json_object_new_array, MEMORY, NULL, json_object *, (void), ())
FAILS(json_object_new_object, MEMORY, NULL, json_object *, (void), ())
FAILS(json_object_new_boolean, MEMORY, NULL, json_object *, (json_bool a), (a))
FAILS(json_object_new_double, MEMORY, NULL, json_object *, (double a), (a))
FAILS(json_object_new_int64, MEMORY, NULL, json_object *, (int64_t a), (a))
FAILS(json_object_new_uint64, MEMORY, NULL, json_object *, (uint64_t a), (a))
FAILS(json_object_new_string, MEMORY, NULL, json_object *, (const char *a), (a))
FAILS(json_object_new_string_len, MEMORY, NULL, json_object *, (const char *a, int b), (a, b))
FAILS(json_object_array_add, MEMORY, -1, int, (json_object *a, json_object *b), (a, b))
FAILS(json_object_object_add, MEMORY, -1, int, (json_object *a, const char *b, json_object *c), (a, b, c))

FAILS(open64, OPEN, -1, int, (const char *a, int b, mode_t c), (a, b, c))
FAILS(openat64, OPEN, -1, int, (int a, const char *b, int c, mode_t d), (a, b, c, d))
FAILS(opendir, OPEN, NULL, DIR *, (const char *a), (a))
FAILS(mkostemp64, OPEN, -1, int, (char *a, int b), (a, b))
FAILS(mkostemps64, OPEN, -1, int, (char *a, int b, int c), (a, b, c))

FAILS(fsync, WRITE, -1, int, (int a), (a))
FAILS(fdatasync, WRITE, -1, int, (int a), (a))
FAILS(sync_file_range, WRITE, -1, int, (int a, off_t b, off_t c, unsigned d), (a, b, c, d))
FAILS(ftruncate64, WRITE, -1, int, (int a, off_t b), (a, b))
FAILS(fallocate64, WRITE, -1, int, (int a, int b, off_t c, off_t d), (a, b, c, d))
FAILS(utimensat, WRITE, -1, int, (int a, const char *b, const struct timespec *c, int d), (a, b, c, d))
FAILS(linkat, WRITE, -1, int, (int a, const char *b, int c, const char *d, int e), (a, b, c, d, e))
FAILS(rename, WRITE, -1, int, (const char *a, const char *b), (a, b))
FAILS(renameat, WRITE, -1, int, (int a, const char *b, int c, const char *d), (a, b, c, d))
FAILS(renameat2, WRITE, -1, int, (int a, const char *b, int c, const char *d, unsigned e), (a, b, c, d, e))
/* clang-format on */

WRAP(mmap64, void *, (void *start, size_t bytes, int protection, int flags, int fd, off_t offset))
{
    void *memory =
        strikes(FAULT_MEMORY) ? MAP_FAILED : __real_mmap64(start, bytes, protection, flags, fd, offset);
    mapped += memory == MAP_FAILED ? 0 : (int64_t)round_up(bytes, ALIGNMENT);
    return memory;
}

WRAP(munmap, int, (void *start, size_t bytes))
{
    mapped -= (int64_t)round_up(bytes, ALIGNMENT);
    return __real_munmap(start, bytes);
}

WRAP(pread64, ssize_t, (int fd, void *to, size_t bytes, off_t offset))
{
    if (strikes(FAULT_READ) || strikes(FAULT_SIGNAL))
        return -1;
    ssize_t got = __real_pread64(fd, to, bytes, offset);
    if (got > 1 && strikes(FAULT_SHORT)) {
        memset((char *)to + got / 2, 0x55, (size_t)(got - got / 2));
        got /= 2;
    }
    return got;
}

/* io_uring's answers come through memory, so this is the first call that sees them. */
WRAP(read_advance, bool, (struct io_read * read, int64_t result))
{
    int64_t told = strikes(FAULT_READ) || strikes(FAULT_SIGNAL) ? -errno
                   : result > 1 && strikes(FAULT_SHORT)         ? result / 2
                                                                : result;
    if (result > MAX(told, 0))
        memset(read->to + read->done + MAX(told, 0), 0x55, (size_t)(result - MAX(told, 0)));
    return __real_read_advance(read, told);
}

/* A direct write can stop only at the edge of a block. */
WRAP(pwrite64, ssize_t, (int fd, const void *from, size_t bytes, off_t offset))
{
    size_t half = bytes % ALIGNMENT ? (bytes + 1) / 2 : round_up(bytes / 2, ALIGNMENT);
    if (is_due(FAULT_KILL) && __real_pwrite64(fd, from, half, offset) >= 0)
        raise(SIGKILL);
    if (strikes(FAULT_WRITE) || strikes(FAULT_SIGNAL))
        return -1;
    return __real_pwrite64(fd, from, strikes(FAULT_SHORT) ? half : bytes, offset);
}
/* NOLINTEND(clang-diagnostic-reserved-identifier, bugprone-macro-parentheses) */
