#include "store/io/queue.h"

#include "base/error.h"
#include "base/os/thread.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* io_uring needs no threads, and keeps the disk's queue deep. */
#ifdef SLUICE_URING

#include <liburing.h>

enum { URING_DEPTH = 128 };

struct uring_queue {
    struct io_queue queue;
    struct io_uring ring;
    unsigned depth, in_ring;
    struct read_list waiting;
};

static void uring_push(struct io_queue *queue, struct io_read *read)
{
    read_list_push(&((struct uring_queue *)queue)->waiting, read);
}

static void uring_submit(struct uring_queue *self)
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

static struct io_read *uring_pop(struct io_queue *queue, bool wait)
{
    struct uring_queue *self = (struct uring_queue *)queue;
    for (;;) {
        uring_submit(self);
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
        /* The rest of a short read goes to the front of the line. */
        read->next = self->waiting.first;
        self->waiting = (struct read_list){read, read->next ? self->waiting.last : read};
    }
}

static void uring_close(struct io_queue *queue)
{
    io_uring_queue_exit(&((struct uring_queue *)queue)->ring);
    free(queue);
}

struct io_queue *uring_queue_open(bool buffered, sl_error *error)
{
    struct uring_queue *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    self->queue = (struct io_queue){uring_push, uring_pop, uring_close};
    self->depth = buffered ? QUEUE_BUFFERED_DEPTH : URING_DEPTH;
    int status = io_uring_queue_init(self->depth, &self->ring, 0);
    if (status == 0)
        return &self->queue;
    error_set(error, SL_ERROR_IO, "io_uring is not available: %s", strerror(-status));
    free(self);
    return NULL;
}

#else

struct io_queue *uring_queue_open(bool buffered, sl_error *error)
{
    (void)buffered;
    error_set(error, SL_ERROR_IO, "this build has no io_uring");
    return NULL;
}

#endif

/* pread on a few threads serves where io_uring is missing or forbidden. */
enum { THREADS = QUEUE_BUFFERED_DEPTH };

struct thread_queue {
    struct io_queue queue;
    pthread_mutex_t lock;
    pthread_cond_t has_work, has_results;
    struct read_list waiting, ended;
    bool stopping;
    unsigned started;
    pthread_t threads[THREADS];
};

static void read_blocking(struct io_read *read)
{
    ssize_t result;
    do
        result =
            pread(read->fd, read->to + read->done, read_length(read), (off_t)(read->offset + read->done));
    while (!read_advance(read, result < 0 ? -errno : result));
}

static void *thread_main(void *argument)
{
    struct thread_queue *self = argument;
    pthread_mutex_lock(&self->lock);
    while (!self->stopping) {
        struct io_read *read = read_list_pop(&self->waiting);
        if (!read) {
            pthread_cond_wait(&self->has_work, &self->lock);
            continue;
        }
        pthread_mutex_unlock(&self->lock);
        read_blocking(read);
        pthread_mutex_lock(&self->lock);
        read_list_push(&self->ended, read);
        pthread_cond_signal(&self->has_results);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void thread_push(struct io_queue *queue, struct io_read *read)
{
    struct thread_queue *self = (struct thread_queue *)queue;
    pthread_mutex_lock(&self->lock);
    read_list_push(&self->waiting, read);
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->has_work);
}

static struct io_read *thread_pop(struct io_queue *queue, bool wait)
{
    struct thread_queue *self = (struct thread_queue *)queue;
    pthread_mutex_lock(&self->lock);
    while (wait && !self->ended.first)
        pthread_cond_wait(&self->has_results, &self->lock);
    struct io_read *read = read_list_pop(&self->ended);
    pthread_mutex_unlock(&self->lock);
    return read;
}

static void thread_close(struct io_queue *queue)
{
    struct thread_queue *self = (struct thread_queue *)queue;
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_cond_broadcast(&self->has_work);
    pthread_mutex_unlock(&self->lock);
    for (unsigned i = 0; i < self->started; i++)
        pthread_join(self->threads[i], NULL);
    pthread_cond_destroy(&self->has_results);
    pthread_cond_destroy(&self->has_work);
    pthread_mutex_destroy(&self->lock);
    free(self);
}

struct io_queue *thread_queue_open(sl_error *error)
{
    struct thread_queue *self = allocate(1, sizeof *self, error);
    if (!self)
        return NULL;
    self->queue = (struct io_queue){thread_push, thread_pop, thread_close};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->has_results, NULL);
    for (; self->started < THREADS; self->started++)
        if (!thread_start(&self->threads[self->started], thread_main, self, error)) {
            thread_close(&self->queue);
            return NULL;
        }
    return &self->queue;
}
