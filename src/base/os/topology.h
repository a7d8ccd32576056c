/* Which CPUs make up a physical core, how fast each core is, and which NUMA node it is in, as Linux lists
 * them in /sys. `root` goes before /proc and /sys, so that tests can supply their own. */
#pragma once

#include "base/os/os.h"

/* The physical cores that have an allowed CPU. */
unsigned topology_core_count(const char *root, const struct id_set *allowed);

/* Deals the allowed cores to `threads` shares of CPUs, fastest first, so that no two shares have a core in
 * common. Spare cores are dealt too unless they are slower, which leaves the scheduler room to keep two
 * processes apart.
 *
 * Returns false if threads should not be pinned: there are more of them than cores, or a CPU quota below the
 * cores shows that others use those too. */
bool topology_share_cores(const char *root, const struct id_set *allowed, unsigned threads,
                          struct id_set *shares);

/* Those of `nodes` that have an allowed CPU. */
struct id_set topology_local_nodes(const char *root, const struct id_set *allowed,
                                   const struct id_set *nodes);
