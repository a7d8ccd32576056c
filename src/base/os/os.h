/* What the process may use and does use, as the operating system sees it. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The physical cores that this process may run on, capped by its CPU quota. */
unsigned os_core_count(void);

bool os_has_arm_dot_products(void);

/* The CPU that this thread is on, or a negative number. */
int os_current_cpu(void);

/* Moves this thread to any other CPU that it may use, without tying it there. */
void os_leave_cpu(int cpu);

/* Within the machine's memory and every cgroup limit. */
struct process_memory {
    uint64_t limit; /* for it and its neighbours together */
    uint64_t held;  /* by it, that the kernel cannot drop */
    uint64_t room;  /* that is free, or that the kernel can drop */
};
struct process_memory os_process_memory(void);

/* What the process could hold in all. */
uint64_t os_available_memory(void);

uint64_t os_peak_rss(void);

/* The whole system's, whatever this process's limits are. */
struct system_memory {
    uint64_t total, available;
};
struct system_memory os_system_memory(void);

/* For seeds and names, and not for secrets. */
uint64_t os_random(void);

/* Since 1970. */
uint64_t os_microseconds(void);

/* Seconds on a monotonic clock. */
double os_seconds(void);

/* Zeroed pages, huge where they can be, that cost nothing until touched. NULL on failure. */
void *os_map(size_t bytes);
void os_unmap(void *memory, size_t bytes);

/* Gets the pages now, if the system can, and leaves their contents alone. */
void os_populate(void *memory, size_t bytes);

/* Gives the pages back and keeps the addresses. */
void os_discard(void *memory, size_t bytes);

/* Gives back what the C library holds of freed memory. */
void os_trim_heap(void);

/* Has all threads use one heap, since each heap of their own would keep its peak. */
void os_share_heap(void);

/* A stream socket that neither blocks nor passes to child programs, or -1. */
int os_socket(int family);

/* Whether the other end has closed, even if some of what it sent is unread. */
bool os_peer_has_left(int socket);
