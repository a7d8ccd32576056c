/* The server's sockets: the one that listens, and the open connections.
 *
 * A connection is hung up on when its client takes too long over a request, or when it is idle and a new one
 * needs its place. libmicrohttpd can do neither. It times only silence, which a byte now and then defeats,
 * and at its own limit it drops the newcomer. */
#pragma once

#include "sluice.h"

#include <pthread.h>

/* Returns the listening socket and writes its URL, or returns -1. Beyond loopback it needs a key. */
int listener_open(const sl_server_options *options, char *url, size_t url_size, sl_error *error);

/* The connection's own thread sets the two times, which are on the clock of os_seconds. */
struct connection {
    _Atomic double due;        /* the deadline; infinite while the client is waiting for the server */
    _Atomic double idle_since; /* infinite from a request's head to the end of its reply */
    int socket;
    bool hung_up;
    struct connection *next;
};

struct connections {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    bool running;
    unsigned limit;
    struct connection *first;
};

bool connections_start(struct connections *connections, unsigned limit, sl_error *error);

/* Does nothing to a zeroed one. */
void connections_stop(struct connections *connections);

/* At the limit, the connection that has been idle for longest makes way. If none is idle, or memory runs out,
 * it hangs up on the new one and returns NULL. */
struct connection *connections_add(struct connections *connections, int socket, double due);

/* Call it before the socket is closed, since its number may be reused. It accepts NULL. */
void connections_remove(struct connections *connections, struct connection *connection);
