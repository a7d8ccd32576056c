#include "base/os/os.h"

#include <sys/mman.h>
#include <sys/random.h>
#include <time.h>
#include <unistd.h>

unsigned id_set_count(const struct id_set *set)
{
    unsigned count = 0;
    for (unsigned i = 0; i < ID_LIMIT / 64; i++)
        count += (unsigned)__builtin_popcountll(set->words[i]);
    return count;
}

uint64_t os_available_memory(void)
{
    struct process_memory memory = os_process_memory();
    return memory.held + memory.room;
}

uint64_t os_random(void)
{
    uint64_t bits;
    return getentropy(&bits, sizeof bits) == 0 ? bits : os_microseconds();
}

uint64_t os_microseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (uint64_t)now.tv_sec * 1000000 + (uint64_t)now.tv_nsec / 1000;
}

static double seconds_on(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

double os_seconds(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

double os_thread_seconds(void)
{
    return seconds_on(CLOCK_THREAD_CPUTIME_ID);
}

void os_unmap(void *memory, size_t bytes)
{
    munmap(memory, bytes);
}
