/* Giving memory back when other programs need it, so that the kernel kills neither them nor us.
 *
 * Cached weights go first, and then idle prefixes. Both are only speed, and both return when there is room.
 */
#pragma once

#include "sluice.h"

struct engine;

struct pressure {
    uint64_t keep_free; /* of the machine's memory, or of the cgroup's */
    /* While the process could hold this much, nobody has taken what its budget counts on. So a budget that
     * fills a cgroup is used to the full. */
    uint64_t undisturbed;
    double due; /* of the next look */
};

/* Zero is the default `keep_free`. Any other is kept free even of the budget itself. */
struct pressure pressure_create(uint64_t budget, uint64_t keep_free);

/* Looks at the memory and the disk if that is due. Call it between layers or passes, on an engine that has
 * started. */
void pressure_relieve(struct engine *engine);

/* Seconds until the next look is due. */
double pressure_pause(const struct pressure *pressure);
