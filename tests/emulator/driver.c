/* An emulated GPU, linked in place of the real driver. It is as strict as a GPU may be: fresh memory holds
 * NaNs, the host cannot touch it, and nothing runs until it is waited for. The environment configures it:
 *
 *     EMULATED_GPU_MIB          its memory
 *     EMULATED_GPU_HELD_MIB     what another program holds of that from the start
 *     EMULATED_GPU_TAKEN_MIB    what another program takes once Sluice has looked
 *     EMULATED_GPU_INTEGRATED   1 if it shares the host's memory
 *     EMULATED_GPU_CODE         the architecture of its kernels, or 0 if it can run none
 *     EMULATED_GPU_LAUNCHES     it fails after so many launches
 *     EMULATED_GPU_HANGS        it stops answering after so many launches and copies
 *     EMULATED_GPU_FLAG_SECONDS how long its kernels wait for a flag
 *     EMULATED_GPU_LINK         the bandwidth of its copies, in bytes a second
 *     EMULATED_GPU_REPLAYS      a file, to which it appends its launches, and how many were in graphs
 *     EMULATED_GPU_PEAK         a file, to which it appends its peak memory */
#include "emulator.h"

#include "backend/cuda/driver.h"
#include "base/array.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CONTEXT_BYTES = 8 * MIB, ADDRESS_GRANULES = 1 << 14, QUEUE_LIMIT = 1000 };

struct graph {
    uint32_t count;
    struct launch launches[];
};

/* A copy of no bytes stands for a mark. */
struct copy {
    void *to;
    const void *from;
    uint64_t bytes;
};

struct pin {
    const char *start, *end;
};

struct emulator {
    struct driver driver;
    uint64_t held, peak, taken, launches_left, answers_left, link_rate;
    char *mapping, *addresses;
    bool reserved[ADDRESS_GRANULES], mapped[ADDRESS_GRANULES];
    struct ARRAY_OF(struct pin) pins;
    struct ARRAY_OF(struct launch) launches;
    struct ARRAY_OF(struct copy) copies;
    size_t copied;
    uint64_t graphs, launched, replayed;
    uint64_t marked, passed, queries;
};

static void require(bool truth, const char *complaint)
{
    if (truth)
        return;
    fprintf(stderr, "emulator: %s\n", complaint);
    abort();
}

static uint64_t setting(const char *name, uint64_t fallback)
{
    const char *text = getenv(name);
    return text ? strtoull(text, NULL, 10) : fallback;
}

static size_t granule_of(const struct emulator *e, const void *address)
{
    return (size_t)((const char *)address - e->addresses) / GRANULE;
}

static void allow(const struct emulator *e, size_t first, size_t end, int access)
{
    for (size_t stop; first < end; first = stop + 1) {
        const bool *start = memchr(e->mapped + first, true, end - first);
        if (!start)
            return;
        first = (size_t)(start - e->mapped);
        for (stop = first; stop < end && e->mapped[stop];)
            stop++;
        mprotect(e->addresses + first * GRANULE, (stop - first) * GRANULE, access);
    }
}

static void allow_bytes(const struct emulator *e, const void *start, uint64_t bytes, int access)
{
    allow(e, granule_of(e, start), granule_of(e, (const char *)start + bytes - 1) + 1, access);
}

static uint64_t free_memory(struct driver *driver)
{
    struct emulator *e = (struct emulator *)driver;
    uint64_t others = setting("EMULATED_GPU_HELD_MIB", 0) * MIB;
    e->taken = others + setting("EMULATED_GPU_TAKEN_MIB", 0) * MIB;
    return saturating_sub(driver->gpu.memory, e->held + others);
}

static bool start_emulator(struct driver *driver, sl_error *error)
{
    struct emulator *e = (struct emulator *)driver;
    e->peak = e->held = CONTEXT_BYTES;
    e->taken = setting("EMULATED_GPU_HELD_MIB", 0) * MIB;
    driver->code_arch = (uint32_t)setting("EMULATED_GPU_CODE", 75);
    return driver->code_arch ||
           FAIL(error, SL_ERROR_UNSUPPORTED, "the emulated GPU has no code; use --device cpu");
}

/* A granule that is never mapped follows each range. */
static buffer *reserve(struct driver *driver, uint64_t bytes)
{
    struct emulator *e = (struct emulator *)driver;
    require(e->held, "it has not been started");
    require(bytes && bytes % GRANULE == 0, "a reservation is not whole granules");
    for (size_t first = 0, count = bytes / GRANULE + 1; first + count <= ADDRESS_GRANULES; first++)
        if (!memchr(e->reserved + first, true, count)) {
            memset(e->reserved + first, true, count);
            return (buffer *)(e->addresses + first * GRANULE);
        }
    return NULL;
}

static void unreserve(struct driver *driver, buffer *start, uint64_t bytes)
{
    struct emulator *e = (struct emulator *)driver;
    require(!memchr(e->mapped + granule_of(e, start), true, bytes / GRANULE),
            "freed addresses are still mapped");
    memset(e->reserved + granule_of(e, start), false, bytes / GRANULE + 1);
}

static void set_mapped(struct emulator *e, buffer *start, uint64_t bytes, bool mapped)
{
    require(((uintptr_t)start | bytes) % GRANULE == 0, "a mapping is not whole granules");
    require(!memchr(e->mapped + granule_of(e, start), mapped, bytes / GRANULE), "mapped or unmapped twice");
    memset(e->mapped + granule_of(e, start), mapped, bytes / GRANULE);
    e->held = mapped ? e->held + bytes : e->held - bytes;
    e->peak = MAX(e->peak, e->held);
}

static bool map(struct driver *driver, buffer *start, uint64_t bytes)
{
    struct emulator *e = (struct emulator *)driver;
    if (e->held + e->taken + bytes > driver->gpu.memory)
        return false;
    set_mapped(e, start, bytes, true);
    mprotect(start, bytes, PROT_READ | PROT_WRITE);
    memset(start, 0xff, bytes);
    mprotect(start, bytes, PROT_NONE);
    return true;
}

static void unmap(struct driver *driver, buffer *start, uint64_t bytes)
{
    set_mapped((struct emulator *)driver, start, bytes, false);
    madvise(start, bytes, MADV_DONTNEED);
}

static buffer *pin(struct copy_queue *copies, void *memory, uint64_t bytes)
{
    struct emulator *e = (struct emulator *)copies;
    require(ARRAY_PUSH(&e->pins, ((struct pin){memory, (char *)memory + bytes}), &(sl_error){0}),
            "no memory");
    return memory;
}

static struct pin *pin_around(struct emulator *e, const char *memory, uint64_t bytes)
{
    for (struct pin *p = e->pins.items; p < e->pins.items + e->pins.count; p++)
        if (p->start <= memory && memory + bytes <= p->end)
            return p;
    require(false, "the host's memory is not within one pinned region");
    return NULL;
}

static void unpin(struct copy_queue *copies, void *memory)
{
    struct emulator *e = (struct emulator *)copies;
    *pin_around(e, memory, 1) = e->pins.items[e->pins.count - 1];
    e->pins.count--;
}

static struct launch copy_launch(const struct launch *l)
{
    struct launch copy = *l;
    void *argument = malloc(emulator_argument_bytes(l->kernel));
    require(argument, "no memory");
    copy.argument = memcpy(argument, l->argument, emulator_argument_bytes(l->kernel));
    return copy;
}

static void launch(struct driver *driver, const struct launch *l)
{
    struct emulator *e = (struct emulator *)driver;
    require(l->grid.x && l->grid.y && l->grid.z && l->grid.y <= GRID_LIMIT && l->grid.z <= GRID_LIMIT,
            "a grid is out of bounds");
    require(l->shared_bytes <= driver->shared_bytes, "a block has too much shared memory");
    require(e->launches.count < QUEUE_LIMIT, "a launch would block");
    if (!e->launches_left--)
        driver->failure = "unspecified launch failure";
    e->launched++;
    if (!driver->failure)
        require(ARRAY_PUSH(&e->launches, copy_launch(l), &(sl_error){0}), "no memory");
}

static struct graph *create_graph(struct driver *driver, const struct launch *launches, uint32_t count)
{
    struct graph *graph = malloc(sizeof *graph + count * sizeof *launches);
    require(graph, "no memory");
    for (graph->count = 0; graph->count < count; graph->count++)
        graph->launches[graph->count] = copy_launch(&launches[graph->count]);
    ((struct emulator *)driver)->graphs++;
    return graph;
}

static void update_graph(struct driver *driver, struct graph *graph, uint32_t index, const struct launch *l)
{
    (void)driver;
    require(index < graph->count && graph->launches[index].kernel == l->kernel, "an update changes a kernel");
    free((void *)graph->launches[index].argument);
    graph->launches[index] = copy_launch(l);
}

static void launch_graph(struct driver *driver, struct graph *graph)
{
    for (uint32_t i = 0; i < graph->count; i++)
        launch(driver, &graph->launches[i]);
    ((struct emulator *)driver)->replayed += graph->count;
}

static void destroy_graph(struct driver *driver, struct graph *graph)
{
    for (uint32_t i = 0; i < graph->count; i++)
        free((void *)graph->launches[i].argument);
    free(graph);
    ((struct emulator *)driver)->graphs--;
}

static bool answers(struct emulator *e)
{
    return e->answers_left && e->answers_left--;
}

static bool is_idle(struct driver *driver)
{
    struct emulator *e = (struct emulator *)driver;
    struct launch *next = e->launches.items, *end = next + e->launches.count;
    allow(e, 0, ADDRESS_GRANULES, PROT_READ | PROT_WRITE);
    for (; next < end && (driver->failure || answers(e)); next++) {
        if (!driver->failure)
            emulator_run(next->kernel, next->grid, next->shared_bytes, next->argument);
        free((void *)next->argument);
    }
    allow(e, 0, ADDRESS_GRANULES, PROT_NONE);
    e->launches.count = (size_t)(end - next);
    if (next < end)
        memmove(e->launches.items, next, e->launches.count * sizeof *next);
    return next == end;
}

static void send_bytes(struct copy_queue *copies, buffer *to, const void *from, uint64_t bytes)
{
    struct emulator *e = (struct emulator *)copies;
    require(ARRAY_PUSH(&e->copies, ((struct copy){to, from, bytes}), &(sl_error){0}), "no memory");
}

static void retrieve_bytes(struct copy_queue *copies, void *to, const buffer *from, uint64_t bytes)
{
    send_bytes(copies, to, from, bytes);
}

static fence mark(struct copy_queue *copies)
{
    send_bytes(copies, NULL, NULL, 0);
    return ++((struct emulator *)copies)->marked;
}

static void run_copy(struct emulator *e, struct copy copy)
{
    bool sent = granule_of(e, copy.to) < ADDRESS_GRANULES;
    pin_around(e, sent ? copy.from : copy.to, copy.bytes);
    allow_bytes(e, sent ? copy.to : copy.from, copy.bytes, PROT_READ | PROT_WRITE);
    memcpy(copy.to, copy.from, copy.bytes);
    allow_bytes(e, sent ? copy.to : copy.from, copy.bytes, PROT_NONE);
    if (e->link_rate)
        usleep((useconds_t)(copy.bytes * 1000000 / e->link_rate));
}

/* Every third poll advances the copies by one mark. */
static bool passed(struct copy_queue *copies, fence wanted)
{
    struct emulator *e = (struct emulator *)copies;
    if (e->passed < wanted && ++e->queries % 3 == 0 && answers(e)) {
        for (; e->copies.items[e->copied].bytes; e->copied++)
            run_copy(e, e->copies.items[e->copied]);
        e->passed++;
        if (++e->copied == e->copies.count)
            e->copied = e->copies.count = 0;
    }
    return e->passed >= wanted || e->driver.failure;
}

static void append(const char *setting_name, uint64_t number)
{
    const char *path = getenv(setting_name);
    FILE *file = path ? fopen(path, "a") : NULL;
    if (file) {
        fprintf(file, "%llu\n", (unsigned long long)number);
        fclose(file);
    }
}

static void close_emulator(struct driver *driver)
{
    struct emulator *e = (struct emulator *)driver;
    require(e->held <= CONTEXT_BYTES && !e->pins.count && !e->graphs && !e->launches.count &&
                (!e->copies.count || driver->failure),
            "something was left behind");
    append("EMULATED_GPU_PEAK", e->peak);
    append("EMULATED_GPU_REPLAYS", e->launched);
    append("EMULATED_GPU_REPLAYS", e->replayed);
    munmap(e->mapping, (ADDRESS_GRANULES + 1ULL) * GRANULE);
    free(e->pins.items);
    free(e->launches.items);
    free(e->copies.items);
    free(e);
}

struct driver *driver_open(sl_error *error)
{
    struct emulator *e = allocate(1, sizeof *e, error);
    if (!e)
        return NULL;
    e->driver = (struct driver){.copies = {.pin = pin,
                                           .unpin = unpin,
                                           .send = send_bytes,
                                           .retrieve = retrieve_bytes,
                                           .mark = mark,
                                           .passed = passed},
                                .gpu = {.name = "emulated GPU",
                                        .major = 7,
                                        .minor = 5,
                                        .sm_count = 2,
                                        .memory = setting("EMULATED_GPU_MIB", 1024) * MIB,
                                        .integrated = setting("EMULATED_GPU_INTEGRATED", 0)},
                                .threads_per_sm = 1024,
                                .shared_bytes = EMULATED_SHARED_BYTES,
                                .patience = getenv("EMULATED_GPU_HANGS") ? 0.5 : 120,
                                .flag_patience = (double)setting("EMULATED_GPU_FLAG_SECONDS", 60),
                                .start = start_emulator,
                                .close = close_emulator,
                                .free_memory = free_memory,
                                .reserve = reserve,
                                .map = map,
                                .unmap = unmap,
                                .unreserve = unreserve,
                                .launch = launch,
                                .create_graph = create_graph,
                                .update_graph = update_graph,
                                .launch_graph = launch_graph,
                                .destroy_graph = destroy_graph,
                                .is_idle = is_idle};
    e->launches_left = setting("EMULATED_GPU_LAUNCHES", UINT64_MAX);
    e->answers_left = setting("EMULATED_GPU_HANGS", UINT64_MAX);
    e->link_rate = setting("EMULATED_GPU_LINK", 0);
    e->mapping = mmap(NULL, (ADDRESS_GRANULES + 1ULL) * GRANULE, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    require(e->mapping != MAP_FAILED, "no addresses");
    e->addresses = e->mapping + -(uintptr_t)e->mapping % GRANULE;
    madvise(e->addresses, (uint64_t)ADDRESS_GRANULES * GRANULE, MADV_HUGEPAGE);
    return &e->driver;
}
