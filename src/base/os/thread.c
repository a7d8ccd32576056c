#include "base/os/thread.h"

#include "base/error.h"

#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

sigset_t thread_block_signals(void)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    return before;
}

bool thread_start(pthread_t *thread, void *(*run)(void *), void *argument, sl_error *error)
{
    return thread_start_with_stack(thread, THREAD_STACK_BYTES, run, argument, error);
}

bool thread_start_with_stack(pthread_t *thread, size_t stack_bytes, void *(*run)(void *), void *argument,
                             sl_error *error)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    sigset_t before = thread_block_signals();
    int status = pthread_create(thread, &attributes, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return status == 0 ||
           FAIL(error, SL_ERROR_MEMORY, "cannot start a thread: %s; use fewer threads", strerror(status));
}

void thread_timed_wait(pthread_cond_t *condition, pthread_mutex_t *lock, double seconds)
{
    uint64_t until = os_microseconds() + (uint64_t)(seconds * 1e6);
    struct timespec deadline = {(time_t)(until / 1000000), (long)(until % 1000000 * 1000)};
    pthread_cond_timedwait(condition, lock, &deadline);
}

void spin_begin(struct spin *spin)
{
    spin->start = spin->last = os_seconds();
}

bool spin_may_continue(struct spin *spin, double max_seconds)
{
    const double preempted_gap = 2e-4, short_spin = 5e-5, backoff = 0.1; /* in seconds */
    double now = os_seconds();
    if (now - spin->last > preempted_gap)
        spin->contended_until = now + backoff;
    spin->last = now;
    return now - spin->start < (now < spin->contended_until ? short_spin : max_seconds);
}

/* The pool */

/* Idle workers spin through the gaps between a layer's operations, and the read of one expert from a fast
 * disk. */
static const double SPIN_SECONDS = 2e-3;
enum { SPINS_BETWEEN_YIELDS = 256, CACHE_LINE = 64 };

struct pool_worker {
    /* The unclaimed tasks [first, end), with `first` in the low 32 bits and `end` in the high. */
    alignas(CACHE_LINE) _Atomic uint64_t range;
    struct pool *pool;
    pthread_t thread;
    double moved_at; /* when it last changed CPU */
};

struct pool {
    unsigned threads, started;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_uint sleepers;
    atomic_bool stopping;

    alignas(CACHE_LINE) atomic_uint generation; /* counts the loops published */
    atomic_int caller_cpu;
    pool_task *task;
    void *context;
    alignas(CACHE_LINE) atomic_uint unfinished;
    struct pool_worker workers[];
};

void cpu_relax(unsigned spins)
{
    if (spins % SPINS_BETWEEN_YIELDS == 0)
        sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* Claims tasks from a worker's range, and returns how many, starting at *task. The owner takes the first
 * task. A thief takes the last third. */
static uint32_t claim(struct pool_worker *worker, bool own, uint32_t *task)
{
    uint64_t range = atomic_load(&worker->range);
    for (;;) {
        uint32_t first = (uint32_t)range, end = (uint32_t)(range >> 32);
        if (first == end)
            return 0;
        uint32_t count = own ? 1 : (end - first + 2) / 3;
        *task = own ? first : end - count;
        uint64_t rest = own ? range + 1 : range - ((uint64_t)count << 32);
        if (atomic_compare_exchange_weak(&worker->range, &range, rest))
            return count;
    }
}

/* A loop cannot end while a claimed task is unfinished, so pool->task and pool->context are stable once a
 * claim succeeds. */
static void run_tasks(struct pool *pool, unsigned thread)
{
    unsigned done = 0;
    for (unsigned i = 0; i < pool->threads; i++) {
        struct pool_worker *owner = &pool->workers[(thread + i) % pool->threads];
        for (uint32_t task, count; (count = claim(owner, i == 0, &task)); done += count)
            for (uint32_t j = 0; j < count; j++)
                pool->task(pool->context, task + j, thread);
    }
    if (done)
        atomic_fetch_sub(&pool->unfinished, done);
}

static void await_work(struct pool *pool, unsigned last, struct spin *spin)
{
    spin_begin(spin);
    for (unsigned spins = 1; spins % SPINS_BETWEEN_YIELDS || spin_may_continue(spin, SPIN_SECONDS); spins++) {
        if (atomic_load(&pool->generation) != last)
            return;
        cpu_relax(spins);
    }
    pthread_mutex_lock(&pool->lock);
    atomic_fetch_add(&pool->sleepers, 1);
    while (atomic_load(&pool->generation) == last)
        pthread_cond_wait(&pool->wake, &pool->lock);
    atomic_fetch_sub(&pool->sleepers, 1);
    pthread_mutex_unlock(&pool->lock);
}

/* A scheduler may wake a thread on its waker's CPU, and leave the two there for a fifth of a second. */
static void leave_callers_cpu(struct pool_worker *self)
{
    int cpu = os_current_cpu();
    if (cpu != atomic_load_explicit(&self->pool->caller_cpu, memory_order_relaxed) ||
        os_seconds() - self->moved_at < SPIN_SECONDS)
        return;
    os_leave_cpu(cpu);
    self->moved_at = os_seconds();
}

static void *worker_main(void *argument)
{
    struct pool_worker *self = argument;
    struct pool *pool = self->pool;
    struct spin spin = {0};
    for (;;) {
        unsigned generation = atomic_load(&pool->generation);
        if (atomic_load(&pool->stopping))
            return NULL;
        run_tasks(pool, (unsigned)(self - pool->workers));
        await_work(pool, generation, &spin);
        leave_callers_cpu(self);
    }
}

static void publish(struct pool *pool)
{
    atomic_store_explicit(&pool->caller_cpu, os_current_cpu(), memory_order_relaxed);
    atomic_fetch_add(&pool->generation, 1);
    if (atomic_load(&pool->sleepers)) {
        pthread_mutex_lock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
        pthread_mutex_unlock(&pool->lock);
    }
}

static void run_alone(uint32_t count, pool_task *task, void *context)
{
    for (uint32_t i = 0; i < count; i++)
        task(context, i, 0);
}

void pool_start(struct pool *pool, uint32_t count, pool_task *task, void *context)
{
    if (pool->threads == 1) {
        run_alone(count, task, context);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (uint64_t i = 0; i < pool->threads; i++) {
        uint64_t first = count * i / pool->threads, end = count * (i + 1) / pool->threads;
        atomic_store_explicit(&pool->workers[i].range, end << 32 | first, memory_order_release);
    }
    publish(pool);
}

void pool_finish(struct pool *pool)
{
    if (atomic_load(&pool->unfinished))
        run_tasks(pool, 0);
    for (unsigned spins = 1; atomic_load(&pool->unfinished); spins++)
        cpu_relax(spins);
}

void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context)
{
    if (count <= 1) {
        run_alone(count, task, context);
        return;
    }
    pool_start(pool, count, task, context);
    pool_finish(pool);
}

struct pool *pool_create(unsigned threads, sl_error *error)
{
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct pool_worker);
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
        struct pool_worker *worker = &pool->workers[pool->started];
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
