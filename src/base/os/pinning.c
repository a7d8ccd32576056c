#include "base/os/pinning.h"

#include "base/error.h"
#include "base/os/topology.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* A worker is crowded if it ran for less than LEAST_RUNNING of a WINDOW in which it was awake. */
static const double WINDOW_SECONDS = 0.05, LEAST_RUNNING = 0.75, RETRY_SECONDS = 4;

/* An unpinned worker leaves its caller's CPU no more often than this. */
static const double MOVE_SECONDS = 2e-3;

struct seat {
    /* The lock guards these. */
    pthread_t thread;
    unsigned share;
    bool pinned;       /* only the worker writes it */
    struct id_set set; /* the affinity that it was last given */

    /* Only the worker uses these. */
    double window_start, ran_before; /* the first moves on by the time that it sleeps */
    double retry_at, moved_at;
};

struct pinning {
    unsigned threads;
    bool enabled;
    atomic_int caller_cpu;
    pthread_mutex_t lock;
    struct id_set allowed, *shares; /* [threads] */
    struct seat seats[];            /* [threads] */
};

struct pinning *pinning_create(const char *root, unsigned threads, sl_error *error)
{
    struct pinning *pinning = allocate(1, sizeof *pinning + threads * sizeof(struct seat), error);
    struct id_set *shares = pinning ? allocate(threads, sizeof *shares, error) : NULL;
    if (!shares) {
        free(pinning);
        return NULL;
    }
    pinning->threads = threads;
    pinning->shares = shares;
    pinning->enabled = threads > 1 && os_get_affinity(pthread_self(), &pinning->allowed) &&
                       topology_share_cores(root, &pinning->allowed, threads, shares);
    atomic_init(&pinning->caller_cpu, -1);
    pthread_mutex_init(&pinning->lock, NULL);
    for (unsigned i = 0; i < threads; i++)
        pinning->seats[i] = (struct seat){.share = i, .set = pinning->allowed};
    return pinning;
}

void pinning_destroy(struct pinning *pinning)
{
    if (!pinning)
        return;
    pthread_mutex_destroy(&pinning->lock);
    free(pinning->shares);
    free(pinning);
}

/* An affinity that someone else has changed, as `taskset -a -p` does, is left alone. */
static bool set_affinity(struct seat *seat, const struct id_set *cpus)
{
    struct id_set found;
    if (!os_get_affinity(seat->thread, &found) || memcmp(&found, &seat->set, sizeof found) != 0 ||
        !os_set_affinity(seat->thread, cpus))
        return false;
    seat->set = *cpus;
    return true;
}

/* The caller moves the worker, because a worker that is pinned under it might not get to run. */
void pinning_follow_caller(struct pinning *pinning, int cpu)
{
    if (cpu == atomic_load_explicit(&pinning->caller_cpu, memory_order_relaxed))
        return;
    atomic_store_explicit(&pinning->caller_cpu, cpu, memory_order_relaxed);
    if (!pinning->enabled)
        return;
    pthread_mutex_lock(&pinning->lock);
    struct seat *caller = pinning->seats;
    for (struct seat *seat = caller + 1; seat < caller + pinning->threads; seat++) {
        unsigned share = seat->share;
        if (!id_set_has(&pinning->shares[share], (unsigned)cpu))
            continue;
        seat->share = caller->share;
        caller->share = share;
        if (seat->pinned)
            set_affinity(seat, &pinning->shares[seat->share]);
    }
    pthread_mutex_unlock(&pinning->lock);
}

static void set_pinned(struct pinning *pinning, struct seat *seat, bool wanted, double now)
{
    pthread_mutex_lock(&pinning->lock);
    seat->thread = pthread_self();
    seat->pinned = set_affinity(seat, wanted ? &pinning->shares[seat->share] : &pinning->allowed) && wanted;
    pthread_mutex_unlock(&pinning->lock);
    seat->retry_at = now + RETRY_SECONDS;
    seat->window_start = now;
    seat->ran_before = os_thread_seconds();
}

void pinning_join(struct pinning *pinning, unsigned thread, double now)
{
    if (pinning->enabled)
        set_pinned(pinning, &pinning->seats[thread], true, now);
}

static bool is_crowded(struct seat *seat, double now, double slept)
{
    if (slept > 0)
        seat->window_start += slept;
    double awake = now - seat->window_start;
    if (awake < WINDOW_SECONDS)
        return false;
    double ran_before = seat->ran_before;
    seat->window_start = now;
    seat->ran_before = os_thread_seconds();
    return seat->ran_before - ran_before < LEAST_RUNNING * awake;
}

/* A scheduler may wake a thread on its waker's CPU, and leave the two there for a fifth of a second. */
static void leave_callers_cpu(const struct pinning *pinning, struct seat *seat, double now)
{
    int cpu = os_current_cpu();
    if (cpu != atomic_load_explicit(&pinning->caller_cpu, memory_order_relaxed) ||
        now - seat->moved_at < MOVE_SECONDS)
        return;
    os_leave_cpu(cpu);
    seat->moved_at = os_seconds();
}

void pinning_review(struct pinning *pinning, unsigned thread, double now, double slept)
{
    struct seat *seat = &pinning->seats[thread];
    if (seat->pinned) {
        if (is_crowded(seat, now, slept))
            set_pinned(pinning, seat, false, now);
    } else if (pinning->enabled && now >= seat->retry_at) {
        set_pinned(pinning, seat, true, now);
    } else {
        leave_callers_cpu(pinning, seat, now);
    }
}
