/* Threads: starting them, waiting on them, and the pool that runs parallel loops. */
#pragma once

#include "base/os/os.h"
#include "sluice.h"

#include <pthread.h>
#include <signal.h>

/* The library's threads have small stacks, so that the budget can count them. */
enum { THREAD_STACK_BYTES = 256 * 1024 };

/* The new thread blocks all signals, since those belong to the host program. */
bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, sl_error *error);
bool thread_start_with_stack(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *argument,
                             sl_error *error);

/* Call this before another library starts threads, which inherit the mask. Returns the mask to restore. */
sigset_t thread_block_signals(void);

/* pthread_cond_timedwait with a relative timeout. The caller holds the lock. */
void thread_timed_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds);

/* Decides how long to spin before sleeping. Spinning saves a wake-up while the core has nothing else to do.
 * But a spin that gets preempted shows that something else wants the core, and on a small virtual machine
 * that is often the host thread that serves the awaited read. Spins are then kept short for a while.
 *
 * Each thread has its own, which starts zeroed and is kept from wait to wait. */
struct spin {
    double start, last, contended_until;
};

void spin_begin(struct spin *spin);

/* Call it every few microseconds. */
bool spin_may_continue(struct spin *spin, double max_seconds);

/* One turn of a busy wait, counted from 1. Now and then it yields the core. */
void cpu_relax(unsigned spins);

/* A work-stealing thread pool that runs one parallel loop at a time. The caller of pool_run is thread 0.
 *
 * Each thread starts on its own range of consecutive tasks, which keeps its memory reads sequential, and then
 * steals from the far ends of the other ranges. A loop ends when its tasks have, so a thread that is asleep
 * or preempted between tasks delays nobody. A loop involves no more workers than it has tasks.
 * pinning.h says where the threads run. */
struct pool;

enum { POOL_THREAD_LIMIT = 256 };

typedef void pool_task(void *context, uint32_t task, unsigned thread);

struct pool *pool_create(unsigned threads, sl_error *error);
void pool_destroy(struct pool *pool);

/* Runs tasks 0 to count - 1, and returns when all are done. With a NULL pool the caller runs them. */
void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context);

/* pool_run in two halves. Between them the other threads run all the tasks, and need nothing of the caller.
 * A pool of one thread runs them in pool_start. pool_finish helps with what is left, and may be repeated. */
void pool_start(struct pool *pool, uint32_t count, pool_task *task, void *context);
void pool_finish(struct pool *pool);
