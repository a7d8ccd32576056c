/* The thread pool runs each task once, whoever is slow, asleep or busy with something else. A pool that
 * strands a task hangs these tests, until an alarm ends them. */
#include "support.h"

#include "base/arith.h"
#include "base/os/thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { ALARM_SECONDS = 300, LONGER_THAN_A_SPIN = 5000 /* microseconds */ };

static const unsigned thread_counts[] = {1, 2, 5, 19};

static struct pool *pool_of(unsigned threads)
{
    sl_error error;
    struct pool *pool = pool_create(threads, &error);
    assert_ok(pool, &error);
    return pool;
}

/* `runs` is not atomic, so ThreadSanitizer checks that the pool orders the tasks and the caller. */
struct tally {
    unsigned *runs;
    unsigned thread_limit;
    atomic_uint done;
};

static void tally_task(void *context, uint32_t task, unsigned thread)
{
    struct tally *tally = context;
    tally->runs[task] += thread < tally->thread_limit;
    atomic_fetch_add_explicit(&tally->done, 1, memory_order_relaxed);
}

static void assert_each_ran_once(struct tally *tally, uint32_t count)
{
    assert_int_equal(tally->done, count);
    for (uint32_t i = 0; i < count; i++)
        assert_int_equal(tally->runs[i], 1);
    free(tally->runs);
}

static void run_and_check(struct pool *pool, unsigned threads, uint32_t count)
{
    struct tally tally = {calloc(count + 1, sizeof(unsigned)), .thread_limit = MIN(threads, count)};
    pool_run(pool, count, tally_task, &tally);
    assert_each_ran_once(&tally, count);
}

static void each_task_runs_once_on_no_more_threads_than_tasks(void **state)
{
    (void)state;
    static const uint32_t large[] = {4095, 4096, 4097, 70001};
    run_and_check(NULL, 1, 7);
    for (size_t i = 0; i < COUNT_OF(thread_counts); i++) {
        struct pool *pool = pool_of(thread_counts[i]);
        uint64_t seed = i;
        for (uint32_t loop = 0; loop < 3000; loop++) {
            if (loop % 1000 == 0)
                usleep(LONGER_THAN_A_SPIN);
            run_and_check(pool, thread_counts[i], (uint32_t)(random_next(&seed) % 40));
        }
        for (size_t j = 0; j < COUNT_OF(large); j++)
            run_and_check(pool, thread_counts[i], large[j]);
        pool_destroy(pool);
    }
}

static void a_started_loop_ends_without_its_caller(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(thread_counts); i++) {
        struct pool *pool = pool_of(thread_counts[i]);
        pool_finish(pool);
        for (uint32_t loop = 0; loop < 100; loop++) {
            uint32_t count = loop % 25;
            struct tally tally = {calloc(count + 1, sizeof(unsigned)), .thread_limit = thread_counts[i]};
            if (loop < 25)
                usleep(LONGER_THAN_A_SPIN);
            pool_start(pool, count, tally_task, &tally);
            while (loop < 50 && atomic_load(&tally.done) < count)
                usleep(50);
            pool_finish(pool);
            pool_finish(pool);
            assert_each_ran_once(&tally, count);
            run_and_check(pool, thread_counts[i], loop % 4);
        }
        pool_destroy(pool);
    }
}

struct stall {
    uint32_t task, count;
    atomic_uint done;
};

/* One task stands for a preempted thread: it lasts until all the others are done. */
static void stall_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    struct stall *stall = context;
    while (task == stall->task && atomic_load(&stall->done) < stall->count - 1)
        usleep(50);
    atomic_fetch_add(&stall->done, 1);
}

static void a_stalled_thread_keeps_only_the_task_that_it_is_in(void **state)
{
    (void)state;
    for (size_t i = 1; i < COUNT_OF(thread_counts); i++) {
        struct pool *pool = pool_of(thread_counts[i]);
        for (uint32_t task = 0; task < 100; task++) {
            struct stall stall = {task, .count = 100};
            pool_run(pool, stall.count, stall_task, &stall);
            assert_int_equal(stall.done, stall.count);
        }
        pool_destroy(pool);
    }
}

static void the_caller_is_never_pinned(void **state)
{
    (void)state;
    struct id_set before = {0}, during = {0};
    os_get_affinity(pthread_self(), &before);
    struct pool *pool = pool_of(2);
    run_and_check(pool, 2, 100);
    os_get_affinity(pthread_self(), &during);
    pool_destroy(pool);
    assert_memory_equal(&during, &before, sizeof before);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_caller_is_never_pinned),
        cmocka_unit_test(each_task_runs_once_on_no_more_threads_than_tasks),
        cmocka_unit_test(a_started_loop_ends_without_its_caller),
        cmocka_unit_test(a_stalled_thread_keeps_only_the_task_that_it_is_in),
    };
    alarm(ALARM_SECONDS);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
