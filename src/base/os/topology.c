#include "base/os/topology.h"

#include "base/arith.h"
#include "base/os/cgroup.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

struct cpu {
    uint32_t id;
    uint32_t core;  /* the lowest id among its siblings */
    uint64_t speed; /* only for comparing; zero if it is unknown */
};

static uint64_t read_cpu_number(const char *root, unsigned cpu, const char *name, uint64_t otherwise)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/sys/devices/system/cpu/cpu%u", root, cpu);
    proc_read_number(folder, name, "", &otherwise);
    return otherwise;
}

static uint32_t core_of(const char *root, unsigned cpu)
{
    return (uint32_t)MIN(read_cpu_number(root, cpu, "topology/thread_siblings_list", cpu), cpu);
}

unsigned topology_core_count(const char *root, const struct id_set *allowed)
{
    struct id_set cores = {0};
    for (unsigned cpu = 0; cpu < ID_LIMIT; cpu++)
        if (id_set_has(allowed, cpu))
            id_set_add(&cores, core_of(root, cpu));
    return id_set_count(&cores);
}

/* Returns whether the speeds differ. */
static bool read_speeds(const char *root, const char *name, struct cpu *cpus, unsigned count)
{
    bool differ = false;
    for (unsigned i = 0; i < count; i++) {
        cpus[i].speed = read_cpu_number(root, cpus[i].core, name, 0);
        differ |= cpus[i].speed != cpus[0].speed;
    }
    return differ;
}

static int faster_first(const void *left, const void *right)
{
    const struct cpu *a = left, *b = right;
    if (a->speed != b->speed)
        return a->speed < b->speed ? 1 : -1;
    return (int)a->core - (int)b->core;
}

/* Lists the allowed CPUs, fastest first and with siblings together. Where the kernel rates all of them alike,
 * their clock rates tell performance cores from efficiency cores. */
static unsigned list_cpus(const char *root, const struct id_set *allowed, struct cpu *cpus)
{
    unsigned count = 0;
    for (unsigned cpu = 0; cpu < ID_LIMIT; cpu++)
        if (id_set_has(allowed, cpu))
            cpus[count++] = (struct cpu){cpu, .core = core_of(root, cpu)};
    if (!read_speeds(root, "cpu_capacity", cpus, count))
        read_speeds(root, "cpufreq/cpuinfo_max_freq", cpus, count);
    qsort(cpus, count, sizeof *cpus, faster_first);
    return count;
}

bool topology_share_cores(const char *root, const struct id_set *allowed, unsigned threads,
                          struct id_set *shares)
{
    unsigned cores = topology_core_count(root, allowed);
    if (!threads || threads > cores || cgroup_limits(root).cores < cores)
        return false;
    struct cpu cpus[ID_LIMIT];
    unsigned count = list_cpus(root, allowed, cpus);
    for (unsigned i = 0; i < threads; i++)
        shares[i] = (struct id_set){0};
    uint64_t least_speed = 0;
    for (unsigned i = 0, rank = 0; i < count && cpus[i].speed >= least_speed; i++) {
        rank += i && cpus[i].core != cpus[i - 1].core;
        id_set_add(&shares[rank % threads], cpus[i].id);
        /* Cores of one kind differ by a few percent in their highest clock rates. */
        if (rank == threads - 1)
            least_speed = cpus[i].speed - cpus[i].speed / 8;
    }
    return true;
}

/* The node's CPUs are in a list such as "0-15,32-47". */
static bool node_has_any(const char *root, unsigned node, const struct id_set *allowed)
{
    char path[PATH_MAX], list[4 * ID_LIMIT];
    snprintf(path, sizeof path, "%s/sys/devices/system/node/node%u/cpulist", root, node);
    FILE *file = fopen(path, "re");
    if (!file)
        return false;
    char *at = fgets(list, sizeof list, file);
    fclose(file);
    for (; at && isdigit((unsigned char)*at); at += *at == ',') {
        unsigned long first = strtoul(at, &at, 10), last = *at == '-' ? strtoul(at + 1, &at, 10) : first;
        for (unsigned long cpu = first; cpu <= last && cpu < ID_LIMIT; cpu++)
            if (id_set_has(allowed, (unsigned)cpu))
                return true;
    }
    return false;
}

struct id_set topology_local_nodes(const char *root, const struct id_set *allowed, const struct id_set *nodes)
{
    struct id_set local = {0};
    for (unsigned node = 0; node < ID_LIMIT; node++)
        if (id_set_has(nodes, node) && node_has_any(root, node, allowed))
            id_set_add(&local, node);
    return local;
}
