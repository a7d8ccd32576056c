/* The two ways in which a reader has its reads done in the background: io_uring and pread threads. */
#pragma once

#include "store/io/source.h"

/* Buffered reads are few and short, to bound the page cache that they occupy. */
enum { QUEUE_BUFFERED_DEPTH = 4, BUFFERED_READ_BYTES = 1 * MIB };

enum { FAILURE_END_OF_FILE = -1, FAILURE_CHANGED = -2 }; /* other failures are errno values */

struct io_read {
    int fd;
    bool drop_pages;
    uint8_t *to;
    uint64_t offset;
    uint64_t span, needed, done; /* the span may reach past the end of the file; the needed bytes may not */
    uint32_t stalls;             /* results in a row that made no progress */
    int failure;
    struct io_read *next;

    struct io_completion *completion;
    uint32_t file;
    double due; /* under a rate limit, the time before which it must not complete */
};

/* The length of the next system read. */
uint32_t read_length(const struct io_read *read);

/* Records the result of a system read, a count or a negated errno. Returns whether the read has ended. */
bool read_advance(struct io_read *read, int64_t result);

struct read_list {
    struct io_read *first, *last;
};

static inline void read_list_push(struct read_list *list, struct io_read *read)
{
    read->next = NULL;
    if (list->first)
        list->last->next = read;
    else
        list->first = read;
    list->last = read;
}

static inline struct io_read *read_list_pop(struct read_list *list)
{
    struct io_read *read = list->first;
    if (read)
        list->first = read->next;
    return read;
}

struct io_queue {
    void (*push)(struct io_queue *, struct io_read *read);
    /* Returns a read that has ended. Without `wait` it returns NULL if there is none. */
    struct io_read *(*pop)(struct io_queue *, bool wait);
    /* No read may be in flight. */
    void (*close)(struct io_queue *);
};

struct io_queue *uring_queue_open(bool buffered, sl_error *error);
struct io_queue *thread_queue_open(sl_error *error);
