/* Reads by pread on a few threads, for where io_uring is missing or forbidden. */
#include "store/io/queue.h"

#include "base/error.h"
#include "base/os/thread.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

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

static void perform(struct io_read *read)
{
    ssize_t result;
    do
        result =
            pread(read->fd, read->to + read->done, read_length(read), (off_t)(read->offset + read->done));
    while (!read_advance(read, result < 0 ? -errno : result));
}

static void *serve(void *argument)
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
        perform(read);
        pthread_mutex_lock(&self->lock);
        read_list_push(&self->ended, read);
        pthread_cond_signal(&self->has_results);
    }
    pthread_mutex_unlock(&self->lock);
    return NULL;
}

static void push(struct io_queue *queue, struct io_read *read)
{
    struct thread_queue *self = (struct thread_queue *)queue;
    pthread_mutex_lock(&self->lock);
    read_list_push(&self->waiting, read);
    pthread_mutex_unlock(&self->lock);
    pthread_cond_signal(&self->has_work);
}

static struct io_read *pop(struct io_queue *queue, bool wait)
{
    struct thread_queue *self = (struct thread_queue *)queue;
    pthread_mutex_lock(&self->lock);
    while (wait && !self->ended.first)
        pthread_cond_wait(&self->has_results, &self->lock);
    struct io_read *read = read_list_pop(&self->ended);
    pthread_mutex_unlock(&self->lock);
    return read;
}

static void close_queue(struct io_queue *queue)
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
    self->queue = (struct io_queue){push, pop, close_queue};
    pthread_mutex_init(&self->lock, NULL);
    pthread_cond_init(&self->has_work, NULL);
    pthread_cond_init(&self->has_results, NULL);
    for (; self->started < THREADS; self->started++)
        if (!thread_start(&self->threads[self->started], serve, self, error)) {
            close_queue(&self->queue);
            return NULL;
        }
    return &self->queue;
}
