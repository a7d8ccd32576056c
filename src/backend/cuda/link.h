/* The driver's copy queue with two additions: a limit on its rate, and a watchdog. */
#pragma once

#include "backend/cuda/driver.h"

/* Notices that a GPU has stopped answering. Only the time that is spent watching counts, since the process
 * may have been stopped or busy in between. */
struct watchdog {
    uint64_t progress;
    double last_look, stalled;
};

/* Call it while waiting, with a count that rises as the GPU gets on. In the end it fails the driver. */
void watchdog_look(struct watchdog *watchdog, struct driver *driver, uint64_t progress);

struct gpu_link {
    struct copy_queue copies; /* first, so that it can be cast back to this */
    struct driver *driver;
    double limit;           /* bytes a second, or zero */
    double busy_until;      /* when a link of that rate would be through with the copies so far */
    double due[MARK_LIMIT]; /* the same for each mark that is under way */
    fence marked, passed;
    struct watchdog watchdog;
};

void link_init(struct gpu_link *link, const struct gpu_info *gpu);
