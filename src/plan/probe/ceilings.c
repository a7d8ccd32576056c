#include "plan/probe/ceilings.h"

#include "base/observer.h"

bool ceilings_measure(struct probe *probe, double seconds)
{
    const struct {
        bool (*measure)(struct probe *, double seconds);
        double share;
    } parts[] = {
        {ceilings_measure_disk, 0.45},
        {probe->gpu ? ceilings_measure_gpu_memory : ceilings_measure_memory, 0.3},
        {ceilings_measure_arithmetic, 0.25},
    };
    probe->ceilings->budget = probe->ledger.budget;
    probe->ceilings->threads = probe->options->threads;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        sl_progress progress = {SL_STAGE_MEASURE, NULL, i, COUNT_OF(parts)};
        if (!observer_progress(probe->options->observer, progress, probe->error) ||
            !parts[i].measure(probe, seconds * parts[i].share))
            return false;
    }
    return true;
}
