#pragma once

#include "base/os/os.h"

#include <pthread.h>

/* Waits on a condition for at most that long. The lock is held. */
static inline void timed_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds)
{
    uint64_t until = os_microseconds() + (uint64_t)(seconds * 1e6);
    pthread_cond_timedwait(condition, lock,
                           &(struct timespec){(time_t)(until / 1000000), (long)(until % 1000000 * 1000)});
}
