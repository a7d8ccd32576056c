#include "base/os/cgroup.h"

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

/* Returns the text after `label`, read into `line`, or NULL unless it is a number. "max" and "-1" mean no
 * limit. */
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

bool proc_read_number(const char *folder, const char *name, const char *label, uint64_t *out)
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
        const char *limit, *label, *usage, *active_cache, *inactive_cache;
    } files[] = {
        {"memory.max", "", "memory.current", "active_file ", "inactive_file "},
        {"memory.high", "", "memory.current", "active_file ", "inactive_file "},
        {"memory.limit_in_bytes", "", "memory.usage_in_bytes", "total_active_file ", "total_inactive_file "},
        /* This limit includes those of the ancestors that a container cannot see. */
        {"memory.stat", "hierarchical_memory_limit ", "memory.usage_in_bytes", "total_active_file ",
         "total_inactive_file "},
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        uint64_t limit, usage = 0, active = 0, inactive = 0;
        if (!proc_read_number(group, files[i].limit, files[i].label, &limit))
            continue;
        proc_read_number(group, files[i].usage, "", &usage);
        proc_read_number(group, "memory.stat", files[i].active_cache, &active);
        proc_read_number(group, "memory.stat", files[i].inactive_cache, &inactive);
        uint64_t room = saturating_sub(limit, saturating_sub(usage, active + inactive));
        limits->memory = MIN(limits->memory, limit);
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
    } else if (proc_read_number(group, "cpu.cfs_quota_us", "", &quota)) {
        proc_read_number(group, "cpu.cfs_period_us", "", &period);
    }
    /* Round down: a thread that is throttled holds up all the others. */
    if (period)
        limits->cores = MIN(limits->cores, MAX(quota / period, 1));
}

/* Whether a comma-separated list has the name. */
static bool is_listed(const char *list, const char *name)
{
    while (*list) {
        size_t length = strcspn(list, ",");
        if (length == strlen(name) && memcmp(list, name, length) == 0)
            return true;
        list += length + strspn(list + length, ",");
    }
    return false;
}

/* Returns this process's group, read into `line`. `controller` names a version 1 hierarchy, or is NULL for
 * version 2. */
static const char *find_group(const char *root, const char *controller, char *line)
{
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return NULL;
    const char *group = NULL;
    while (!group && fgets(line, LINE_LIMIT, file)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && (controller ? is_listed(controllers, controller) : !*controllers))
            group = strsep(&rest, "\n");
    }
    fclose(file);
    return group;
}

struct cgroup_mount {
    const char *top; /* the group that is at the mount point: in a container, often its own */
    const char *point, *type, *options;
};

static bool parse_mount(char *line, struct cgroup_mount *mount)
{
    char *system = strstr(line, " - ");
    if (!system)
        return false;
    *system = '\0';
    system += strlen(" - ");
    for (int field = 0; field < 3; field++)
        strsep(&line, " ");
    mount->top = strsep(&line, " ");
    mount->point = strsep(&line, " ");
    mount->type = strsep(&system, " ");
    strsep(&system, " ");
    mount->options = strsep(&system, "\n");
    return mount->point && mount->options;
}

static void visit_ancestors(struct cgroup_limits *limits, const char *root, struct cgroup_mount mount,
                            const char *controller)
{
    char line[LINE_LIMIT], folder[PATH_MAX];
    const char *group = find_group(root, controller, line);
    int start = snprintf(folder, sizeof folder, "%s%s", root, mount.point);
    if (!group || start >= (int)sizeof folder)
        return;
    size_t top = strlen(mount.top);
    if (strncmp(group, mount.top, top) == 0 && (!group[top] || group[top] == '/'))
        group += top;
    snprintf(folder + start, sizeof folder - (size_t)start, "%s/", group);
    for (char *slash; (slash = strrchr(folder + start, '/'));) {
        *slash = '\0';
        limit_memory(limits, folder);
        limit_cores(limits, folder);
    }
}

struct cgroup_limits cgroup_limits(const char *root)
{
    static const char *const controllers[] = {"memory", "cpu"};
    struct cgroup_limits limits = {UINT64_MAX, UINT64_MAX, UINT64_MAX};
    FILE *file = open_in(root, "proc/self/mountinfo");
    if (!file)
        return limits;
    for (char line[LINE_LIMIT]; fgets(line, sizeof line, file);) {
        struct cgroup_mount mount;
        if (!parse_mount(line, &mount))
            continue;
        if (strcmp(mount.type, "cgroup2") == 0)
            visit_ancestors(&limits, root, mount, NULL);
        for (size_t i = 0; i < COUNT_OF(controllers); i++)
            if (strcmp(mount.type, "cgroup") == 0 && is_listed(mount.options, controllers[i]))
                visit_ancestors(&limits, root, mount, controllers[i]);
    }
    fclose(file);
    return limits;
}
