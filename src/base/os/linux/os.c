#include "base/os/os.h"

#include "base/arith.h"
#include "base/os/cgroup.h"
#include "base/os/topology.h"

#include <malloc.h>
#include <poll.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 * MIB, LEAST_INTERLEAVED = 64 * MIB };

bool os_get_affinity(pthread_t thread, struct id_set *cpus)
{
    return pthread_getaffinity_np(thread, sizeof *cpus, (cpu_set_t *)cpus) == 0;
}

bool os_set_affinity(pthread_t thread, const struct id_set *cpus)
{
    return pthread_setaffinity_np(thread, sizeof *cpus, (const cpu_set_t *)cpus) == 0;
}

/* Two threads on one core share its vector units and gain nothing, so count each core once. */
unsigned os_core_count(void)
{
    struct id_set allowed;
    uint64_t cores = os_get_affinity(pthread_self(), &allowed)
                         ? topology_core_count("", &allowed)
                         : (uint64_t)MAX(sysconf(_SC_NPROCESSORS_ONLN), 1);
    uint64_t quota = cgroup_limits("").cores;
    return (unsigned)MIN(cores, quota);
}

bool os_has_arm_dot_products(void)
{
#ifdef __aarch64__
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
}

int os_current_cpu(void)
{
    return sched_getcpu();
}

void os_leave_cpu(int cpu)
{
    cpu_set_t allowed;
    if (cpu < 0 || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    cpu_set_t others = allowed;
    CPU_CLR((size_t)cpu, &others);
    if (CPU_COUNT(&others) && sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

struct system_memory os_system_memory(void)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    uint64_t available_kib = (uint64_t)sysconf(_SC_AVPHYS_PAGES) * page / KIB;
    proc_read_number("/proc", "meminfo", "MemAvailable:", &available_kib);
    return (struct system_memory){(uint64_t)sysconf(_SC_PHYS_PAGES) * page, available_kib * KIB};
}

struct process_memory os_process_memory(void)
{
    uint64_t own_kib = 0;
    proc_read_number("/proc/self", "status", "RssAnon:", &own_kib);
    struct system_memory system = os_system_memory();
    struct cgroup_limits cgroup = cgroup_limits("");
    return (struct process_memory){.limit = MIN(system.total, cgroup.memory),
                                   .held = own_kib * KIB,
                                   .room = MIN(system.available, cgroup.memory_room)};
}

uint64_t os_peak_rss(void)
{
    /* getrusage would also count the program that started this one. */
    uint64_t kib = 0;
    proc_read_number("/proc/self", "status", "VmHWM:", &kib);
    return kib * KIB;
}

/* Every thread reads all over the weights, so pages that lay where they were first touched would leave some
 * nodes' bandwidth unused. A node with none of our CPUs is left out: it is far from every thread, and may be
 * a GPU's or an expander's memory. A policy that the user has set, as with numactl, stands. */
static void interleave(void *memory, size_t bytes)
{
    const long default_policy = 0, interleave_policy = 3, get_allowed = 4; /* MPOL_* in linux/mempolicy.h */
    const long mask_bits = ID_LIMIT + 1;                                   /* the kernel takes one fewer */
    int policy = 0;
    struct id_set cpus, nodes = {0};
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0L, NULL, 0L) != 0 || policy != default_policy ||
        syscall(SYS_get_mempolicy, NULL, &nodes, mask_bits, NULL, get_allowed) != 0 ||
        !os_get_affinity(pthread_self(), &cpus))
        return;
    nodes = topology_local_nodes("", &cpus, &nodes);
    if (id_set_count(&nodes) > 1)
        syscall(SYS_mbind, memory, bytes, interleave_policy, &nodes, mask_bits, 0L);
}

void *os_map(size_t bytes)
{
    bytes = round_up(bytes, (size_t)sysconf(_SC_PAGESIZE));
    size_t slack = bytes >= HUGE_PAGE ? HUGE_PAGE : 0;
    char *start =
        mmap(NULL, bytes + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    /* A direct read that is under way during a fork could land in the child's copy of a page. */
    madvise(start, bytes + slack, MADV_DONTFORK);
    if (!slack)
        return start;

    /* Trim the slack, so that the mapping starts at a huge page boundary. */
    size_t head = -(uintptr_t)start % HUGE_PAGE;
    if (head)
        munmap(start, head);
    munmap(start + head + bytes, slack - head);
    madvise(start + head, bytes, MADV_HUGEPAGE);
    if (bytes >= LEAST_INTERLEAVED)
        interleave(start + head, bytes);
    return start + head;
}

void os_populate(void *memory, size_t bytes)
{
    const int populate_write = 23; /* MADV_POPULATE_WRITE, which headers before Linux 5.14 lack */
    size_t lead = (uintptr_t)memory % (size_t)sysconf(_SC_PAGESIZE);
    madvise((char *)memory - lead, lead + bytes, populate_write);
}

void os_discard(void *memory, size_t bytes)
{
    madvise(memory, bytes, MADV_DONTNEED);
}

void os_trim_heap(void)
{
#ifdef __GLIBC__
    malloc_trim(0);
#endif
}

void os_share_heap(void)
{
#ifdef __GLIBC__
    mallopt(M_ARENA_MAX, 1);
#endif
}

int os_socket(int family)
{
    return socket(family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

bool os_peer_closed(int socket)
{
    return poll(&(struct pollfd){socket, .events = POLLRDHUP}, 1, 0) > 0;
}
