/* The memory's ceiling: all threads read a span that is far larger than the caches. */
#include "base/os/os.h"
#include "base/os/thread.h"
#include "base/pool.h"
#include "plan/probe/ceilings.h"

#include <string.h>

enum { LINE_BYTES = 64, TASK_LIMIT = 2 * MIB, TASK_STEP = 64 * KIB, SPAN_LIMIT = GIB, MOST_STREAMS = 8 };

/* A brief measurement takes a shorter span, since faulting it in would use up the time. */
#define SPAN_BYTES_A_SECOND (3.0 * GIB)

typedef uint64_t vector __attribute__((vector_size(16)));

struct scan {
    uint8_t *memory;
    uint64_t task_bytes;
    uint32_t streams;
};

static void fill_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct scan *scan = context;
    memset(scan->memory + task * scan->task_bytes, 1, scan->task_bytes);
}

/* One vector from each cache line brings the whole line in, with the fewest instructions on any CPU. */
static void read_task(void *context, uint32_t task, unsigned thread)
{
    (void)thread;
    const struct scan *scan = context;
    const uint8_t *start = scan->memory + task * scan->task_bytes, *end = start + scan->task_bytes;
    uint64_t gap = scan->task_bytes / scan->streams;
    for (const uint8_t *first = start; first < start + gap; first += 2 * (size_t)LINE_BYTES)
        for (const uint8_t *line = first; line < end; line += gap) {
            (void)*(const volatile vector *)line;
            (void)*(const volatile vector *)(line + LINE_BYTES);
        }
}

/* A model that is smaller than the span gets help from the caches, and so must its ceiling. */
static uint64_t span_bytes(const struct probe *probe, double seconds)
{
    uint64_t bytes = (uint64_t)MIN(seconds * SPAN_BYTES_A_SECOND, SPAN_LIMIT);
    if (probe->catalog)
        bytes = MIN(bytes, catalog_file_bytes(probe->catalog));
    return MIN(round_up(MAX(bytes, 1), TASK_STEP), probe_room(&probe->ledger, TASK_STEP));
}

/* Prefetchers differ in how many streams they follow best, so the trials take each number in turn. */
static bool run_trials(struct probe *probe, struct pool *pool, double seconds)
{
    double deadline = os_seconds() + seconds;
    uint64_t bytes = span_bytes(probe, seconds);
    uint64_t share = round_down(bytes / probe->options->threads / 4, TASK_STEP);
    struct scan scan = {ledger_map(&probe->ledger, bytes, probe->error),
                        .task_bytes = MIN(MAX(share, TASK_STEP), TASK_LIMIT)};
    if (!scan.memory)
        return false;
    uint32_t tasks = (uint32_t)(bytes / scan.task_bytes);
    sl_ceilings *ceilings = probe->ceilings;
    ceilings->memory_span = tasks * scan.task_bytes;
    pool_run(pool, tasks, fill_task, &scan);
    do {
        for (scan.streams = 1; scan.streams <= MOST_STREAMS; scan.streams *= 2) {
            double start = os_seconds();
            pool_run(pool, tasks, read_task, &scan);
            double rate = (double)ceilings->memory_span / (os_seconds() - start);
            ceilings->memory = MAX(ceilings->memory, rate);
        }
    } while (os_seconds() < deadline);
    ledger_unmap(&probe->ledger, scan.memory, bytes);
    return true;
}

bool ceilings_measure_memory(struct probe *probe, double seconds)
{
    uint64_t stacks = (uint64_t)probe->options->threads * THREAD_STACK_BYTES;
    if (!ledger_charge(&probe->ledger, stacks, probe->error))
        return false;
    struct pool *pool = pool_create(probe->options->threads, probe->error);
    bool ok = pool && run_trials(probe, pool, seconds);
    pool_destroy(pool);
    ledger_credit(&probe->ledger, stacks);
    return ok;
}
