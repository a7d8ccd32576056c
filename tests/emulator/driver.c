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
 *     EMULATED_GPU_FLAGS        0 if it cannot wait for a flag
 *     EMULATED_GPU_LINK         the bandwidth of its copies, in bytes a second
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

/* One with a flag only waits for that. */
struct launch {
    enum kernel kernel;
    struct launch_grid grid;
    uint32_t shared_bytes;
    void *argument;
    const _Atomic uint32_t *flag;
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

static void launch(struct driver *driver, enum kernel kernel, struct launch_grid grid, uint32_t shared_bytes,
                   const void *argument)
{
    struct emulator *e = (struct emulator *)driver;
    require(grid.x && grid.y && grid.z && grid.y < 1 << 16 && grid.z < 1 << 16, "a grid is out of bounds");
    require(shared_bytes <= driver->shared_bytes, "a block has too much shared memory");
    require(e->launches.count < QUEUE_LIMIT, "a launch would block");
    if (!e->launches_left--)
        driver->failure = "unspecified launch failure";
    if (driver->failure)
        return;
    struct launch later = {kernel, grid, shared_bytes, .argument = malloc(emulator_argument_bytes(kernel))};
    require(later.argument && ARRAY_PUSH(&e->launches, later, &(sl_error){0}), "no memory");
    memcpy(later.argument, argument, emulator_argument_bytes(kernel));
}

static bool await_word(struct driver *driver, const buffer *word)
{
    struct emulator *e = (struct emulator *)driver;
    if (!setting("EMULATED_GPU_FLAGS", 1) || driver->failure)
        return false;
    pin_around(e, (const char *)word, sizeof(uint32_t));
    require(ARRAY_PUSH(&e->launches, (struct launch){.flag = (const _Atomic uint32_t *)word}, &(sl_error){0}),
            "no memory");
    return true;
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
    for (; next < end && (driver->failure || (next->flag ? *next->flag : answers(e))); next++) {
        if (!next->flag && !driver->failure)
            emulator_run(next->kernel, next->grid, next->shared_bytes, next->argument);
        free(next->argument);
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

static void close_emulator(struct driver *driver)
{
    struct emulator *e = (struct emulator *)driver;
    require(e->held <= CONTEXT_BYTES && !e->pins.count && !e->launches.count &&
                (!e->copies.count || driver->failure),
            "something was left behind");
    const char *path = getenv("EMULATED_GPU_PEAK");
    FILE *file = path ? fopen(path, "a") : NULL;
    if (file) {
        fprintf(file, "%llu\n", (unsigned long long)e->peak);
        fclose(file);
    }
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
                                .start = start_emulator,
                                .close = close_emulator,
                                .free_memory = free_memory,
                                .reserve = reserve,
                                .map = map,
                                .unmap = unmap,
                                .unreserve = unreserve,
                                .launch = launch,
                                .await_word = await_word,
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
