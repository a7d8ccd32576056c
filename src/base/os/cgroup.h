/* The limits that control groups, version 1 or 2, put on this process. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Each is the tightest limit of the group and its ancestors, or UINT64_MAX where there is none. */
struct cgroup_limits {
    uint64_t cores;
    uint64_t memory;
    uint64_t memory_room; /* below the limit, counting page cache as free */
};

/* `root` goes before /proc and /sys, so that tests can supply their own. */
struct cgroup_limits cgroup_limits(const char *root);

/* Reads the number after `label`, from the first line that starts with the label in a file of /proc or /sys.
 * Leaves *out alone when there is none. */
bool proc_read_number(const char *folder, const char *name, const char *label, uint64_t *out);
