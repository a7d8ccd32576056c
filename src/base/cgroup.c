#include "base/cgroup.h"

#include "base/arith.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LINE_LIMIT = 1024 };

static FILE *open_in(const char *folder, const char *name)
{
    char path[PATH_MAX];
    return snprintf(path, sizeof path, "%s/%s", folder, name) < (int)sizeof path ? fopen(path, "re") : NULL;
}

/* The text after `label`, in `line`; NULL unless it starts with a digit. "max" and "-1" mean no limit. */
static const char *find_digits(const char *folder, const char *name, const char *label, char *line)
{
    FILE *file = open_in(folder, name);
    if (!file)
        return NULL;
    const char *text = NULL;
    while (!text && fgets(line, LINE_LIMIT, file))
        if (strncmp(line, label, strlen(label)) == 0)
            text = line + strlen(label);
    fclose(file);
    text = text ? text + strspn(text, " \t") : "";
    return isdigit((unsigned char)*text) ? text : NULL;
}

bool status_number(const char *folder, const char *name, const char *label, uint64_t *out)
{
    char line[LINE_LIMIT];
    const char *digits = find_digits(folder, name, label, line);
    if (digits)
        *out = strtoull(digits, NULL, 10);
    return digits != NULL;
}

static void limit_memory(struct cgroup_limits *limits, const char *group)
{
    static const struct {
        const char *limit, *usage, *active_cache, *inactive_cache;
    } files[] = {
        {"memory.max", "memory.current", "active_file ", "inactive_file "},
        {"memory.high", "memory.current", "active_file ", "inactive_file "},
        {"memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file ", "total_inactive_file "},
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        uint64_t limit, usage = 0, active = 0, inactive = 0;
        if (!status_number(group, files[i].limit, "", &limit))
            continue;
        status_number(group, files[i].usage, "", &usage);
        status_number(group, "memory.stat", files[i].active_cache, &active);
        status_number(group, "memory.stat", files[i].inactive_cache, &inactive);
        uint64_t room = saturating_sub(limit, saturating_sub(usage, active + inactive));
        limits->memory_room = MIN(limits->memory_room, room);
    }
}

static void limit_cores(struct cgroup_limits *limits, const char *group)
{
    char line[LINE_LIMIT], *rest;
    uint64_t quota = 0, period = 0;
    const char *both = find_digits(group, "cpu.max", "", line);
    if (both) {
        quota = strtoull(both, &rest, 10);
        period = strtoull(rest, NULL, 10);
    } else if (status_number(group, "cpu.cfs_quota_us", "", &quota)) {
        status_number(group, "cpu.cfs_period_us", "", &period);
    }
    /* Round down: a thread that is throttled holds up all the others. */
    if (period)
        limits->cores = MIN(limits->cores, MAX(quota / period, 1));
}

/* A container may see its own group at the mount's top, under a path that does not exist there. Walking all
 * the way up covers that too. */
static void visit_ancestors(struct cgroup_limits *limits, const char *root, const char *controllers,
                            const char *path)
{
    char group[PATH_MAX];
    int top = snprintf(group, sizeof group, "%s/sys/fs/cgroup/%s", root, controllers);
    if (top >= (int)sizeof group)
        return;
    snprintf(group + top, sizeof group - (size_t)top, "%s/", path);
    for (char *slash; (slash = strrchr(group + top, '/'));) {
        *slash = '\0';
        limit_memory(limits, group);
        limit_cores(limits, group);
    }
}

struct cgroup_limits cgroup_limits(const char *root)
{
    struct cgroup_limits limits = {UINT64_MAX, UINT64_MAX};
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return limits;
    for (char line[LINE_LIMIT]; fgets(line, sizeof line, file);) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        const char *path = strsep(&rest, "\n");
        if (path)
            visit_ancestors(&limits, root, controllers, path);
    }
    fclose(file);
    return limits;
}
