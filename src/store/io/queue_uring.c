/* Reads by io_uring: no thread of ours, and as deep a queue as the disk likes. */
#include "store/io/queue.h"

#include "base/error.h"

#ifdef SLUICE_URING

#include <liburing.h>
#include <stdlib.h>
#include <string.h>

enum { DEPTH = 128 };

struct uring_queue {
    struct io_queue queue;
    struct io_uring ring;
    unsigned depth, in_ring;
    struct read_list waiting;
};

static void push(struct io_queue *queue, struct io_read *read)
{
    read_list_push(&((struct uring_queue *)queue)->waiting, read);
}

static void submit(struct uring_queue *self)
{
    for (; self->waiting.first && self->in_ring < self->depth; self->in_ring++) {
        struct io_read *read = read_list_pop(&self->waiting);
        struct io_uring_sqe *entry = io_uring_get_sqe(&self->ring);
        io_uring_prep_read(entry, read->fd, read->to + read->done, read_length(read),
                           read->offset + read->done);
        io_uring_sqe_set_data(entry, read);
    }
    /* Entries that the kernel is too busy to take stay in the ring for the next call. */
    if (io_uring_sq_ready(&self->ring))
        io_uring_submit(&self->ring);
}

static struct io_read *pop(struct io_queue *queue, bool wait)
{
    struct uring_queue *self = (struct uring_queue *)queue;
    for (;;) {
        submit(self);
        struct io_uring_cqe *completion;
        if (io_uring_peek_cqe(&self->ring, &completion) != 0) {
            if (!wait)
                return NULL;
            io_uring_submit_and_wait(&self->ring, 1);
            continue;
        }
        struct io_read *read = io_uring_cqe_get_data(completion);
        int result = completion->res;
        io_uring_cqe_seen(&self->ring, completion);
        self->in_ring--;
        if (read_advance(read, result))
            return read;
        /* The rest of an old read goes before the new ones. */
        read->next = self->waiting.first;
        self->waiting = (struct read_list){read, read->next ? self->waiting.last : read};
    }
}

static void close_queue(struct io_queue *queue)
{
    io_uring_queue_exit(&((struct uring_queue *)queue)->ring);
    free(queue);
}

struct io_queue *uring_queue_open(bool buffered, sl_error *error)
{
    struct uring_queue *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    self->queue = (struct io_queue){push, pop, close_queue};
    self->depth = buffered ? QUEUE_BUFFERED_DEPTH : DEPTH;
    int status = io_uring_queue_init(self->depth, &self->ring, 0);
    if (status == 0)
        return &self->queue;
    error_set(error, SL_ERROR_IO, "io_uring is not available: %s", strerror(-status));
    free(self);
    return NULL;
}

#else

struct queue *uring_queue_open(bool buffered, sl_error *error)
{
    (void)buffered;
    error_set(error, SL_ERROR_IO, "this build has no io_uring");
    return NULL;
}

#endif
