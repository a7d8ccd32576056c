#include "base/os/thread.h"

#include "base/arith.h"
#include "base/error.h"
#include "base/os/pinning.h"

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
enum { SPINS_BETWEEN_YIELDS = 256, SPINS_BETWEEN_STEALS = 32 };

/* CPUs fetch cache lines in pairs, so data that different threads write is kept two lines apart. */
enum { LINE_PAIR = 128 };

/* Threads claim units: runs of consecutive tasks, of one task each unless a loop has more than UNIT_LIMIT.
 * That leaves room in an atomic word for a serial number that takes months to wrap. */
enum { UNIT_BITS = 12, UNIT_LIMIT = (1 << UNIT_BITS) - 1, SERIAL_SHIFT = 2 * UNIT_BITS };

/* One parallel loop. Its units are dealt evenly to the threads from `first_owner` up to `width`. */
struct loop {
    uint64_t word; /* as published: the serial number, `units` and `first_owner` */
    uint32_t units, first_owner, width;
};

/* The units from `first` up to `end`. */
struct range {
    uint32_t first, end;
};

struct pool_worker {
    /* Its unclaimed units: a loop's serial number, `first` and `end`. With an earlier loop's number it stands
     * for all that the thread was dealt, so starting a loop writes nothing here. */
    alignas(LINE_PAIR) _Atomic uint64_t range;
    _Atomic uint64_t finished; /* the units that it has ever run; no other thread writes this */
    struct pool *pool;
    pthread_t thread;
};

struct pool {
    unsigned threads, started;
    struct pinning *pinning;
    atomic_bool stopping, has_sleepers;
    pthread_mutex_t lock;
    pthread_cond_t wake;

    /* Idle workers watch this cache line, which has all that they need to start. */
    alignas(LINE_PAIR) _Atomic uint64_t loop;
    uint32_t count;
    pool_task *task;
    void *context;

    alignas(LINE_PAIR) uint64_t issued; /* the units of all loops so far; only the caller uses this */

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

static uint64_t pack_word(uint64_t serial, uint32_t high, uint32_t low)
{
    return serial << SERIAL_SHIFT | high << UNIT_BITS | low;
}

static uint64_t serial_of(uint64_t word)
{
    return word >> SERIAL_SHIFT;
}

static struct loop loop_of(const struct pool *pool, uint64_t word)
{
    uint32_t units = word >> UNIT_BITS & UNIT_LIMIT, first_owner = word & UNIT_LIMIT;
    return (struct loop){word, units, first_owner, MIN(pool->threads, first_owner + units)};
}

static struct range dealt_range(struct loop loop, unsigned thread)
{
    if (thread < loop.first_owner)
        return (struct range){0, 0};
    uint32_t owners = loop.width - loop.first_owner, place = thread - loop.first_owner;
    return (struct range){(uint32_t)divide_up(loop.units * place, owners),
                          (uint32_t)divide_up(loop.units * (place + 1), owners)};
}

/* The owner of a range takes its first unit, and a thief takes its last half. Returns false if the range is
 * empty, or the loop is over. */
static bool claim(struct pool *pool, struct loop loop, unsigned owner, bool steal, struct range *taken)
{
    _Atomic uint64_t *shared = &pool->workers[owner].range;
    for (uint64_t word = atomic_load(shared);;) {
        struct range left = {word >> UNIT_BITS & UNIT_LIMIT, word & UNIT_LIMIT};
        if (serial_of(word) != serial_of(loop.word)) {
            if (atomic_load(&pool->loop) != loop.word)
                return false; /* the word may be a later loop's */
            left = dealt_range(loop, owner);
        }
        if (left.first == left.end)
            return false;
        uint32_t cut = steal ? (left.first + left.end) / 2 : left.first + 1;
        struct range front = {left.first, cut}, back = {cut, left.end}, rest = steal ? front : back;
        *taken = steal ? back : front;
        if (atomic_compare_exchange_weak(shared, &word,
                                         pack_word(serial_of(loop.word), rest.first, rest.end)))
            return true;
    }
}

/* Runs a claimed unit, and then the thread's own range. A loop cannot end while a claimed unit is unfinished,
 * so the pool's count, task and context are stable here. */
static void run_range(struct pool *pool, struct loop loop, unsigned thread, struct range taken)
{
    _Atomic uint64_t *finished = &pool->workers[thread].finished;
    uint64_t total = atomic_load_explicit(finished, memory_order_relaxed), count = pool->count;
    do {
        uint64_t end = count * (taken.first + 1) / loop.units;
        for (uint64_t task = count * taken.first / loop.units; task < end; task++)
            pool->task(pool->context, (uint32_t)task, thread);
        total++;
    } while (claim(pool, loop, thread, false, &taken));
    atomic_store_explicit(finished, total, memory_order_release);
}

static void run_own(struct pool *pool, struct loop loop, unsigned thread)
{
    struct range taken;
    if (claim(pool, loop, thread, false, &taken))
        run_range(pool, loop, thread, taken);
}

/* Steals until the victim has nothing left, and returns whether it had anything. Stolen units become the
 * thief's own range, so that others can take them from a thief that is slow. */
static bool steal_from(struct pool *pool, struct loop loop, unsigned thread, unsigned distance)
{
    unsigned victim = (thread + distance) % loop.width;
    bool stole = false;
    for (struct range taken; claim(pool, loop, victim, true, &taken); stole = true) {
        atomic_store_explicit(&pool->workers[thread].range,
                              pack_word(serial_of(loop.word), taken.first + 1, taken.end),
                              memory_order_release);
        run_range(pool, loop, thread, taken);
    }
    return stole;
}

static void steal_from_all(struct pool *pool, struct loop loop, unsigned thread)
{
    for (unsigned distance = 1; distance < loop.width; distance++)
        steal_from(pool, loop, thread, distance);
}

/* A worker looks at the threads 1, 2, 4 and so on places after it. Only if one of those is behind does it
 * look at the rest, so an even loop costs T log T probes. */
static void take_part(struct pool *pool, struct loop loop, unsigned thread)
{
    run_own(pool, loop, thread);
    bool uneven = false;
    for (unsigned distance = 1; distance < loop.width; distance *= 2)
        uneven |= steal_from(pool, loop, thread, distance);
    if (uneven)
        steal_from_all(pool, loop, thread);
}

/* Returns how many seconds it slept. */
static double await_loop(struct pool *pool, uint64_t last, struct spin *spin)
{
    spin_begin(spin);
    for (unsigned spins = 1; spins % SPINS_BETWEEN_YIELDS || spin_may_continue(spin, SPIN_SECONDS); spins++) {
        if (atomic_load(&pool->loop) != last)
            return 0;
        cpu_relax(spins);
    }
    /* The flag is set before the loop is read, and the caller does the reverse, so one sees the other. */
    pthread_mutex_lock(&pool->lock);
    while (atomic_load(&pool->loop) == last) {
        atomic_store(&pool->has_sleepers, true);
        if (atomic_load(&pool->loop) == last)
            pthread_cond_wait(&pool->wake, &pool->lock);
    }
    pthread_mutex_unlock(&pool->lock);
    return os_seconds() - spin->last;
}

static void *worker_main(void *argument)
{
    struct pool_worker *self = argument;
    struct pool *pool = self->pool;
    unsigned thread = (unsigned)(self - pool->workers);
    struct spin spin = {0};
    pinning_join(pool->pinning, thread, os_seconds());
    for (;;) {
        struct loop loop = loop_of(pool, atomic_load(&pool->loop));
        if (atomic_load(&pool->stopping))
            return NULL;
        if (thread < loop.width)
            take_part(pool, loop, thread);
        double slept = await_loop(pool, loop.word, &spin);
        pinning_review(pool->pinning, thread, spin.last + slept, slept); /* this saves reading the clock */
    }
}

static void publish(struct pool *pool, uint32_t units, uint32_t first_owner)
{
    uint64_t serial = serial_of(atomic_load_explicit(&pool->loop, memory_order_relaxed)) + 1;
    atomic_store(&pool->loop, pack_word(serial, units, first_owner));
    if (atomic_load(&pool->has_sleepers)) {
        pthread_mutex_lock(&pool->lock);
        atomic_store(&pool->has_sleepers, false);
        pthread_mutex_unlock(&pool->lock);
        pthread_cond_broadcast(&pool->wake);
    }
}

static void run_alone(uint32_t count, pool_task *task, void *context)
{
    for (uint32_t i = 0; i < count; i++)
        task(context, i, 0);
}

static void start_loop(struct pool *pool, uint32_t count, pool_task *task, void *context,
                       uint32_t first_owner)
{
    pinning_follow_caller(pool->pinning, os_current_cpu());
    uint32_t units = MIN(count, UNIT_LIMIT);
    pool->issued += units;
    pool->count = count;
    pool->task = task;
    pool->context = context;
    publish(pool, units, first_owner);
}

/* The caller is dealt nothing, so every unit has an owner that will come to it. */
void pool_start(struct pool *pool, uint32_t count, pool_task *task, void *context)
{
    if (pool->threads == 1 || !count)
        run_alone(count, task, context);
    else
        start_loop(pool, count, task, context, 1);
}

/* Each thread has a counter of its own, because threads that end together would queue for a shared one. The
 * caller fetches the counters that have changed all at once. */
static bool all_finished(const struct pool *pool)
{
    uint64_t finished = 0;
    for (unsigned i = 0; i < pool->threads; i++)
        finished += atomic_load_explicit(&pool->workers[i].finished, memory_order_acquire);
    return finished == pool->issued;
}

void pool_finish(struct pool *pool)
{
    struct loop loop = loop_of(pool, atomic_load_explicit(&pool->loop, memory_order_relaxed));
    for (unsigned spins = 1; !all_finished(pool); spins++) {
        if (spins % SPINS_BETWEEN_STEALS == 1)
            steal_from_all(pool, loop, 0);
        else
            cpu_relax(spins);
    }
}

void pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context)
{
    if (!pool || pool->threads == 1 || count <= 1) {
        run_alone(count, task, context);
        return;
    }
    start_loop(pool, count, task, context, 0);
    run_own(pool, loop_of(pool, atomic_load_explicit(&pool->loop, memory_order_relaxed)), 0);
    pool_finish(pool);
}

struct pool *pool_create(unsigned threads, sl_error *error)
{
    size_t bytes = sizeof(struct pool) + threads * sizeof(struct pool_worker);
    struct pool *pool = aligned_alloc(LINE_PAIR, bytes);
    if (!pool) {
        error_set(error, SL_ERROR_MEMORY, OUT_OF_MEMORY);
        return NULL;
    }
    memset(pool, 0, bytes);
    pool->threads = threads;
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->wake, NULL);
    pool->pinning = pinning_create("", threads, error);
    if (!pool->pinning) {
        pool_destroy(pool);
        return NULL;
    }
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
    publish(pool, 0, 0);
    for (unsigned i = 1; i < pool->started; i++)
        pthread_join(pool->workers[i].thread, NULL);
    pinning_destroy(pool->pinning);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
    free(pool);
}
