/* Finding a GPU, starting it, and measuring its memory and its PCIe link. */
#include "backend/gpu.h"

#include "backend/cuda/link.h"
#include "base/error.h"
#include "base/os/os.h"

#include <stdio.h>

enum { TRIAL_BYTES = 4 * GRANULE, TRIALS = 3 };

/* The driver does not report what it holds for one process. That is at most what all processes hold, and at
 * most this allowance. */
static uint64_t context_allowance(const struct driver *driver)
{
    return 96 * MIB + 2 * KIB * driver->gpu.sm_count * driver->threads_per_sm;
}

static double time_copies(struct copy_queue *copies, buffer *to, const void *from)
{
    double best = 0;
    for (int trial = 0; trial < TRIALS; trial++) {
        double start = os_seconds();
        copies->send(copies, to, from, TRIAL_BYTES);
        for (fence mark = copies->mark(copies); !copies->passed(copies, mark);)
            ;
        double rate = TRIAL_BYTES / (os_seconds() - start);
        best = MAX(best, rate);
    }
    return best;
}

/* Returns zero if there is no memory for a trial. */
static double measure_upload_rate(struct driver *driver)
{
    struct gpu_link link;
    link_init(&link, &driver->gpu);
    struct copy_queue *copies = &link.copies;
    double rate = 0;
    void *from = os_map(TRIAL_BYTES);
    buffer *to = driver->reserve(driver, TRIAL_BYTES);
    if (from && to && driver->map(driver, to, TRIAL_BYTES)) {
        bool pinned = copies->pin(copies, from, TRIAL_BYTES);
        rate = time_copies(copies, to, from);
        if (pinned)
            copies->unpin(copies, from);
        driver->unmap(driver, to, TRIAL_BYTES);
    }
    if (to)
        driver->unreserve(driver, to, TRIAL_BYTES);
    if (from)
        os_unmap(from, TRIAL_BYTES);
    return rate;
}

struct gpu_info *gpu_find(sl_error *error)
{
    struct driver *driver = driver_open(error);
    if (!driver)
        return NULL;
    struct gpu_info *gpu = &driver->gpu;
    gpu->driver = driver;
    gpu->context_bytes = round_up(context_allowance(driver), MIB);
    gpu->available = round_down(gpu->memory, MIB);
    return gpu;
}

bool gpu_start(struct gpu_info *gpu, sl_error *error)
{
    struct driver *driver = gpu->driver;
    if (!driver->start(driver, error))
        return false;
    snprintf(gpu->kernels, sizeof gpu->kernels, "%s, code for %u.%u", gpu->name, driver->code_arch / 10,
             driver->code_arch % 10);
    gpu->link_rate = measure_upload_rate(driver);
    uint64_t free_memory = driver->free_memory(driver);
    /* On an integrated GPU the driver counts the page cache as used, so the host's budget decides instead. */
    if (!gpu->integrated) {
        gpu->context_bytes = MIN(round_up(saturating_sub(gpu->memory, free_memory), MIB), gpu->context_bytes);
        gpu->available = round_down(free_memory + gpu->context_bytes, MIB);
    }
    if (gpu->link_rate > 0 && !driver->failure)
        return true;
    return FAIL(error, driver->failure ? SL_ERROR_UNSUPPORTED : SL_ERROR_MEMORY,
                "cannot use the %s: %s; close programs that use it, or use --device cpu", gpu->name,
                driver->failure ? driver->failure : "its memory is full");
}

struct gpu_info *gpu_open(sl_error *error)
{
    struct gpu_info *gpu = gpu_find(error);
    if (!gpu || gpu_start(gpu, error))
        return gpu;
    gpu_close(gpu);
    return NULL;
}

void gpu_close(struct gpu_info *gpu)
{
    if (gpu)
        gpu->driver->close(gpu->driver);
}
