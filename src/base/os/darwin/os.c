#include "base/os/os.h"

#include "base/arith.h"

#include <fcntl.h>
#include <mach/mach.h>
#include <malloc/malloc.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/sysctl.h>

/* Returns 0 for an unknown name. A 32-bit value fills the low half, since every Mac is little-endian. */
static uint64_t read_sysctl(const char *name)
{
    uint64_t value = 0;
    return sysctlbyname(name, &value, &(size_t){sizeof value}, NULL, 0) == 0 ? value : 0;
}

static task_vm_info_data_t own_memory(void)
{
    task_vm_info_data_t info = {0};
    task_info(mach_task_self(), TASK_VM_INFO, (task_info_t)&info,
              &(mach_msg_type_number_t){TASK_VM_INFO_COUNT});
    return info;
}

/* Every operation would wait for an efficiency core, so only the performance cores count. */
unsigned os_core_count(void)
{
    uint64_t cores = read_sysctl("hw.perflevel0.physicalcpu");
    if (!cores)
        cores = read_sysctl("hw.physicalcpu");
    return (unsigned)MAX(cores, 1);
}

bool os_has_arm_dot_products(void)
{
    return read_sysctl("hw.optional.arm.FEAT_DotProd");
}

/* macOS has no thread affinity. */
bool os_get_affinity(pthread_t thread, struct id_set *cpus)
{
    (void)thread, (void)cpus;
    return false;
}

bool os_set_affinity(pthread_t thread, const struct id_set *cpus)
{
    (void)thread, (void)cpus;
    return false;
}

int os_current_cpu(void)
{
    return -1;
}

void os_leave_cpu(int cpu)
{
    (void)cpu;
}

/* Available pages are those that need no compressing or swapping: free, file-backed and purgeable ones. The
 * kernel counts speculative pages as both free and file-backed, so they are subtracted once. */
struct system_memory os_system_memory(void)
{
    vm_statistics64_data_t pages = {0};
    vm_size_t page = 0;
    mach_port_t host = mach_host_self();
    host_page_size(host, &page);
    host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages,
                      &(mach_msg_type_number_t){HOST_VM_INFO64_COUNT});
    mach_port_deallocate(mach_task_self(), host);
    uint64_t count = saturating_sub(pages.free_count, pages.speculative_count) + pages.external_page_count +
                     pages.purgeable_count;
    return (struct system_memory){read_sysctl("hw.memsize"), count * page};
}

struct process_memory os_process_memory(void)
{
    struct system_memory system = os_system_memory();
    return (struct process_memory){system.total, own_memory().internal, .room = system.available};
}

uint64_t os_peak_rss(void)
{
    return own_memory().resident_size_peak;
}

/* There are no huge pages to ask for, and no NUMA nodes. */
void *os_map(size_t bytes)
{
    void *start = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

void os_populate(void *memory, size_t bytes)
{
    (void)memory, (void)bytes;
}

/* After madvise the pages would stay resident until memory is short. */
void os_discard(void *memory, size_t bytes)
{
    (void)mmap(memory, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_FIXED, -1, 0);
}

void os_trim_heap(void)
{
    malloc_zone_pressure_relief(NULL, 0);
}

/* On macOS, malloc has a heap for each core and not for each thread. */
void os_share_heap(void)
{
}

int os_socket(int family)
{
    int fd = socket(family, SOCK_STREAM, 0);
    if (fd >= 0) {
        fcntl(fd, F_SETFD, FD_CLOEXEC);
        fcntl(fd, F_SETFL, O_NONBLOCK);
    }
    return fd;
}

/* poll reports the end of the peer's stream as POLLHUP, but only if POLLIN was requested. */
bool os_peer_closed(int socket)
{
    struct pollfd watch = {socket, .events = POLLIN};
    return poll(&watch, 1, 0) > 0 && watch.revents & (POLLHUP | POLLERR | POLLNVAL);
}
