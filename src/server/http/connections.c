#include "server/http/connections.h"

#include "base/os/thread.h"
#include "base/os/timed_wait.h"

#include <math.h>
#include <stdlib.h>
#include <sys/socket.h>

static const double CHECK_SECONDS = 1;

/* The connection's thread wakes, finds the socket shut and ends. */
static void hang_up(struct connection *connection)
{
    shutdown(connection->socket, SHUT_RDWR);
    connection->hung_up = true;
}

static void *watch(void *context)
{
    struct connections *connections = context;
    pthread_mutex_lock(&connections->lock);
    while (connections->running) {
        double now = os_seconds();
        for (struct connection *connection = connections->first; connection; connection = connection->next)
            if (now > connection->due)
                hang_up(connection);
        timed_wait(&connections->stopped, &connections->lock, CHECK_SECONDS);
    }
    pthread_mutex_unlock(&connections->lock);
    return NULL;
}

bool connections_start(struct connections *connections, unsigned limit, sl_error *error)
{
    *connections = (struct connections){.lock = PTHREAD_MUTEX_INITIALIZER,
                                        .stopped = PTHREAD_COND_INITIALIZER,
                                        .running = true,
                                        .limit = limit};
    if (thread_start(&connections->thread, watch, connections, error))
        return true;
    connections->running = false;
    return false;
}

void connections_stop(struct connections *connections)
{
    if (!connections->running)
        return;
    pthread_mutex_lock(&connections->lock);
    connections->running = false;
    pthread_cond_signal(&connections->stopped);
    pthread_mutex_unlock(&connections->lock);
    pthread_join(connections->thread, NULL);
    pthread_cond_destroy(&connections->stopped);
    pthread_mutex_destroy(&connections->lock);
}

/* The lock is held. */
static bool make_room(struct connections *connections)
{
    unsigned count = 0;
    struct connection *idlest = NULL;
    double earliest = INFINITY;
    for (struct connection *connection = connections->first; connection; connection = connection->next) {
        if (connection->hung_up)
            continue;
        count++;
        double since = connection->idle_since;
        if (since < earliest) {
            earliest = since;
            idlest = connection;
        }
    }
    if (count < connections->limit)
        return true;
    if (idlest)
        hang_up(idlest);
    return idlest != NULL;
}

struct connection *connections_add(struct connections *connections, int socket, double due)
{
    pthread_mutex_lock(&connections->lock);
    struct connection *connection = make_room(connections) ? malloc(sizeof *connection) : NULL;
    if (connection) {
        *connection = (struct connection){due, os_seconds(), socket, .next = connections->first};
        connections->first = connection;
    } else {
        shutdown(socket, SHUT_RDWR);
    }
    pthread_mutex_unlock(&connections->lock);
    return connection;
}

void connections_remove(struct connections *connections, struct connection *connection)
{
    if (!connection)
        return;
    pthread_mutex_lock(&connections->lock);
    struct connection **link = &connections->first;
    while (*link != connection)
        link = &(*link)->next;
    *link = connection->next;
    pthread_mutex_unlock(&connections->lock);
    free(connection);
}
