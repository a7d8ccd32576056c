#include "backend/cuda/link.h"

void watchdog_look(struct watchdog *watchdog, struct driver *driver, uint64_t progress)
{
    const double longest_gap = 0.1;
    double now = os_seconds();
    watchdog->stalled += MIN(now - watchdog->last_look, longest_gap);
    if (progress != watchdog->progress)
        watchdog->stalled = 0;
    watchdog->progress = progress;
    watchdog->last_look = now;
    if (watchdog->stalled > driver->patience && !driver->failure) {
        driver->failure = "it has stopped answering";
        driver->hung = true;
    }
}

static struct gpu_link *link_of(struct copy_queue *copies)
{
    return (struct gpu_link *)copies;
}

static struct copy_queue *driver_copies(struct copy_queue *copies)
{
    return &link_of(copies)->driver->copies;
}

static buffer *pin(struct copy_queue *copies, void *memory, uint64_t bytes)
{
    return driver_copies(copies)->pin(driver_copies(copies), memory, bytes);
}

static void unpin(struct copy_queue *copies, void *memory)
{
    driver_copies(copies)->unpin(driver_copies(copies), memory);
}

/* The bytes go at full speed, but do not count as there until a link of the limit's rate would have them. */
static void occupy(struct gpu_link *link, uint64_t bytes)
{
    if (link->limit)
        link->busy_until = fmax(link->busy_until, os_seconds()) + (double)bytes / link->limit;
}

static void send_bytes(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    occupy(link_of(copies), bytes);
    driver_copies(copies)->send(driver_copies(copies), to, from, bytes);
}

static void retrieve_bytes(struct copy_queue *copies, void *to, const buffer *from, uint64_t bytes)
{
    occupy(link_of(copies), bytes);
    driver_copies(copies)->retrieve(driver_copies(copies), to, from, bytes);
}

static bool passed(struct copy_queue *copies, fence mark)
{
    struct gpu_link *link = link_of(copies);
    while (link->passed < mark) {
        if (link->limit && os_seconds() < link->due[(link->passed + 1) % MARK_LIMIT])
            return false;
        if (!driver_copies(copies)->passed(driver_copies(copies), link->passed + 1)) {
            watchdog_look(&link->watchdog, link->driver, link->passed);
            return false;
        }
        link->passed++;
    }
    return true;
}

static fence mark(struct copy_queue *copies)
{
    struct gpu_link *link = link_of(copies);
    while (!passed(copies, saturating_sub(link->marked + 1, MARK_LIMIT)))
        ;
    link->marked = driver_copies(copies)->mark(driver_copies(copies));
    link->due[link->marked % MARK_LIMIT] = link->busy_until;
    return link->marked;
}

void link_init(struct gpu_link *link, const struct gpu_info *gpu)
{
    *link = (struct gpu_link){{pin, unpin, send_bytes, retrieve_bytes, mark, passed, gpu->link_rate},
                              gpu->driver,
                              .limit = (double)gpu->link_limit};
}
