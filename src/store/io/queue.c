#include "store/io/queue.h"

#include "base/os/disk.h"

#include <errno.h>

enum { STALL_LIMIT = 64 };

uint32_t read_length(const struct io_read *read)
{
    uint64_t limit = read->drop_pages ? BUFFERED_PIECE : GIB;
    return (uint32_t)MIN(read->span - read->done, limit);
}

/* Tries again, unless it has got nowhere too often. */
static bool stall(struct io_read *read, int failure)
{
    if (++read->stalls == STALL_LIMIT)
        read->failure = failure;
    return read->failure;
}

bool read_advance(struct io_read *read, int64_t result)
{
    if (result == -EINTR || result == -EAGAIN)
        return false;
    /* io_uring ends a thread's reads like this when it exits, and another thread may go on with the engine.
     */
    if (result == -ECANCELED || result == -EFAULT)
        return stall(read, (int)-result);
    if (result <= 0) {
        read->failure = result ? (int)-result : FAILURE_END_OF_FILE;
        return true;
    }
    if (read->drop_pages)
        disk_drop_pages(read->fd, read->offset + read->done, read_length(read));
    if (read->done + (uint64_t)result >= read->needed)
        return true;

    /* A direct read can only go on from a block's edge. Less than a block need not be the end of the file. */
    uint64_t blocks = round_down((uint64_t)result, ALIGNMENT);
    if (!blocks)
        return stall(read, EIO);
    read->done += blocks;
    read->stalls = 0;
    return false;
}
