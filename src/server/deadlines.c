#include "server/deadlines.h"

#include "base/thread.h"
#include "server/timed_wait.h"

#include <stdlib.h>
#include <sys/socket.h>

static const double CHECK_SECONDS = 1;

static void *watch(void *context)
{
    struct deadlines *deadlines = context;
    pthread_mutex_lock(&deadlines->lock);
    while (deadlines->running) {
        double now = os_seconds();
        for (const struct deadline *deadline = deadlines->first; deadline; deadline = deadline->next)
            if (now > deadline->due)
                shutdown(deadline->socket, SHUT_RDWR);
        timed_wait(&deadlines->stopped, &deadlines->lock, CHECK_SECONDS);
    }
    pthread_mutex_unlock(&deadlines->lock);
    return NULL;
}

bool deadlines_start(struct deadlines *deadlines, sl_error *error)
{
    *deadlines = (struct deadlines){
        .lock = PTHREAD_MUTEX_INITIALIZER, .stopped = PTHREAD_COND_INITIALIZER, .running = true};
    if (thread_start(&deadlines->thread, watch, deadlines, error))
        return true;
    deadlines->running = false;
    return false;
}

void deadlines_stop(struct deadlines *deadlines)
{
    if (!deadlines->running)
        return;
    pthread_mutex_lock(&deadlines->lock);
    deadlines->running = false;
    pthread_cond_signal(&deadlines->stopped);
    pthread_mutex_unlock(&deadlines->lock);
    pthread_join(deadlines->thread, NULL);
    pthread_cond_destroy(&deadlines->stopped);
    pthread_mutex_destroy(&deadlines->lock);
}

struct deadline *deadlines_add(struct deadlines *deadlines, int socket, double due)
{
    struct deadline *deadline = malloc(sizeof *deadline);
    if (!deadline)
        return NULL;
    pthread_mutex_lock(&deadlines->lock);
    *deadline = (struct deadline){due, socket, deadlines->first};
    deadlines->first = deadline;
    pthread_mutex_unlock(&deadlines->lock);
    return deadline;
}

void deadlines_remove(struct deadlines *deadlines, struct deadline *deadline)
{
    if (!deadline)
        return;
    pthread_mutex_lock(&deadlines->lock);
    struct deadline **link = &deadlines->first;
    while (*link != deadline)
        link = &(*link)->next;
    *link = deadline->next;
    pthread_mutex_unlock(&deadlines->lock);
    free(deadline);
}
