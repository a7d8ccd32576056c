/* Hangs up on clients that take too long over a request. libmicrohttpd times only silence, which a byte now
 * and then defeats, and it tells nothing of a request until the headers are whole. */
#pragma once

#include "sluice.h"

#include <pthread.h>

/* One connection's. Its own thread moves `due`, which is on the clock of os_seconds, or infinite. */
struct deadline {
    _Atomic double due;
    int socket;
    struct deadline *next;
};

struct deadlines {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t stopped;
    bool running;
    struct deadline *first;
};

bool deadlines_start(struct deadlines *deadlines, sl_error *error);

/* Does nothing to a zeroed one. */
void deadlines_stop(struct deadlines *deadlines);

/* NULL if memory runs out. Remove it before the socket is closed, since its number will be another's. */
struct deadline *deadlines_add(struct deadlines *deadlines, int socket, double due);
void deadlines_remove(struct deadlines *deadlines, struct deadline *deadline);
