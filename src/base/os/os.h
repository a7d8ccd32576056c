/* Cores, memory, clocks and sockets, as the operating system provides them. os.c has the portable part, and
 * linux/ and darwin/ have the rest. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { ID_LIMIT = 1024 };

/* A set of CPUs or of NUMA nodes, in the layout of Linux's masks. */
struct id_set {
    uint64_t words[ID_LIMIT / 64];
};

static inline bool id_set_has(const struct id_set *set, unsigned id)
{
    return id < ID_LIMIT && set->words[id / 64] >> id % 64 & 1;
}

static inline void id_set_add(struct id_set *set, unsigned id)
{
    set->words[id / 64] |= (uint64_t)1 << id % 64;
}

unsigned id_set_count(const struct id_set *set);

/* The CPUs that a thread may run on. Both fail where threads have no affinity. */
bool os_get_affinity(pthread_t thread, struct id_set *cpus);
bool os_set_affinity(pthread_t thread, const struct id_set *cpus);

/* The physical cores that this process may run on, capped by its CPU quota. */
unsigned os_core_count(void);

bool os_has_arm_dot_products(void);

/* The CPU that this thread is on, or a negative number. */
int os_current_cpu(void);

/* Moves this thread to any other CPU that it may use, without pinning it there. */
void os_leave_cpu(int cpu);

/* Memory as limited by both the machine and every cgroup that the process is in. */
struct process_memory {
    uint64_t limit; /* for this process and the others that share the limit */
    uint64_t held;  /* this process's anonymous pages */
    uint64_t room;  /* free memory, and caches that the kernel can drop */
};
struct process_memory os_process_memory(void);

/* The most that the process could hold now: held + room. */
uint64_t os_available_memory(void);

uint64_t os_peak_rss(void);

/* The whole machine's memory, ignoring cgroups. */
struct system_memory {
    uint64_t total, available;
};
struct system_memory os_system_memory(void);

/* For seeds and names, and not for secrets. */
uint64_t os_random(void);

/* Wall-clock time since 1970. */
uint64_t os_microseconds(void);

/* Seconds on a monotonic clock. */
double os_seconds(void);

/* The seconds for which this thread has run. */
double os_thread_seconds(void);

/* Maps zeroed pages, huge ones where possible, that cost nothing until touched. A large mapping is
 * interleaved over the NUMA nodes that this thread may run on. Returns NULL on failure. */
void *os_map(size_t bytes);
void os_unmap(void *memory, size_t bytes);

/* Faults the pages in now, if the system can, without changing their contents. */
void os_populate(void *memory, size_t bytes);

/* Returns the pages to the system, and keeps the addresses mapped. */
void os_discard(void *memory, size_t bytes);

/* Returns the freed memory that malloc still holds to the system. */
void os_trim_heap(void);

/* Makes all threads use one malloc arena. With an arena for each thread, each would stay at its peak size. */
void os_share_heap(void);

/* A non-blocking, close-on-exec stream socket, or -1. */
int os_socket(int family);

/* Whether the other end has closed, even if some of what it sent is unread. */
bool os_peer_closed(int socket);
