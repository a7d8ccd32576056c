/* The limits that control groups, version 1 or 2, put on this process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* The tightest over all ancestors; UINT64_MAX where there is none. */
struct cgroup_limits {
    uint64_t cores;
    uint64_t memory;
    uint64_t memory_room; /* below the limit, counting page cache as free */
};

/* `root` goes before /proc and /sys, so that tests can supply their own. */
struct cgroup_limits cgroup_limits(const char *root);

/* The number after `label` on the first line of a kernel status file that starts with it. Leaves *out alone
 * when there is none. */
bool status_number(const char *folder, const char *name, const char *label, uint64_t *out);
