#include "base/pool.h"

#include "base/error.h"
#include "base/os/spin.h"
#include "base/os/thread.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Longer than the gaps between a layer's operations, and than the wait for one expert from a fast disk. */
static const double SPIN_SECONDS = 2e-3;
enum { SPINS_BETWEEN_YIELDS = 256, CACHE_LINE = 64 };

struct worker {
    /* Its unclaimed tasks: the first in the low half, one past the last in the high half. */
    alignas(CACHE_LINE) _Atomic uint64_t run;
    struct pool *pool;
    pthread_t thread;
    double last_move;
};

struct pool {
    unsigned threads, started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_uint sleepers;
    atomic_bool stopping;

    alignas(CACHE_LINE) atomic_uint job; /* counts the jobs published */
    atomic_int caller_cpu;
    pool_task *task;
    void *context;
    alignas(CACHE_LINE) atomic_uint unfinished;
    struct worker workers[];
};

static void relax(unsigned spins)
{
    if (spins % SPINS_BETWEEN_YIELDS == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The owner of a run takes its first task. Others take its last third, and go through that in order too. */
static uint32_t claim(struct worker *worker, bool own, uint32_t *task)
{
    uint64_t run = atomic_load(&worker->run);
    for (;;) {
        uint32_t first = (uint32_t)run, end = (uint32_t)(run >> 32);
        if (first == end)
            return 0;
        uint32_t count = own ? 1 : (end - first + 2) / 3;
        *task = own ? first : end - count;
        if (atomic_compare_exchange_weak(&worker->run, &run, own ? run + 1 : run - ((uint64_t)count << 32)))
            return count;
    }
}

/* A job cannot end while one of its claimed tasks is unreported, so `task` and `context` are steady once a
 * claim succeeds. */
static void work(struct pool *pool, unsigned thread)
{
    unsigned done = 0;
    for (unsigned i = 0; i < pool->threads; i++) {
        struct worker *owner = &pool->workers[(thread + i) % pool->threads];
        for (uint32_t task, count; (count = claim(owner, i == 0, &task)); done += count)
            for (uint32_t j = 0; j < count; j++)
                pool->task(pool->context, task + j, thread);
    }
    if (done)
        atomic_fetch_sub(&pool->unfinished, done);
}

static void await_job(struct pool *pool, unsigned last, struct spin *spin)
{
    spin_begin(spin);
    for (unsigned spins = 1; spins % SPINS_BETWEEN_YIELDS || spin_may_continue(spin, SPIN_SECONDS); spins++) {
        if (atomic_load(&pool->job) != last)
            return;
        relax(spins);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->job) == last)
        pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

/* A scheduler may wake a thread on its waker's CPU, and leave the two there for a fifth of a second. */
static void avoid_caller(struct worker *self)
{
    int cpu = os_current_cpu();
    if (cpu != atomic_load_explicit(&self->pool->caller_cpu, memory_order_relaxed) ||
        os_seconds() - self->last_move < SPIN_SECONDS)
        return;
    os_leave_cpu(cpu);
    self->last_move = os_seconds();
}

static void *worker_main(void *argument)
{
    struct worker *self = argument;
    struct pool *pool = self->pool;
    struct spin spin = {0};
    for (;;) {
        unsigned job = atomic_load(&pool->job);
        if (atomic_load(&pool->stopping))
            return NULL;
        work(pool, (unsigned)(self - pool->workers));
        await_job(pool, job, &spin);
        avoid_caller(self);
    }
}

static void publish(struct pool *pool)
{
    atomic_store_explicit(&pool->caller_cpu, os_current_cpu(), memory_order_relaxed);
    atomic_fetch_add(&pool->job, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context)
{
    if (count <= 1 || pool->threads == 1) {
        for (uint32_t i = 0; i < count; i++)
            task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (uint64_t i = 0; i < pool->threads; i++) {
        uint64_t first = count * i / pool->threads, end = count * (i + 1) / pool->threads;
        atomic_store_explicit(&pool->workers[i].run, end << 32 | first, memory_order_release);
    }
    publish(pool);
    work(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++)
        relax(spins);
}

struct pool *pool_create(unsigned threads, sl_error *error)
{
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct worker);
    struct pool *pool = aligned_alloc(CACHE_LINE, bytes);
    if (!pool) {
        error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
        return NULL;
    }
    memset(pool, 0, bytes);
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    for (pool->started = 1; pool->started < threads; pool->started++) {
        struct worker *worker = &pool->workers[pool->started];
        worker->pool = pool;
        if (!thread_start(&worker->thread, worker_main, worker, error)) {
            pool_destroy(pool);
            return NULL;
        }
    }
    return pool;
}

void pool_destroy(struct pool *pool)
{
    if (!pool)
        return;
    atomic_store(&pool->stopping, true);
    publish(pool);
    for (unsigned i = 1; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
