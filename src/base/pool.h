/* Threads that share the tasks of one job at a time. The caller is thread 0.
 *
 * Each thread starts on its own run of consecutive tasks, which keeps its memory reads sequential, and then
 * takes from the far ends of the others' runs. A job ends when its tasks have, so a thread that is asleep or
 * has lost its core holds nobody up. */
#pragma once

#include "sluice.h"

enum { POOL_THREAD_LIMIT = 256 };

struct pool;

typedef void pool_task(void *context, uint32_t task, unsigned thread);

struct pool *pool_create(unsigned threads, sl_error *error);
void pool_destroy(struct pool *pool);

/* Runs tasks 0 to count - 1, and returns when all are done. */
void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context);
