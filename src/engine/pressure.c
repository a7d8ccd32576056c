#include "engine/engine.h"

#include "base/os/os.h"

#include <math.h>

/* Looks come often enough to see a neighbour that grows at this rate before it has used up what is free. */
static const double FASTEST_GROWTH = 4e9; /* bytes a second */
static const double SHORTEST_PAUSE = 0.01, LONGEST_PAUSE = 1;

struct pressure pressure_create(uint64_t budget, uint64_t keep_free)
{
    if (keep_free)
        return (struct pressure){keep_free, .undisturbed = UINT64_MAX};
    struct process_memory memory = os_process_memory();
    /* The kernel's own memory for the process counts against a cgroup, and looks like a neighbour's. */
    uint64_t kernel_bytes = 16 * MIB + budget / 256;
    return (struct pressure){MIN(memory.limit / 10, 512 * MIB),
                             .undisturbed =
                                 saturating_sub(MAX(memory.held + memory.room, budget), kernel_bytes)};
}

static uint64_t committed(const struct ledger *ledger)
{
    return ledger->used - ledger->withheld;
}

static void give_back(struct engine *engine, struct ledger *ledger, uint64_t bytes)
{
    uint64_t target = saturating_sub(committed(ledger), bytes);
    ledger_withhold(ledger, bytes);
    if (engine->prefix_cache && committed(ledger) > target) {
        prefix_cache_drop_idle(engine->prefix_cache);
        ledger_withhold(ledger, saturating_sub(committed(ledger), target));
    }
    os_trim_heap();
}

void pressure_relieve(struct engine *engine)
{
    struct pressure *pressure = &engine->pressure;
    bool shared = planner_shares_memory(&engine->planner);
    struct ledger *ledger = shared ? &engine->gpu_ledger : &engine->ledger;
    double now = os_seconds();
    if (now < pressure->due)
        return;
    if (engine->prefix_cache)
        prefix_cache_yield_disk(engine->prefix_cache);
    struct process_memory memory = os_process_memory();
    /* The system does not count what an integrated GPU holds as the process's. */
    memory.held += shared ? committed(ledger) : 0;
    bool disturbed = memory.held + memory.room < pressure->undisturbed;
    /* Weights that are still to be read have their room in the ledger, and will take it from the system. */
    uint64_t untouched = saturating_sub(committed(ledger), memory.held);
    uint64_t wanted = pressure->keep_free + untouched;
    if (!disturbed)
        ledger_restore(ledger, ledger->withheld);
    else if (memory.room < wanted)
        give_back(engine, ledger, wanted + pressure->keep_free / 2 - memory.room);
    else
        ledger_restore(ledger,
                       saturating_sub(memory.room, wanted + pressure->keep_free + ledger_room(ledger)));
    double pause = (double)memory.room / FASTEST_GROWTH;
    pressure->due = now + fmin(fmax(pause, SHORTEST_PAUSE), LONGEST_PAUSE);
}

double pressure_pause(const struct pressure *pressure)
{
    return fmax(pressure->due - os_seconds(), SHORTEST_PAUSE);
}
