/* How long to spin before sleeping. Spinning spares a wake-up while the core has nothing else to do. But a
 * spin that loses the core shows that something else wants it, and on a small virtual machine that is often
 * the host's thread for the very read that is being waited for. Then spins are kept short for a while. */
#pragma once

#include "base/os/os.h"

#include <stdbool.h>

/* Each thread has its own, and keeps it from wait to wait. It starts zeroed. */
struct spin {
    double start, last, contended_until;
};

static inline void spin_begin(struct spin *spin)
{
    spin->start = spin->last = os_seconds();
}

/* Call it every few microseconds. */
static inline bool spin_may_continue(struct spin *spin, double most_seconds)
{
    const double lost_core = 2e-4, short_spin = 5e-5, remembered = 0.1;
    double now = os_seconds();
    if (now - spin->last > lost_core)
        spin->contended_until = now + remembered;
    spin->last = now;
    return now - spin->start < (now < spin->contended_until ? short_spin : most_seconds);
}
