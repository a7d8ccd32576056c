#include "store/queue.h"

#include <errno.h>
#include <fcntl.h>

uint32_t read_length(const struct read *read)
{
    uint64_t limit = read->drop_pages ? BUFFERED_PIECE : GIB;
    return (uint32_t)MIN(read->span - read->done, limit);
}

bool read_advance(struct read *read, int64_t result)
{
    if (result == -EINTR || result == -EAGAIN)
        return false;
    if (result < 0) {
        read->failure = (int)-result;
        return true;
    }
    if (read->drop_pages)
        posix_fadvise(read->fd, (off_t)(read->offset + read->done), read_length(read), POSIX_FADV_DONTNEED);
    if (read->done + (uint64_t)result >= read->needed)
        return true;
    /* A direct read can only go on from a block's edge. */
    uint64_t blocks = round_down((uint64_t)result, ALIGNMENT);
    read->done += blocks;
    if (!blocks)
        read->failure = FAILURE_END_OF_FILE;
    return !blocks;
}
