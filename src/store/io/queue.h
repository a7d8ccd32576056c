/* The two ways to have reads done in the background. Only reader.c uses them. */
#pragma once

#include "store/io/source.h"

/* What makes buffered reads hold at most QUEUE_BUFFERED_DEPTH pieces in the page cache. */
enum { QUEUE_BUFFERED_DEPTH = 4, BUFFERED_PIECE = 1 * MIB };

enum { FAILURE_END_OF_FILE = -1, FAILURE_CHANGED = -2 }; /* other failures are errno values */

struct io_read {
    int fd;
    bool drop_pages;
    uint8_t *to;
    uint64_t offset;
    uint64_t span, needed, done; /* the span may reach past the end of the file; the needed bytes may not */
    uint32_t stalls;             /* answers in a row that brought nothing */
    int failure;
    struct io_read *next;

    struct io_completion *completion;
    uint32_t file;
    double due;
};

/* How much to ask the system for next. */
uint32_t read_length(const struct io_read *read);

/* Takes in the system's answer, a count or a negated errno. Returns whether the read has ended. */
bool read_advance(struct io_read *read, int64_t result);

struct read_list {
    struct io_read *first, *last;
};

static inline void read_list_push(struct read_list *list, struct io_read *read)
{
    read->next = NULL;
    *(list->first ? &list->last->next : &list->first) = read;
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
    /* A read that has ended. NULL only without `wait`. */
    struct io_read *(*pop)(struct io_queue *, bool wait);
    /* No read may be in flight. */
    void (*close)(struct io_queue *);
};

struct io_queue *uring_queue_open(bool buffered, sl_error *error);
struct io_queue *thread_queue_open(sl_error *error);
