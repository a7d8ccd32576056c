#include "plan/placement.h"

#include "base/error.h"
#include "base/os/os.h"
#include "plan/prediction.h"

#include <math.h>
#include <string.h>

enum {
    /* With a smaller model, the CPU has replied before a GPU has started. */
    WORTH_A_GPU = 256 * MIB,
    /* The default budget leaves this to the display and other programs. */
    LEFT_BY_DEFAULT = 256 * MIB,
    USUAL_THREADS = 8,
};

static uint64_t polite_share(uint64_t available)
{
    return round_down(available - MIN(LEFT_BY_DEFAULT, available / 8), MIB);
}

uint64_t placement_gpu_budget(const struct gpu_info *gpu, uint64_t asked)
{
    return asked ? MIN(asked, gpu->available) : polite_share(gpu->available);
}

/* The seconds for a usual request that has the machine to itself, with default settings and nominal speeds.
 * They are infinite where the model does not fit. */
static double usual_seconds(struct model_layout *layout, struct gpu_info *gpu)
{
    struct planner usual = {layout,
                            .gpu = gpu,
                            .budget = polite_share(os_system_memory().total),
                            .gpu_budget = gpu ? polite_share(gpu->memory) : 0,
                            .threads = USUAL_THREADS,
                            .context_window = layout->config.max_positions,
                            .machine = machine_nominal(USUAL_THREADS)};
    sl_plan plan;
    return planner_plan(&usual, 0, &plan, &(sl_error){0}) ? prediction_usual_request(&usual, &plan)
                                                          : INFINITY;
}

/* An integrated GPU has all the memory that the CPU has, and does more with it. */
static bool is_faster(struct model_layout *layout, struct gpu_info *gpu)
{
    return gpu->integrated || usual_seconds(layout, gpu) < usual_seconds(layout, NULL);
}

/* Starting the GPU would break a host budget that has no room for the driver. The GPU is then left unstarted,
 * with no budget, and the first plan is refused with the smallest budget that works. */
static bool take_gpu(struct planner *planner, const sl_engine_options *options, sl_error *error)
{
    struct gpu_info *gpu = planner->gpu;
    if ((options->budget ? options->budget : os_available_memory()) < GPU_HOST_BYTES)
        return true;
    gpu->link_limit = options->link_limit;
    if (!gpu_start(gpu, error))
        return false;
    planner->gpu_budget = placement_gpu_budget(gpu, options->gpu_budget);
    if (options->gpu_budget > gpu->available)
        observer_notice(options->observer, "the %s has only %s free, so that is the GPU budget", gpu->name,
                        size_text(gpu->available).text);
    return true;
}

/* A GPU that could never run the model leaves it to the CPU. One that other programs occupy is an error,
 * since the bits would otherwise depend on them. */
static bool take_gpu_if_faster(struct planner *planner, const sl_engine_options *options, sl_error *error)
{
    sl_error cause = {0};
    if (options->kernels || catalog_file_bytes(planner->layout->catalog) < WORTH_A_GPU)
        return true;
    struct gpu_info *gpu = planner->gpu = gpu_find(&cause);
    if (cause.status == SL_ERROR_NOT_FOUND)
        return true;
    bool wanted = gpu && is_faster(planner->layout, gpu);
    if (wanted && take_gpu(planner, options, &cause))
        return true;
    if (cause.status == SL_ERROR_MEMORY) {
        *error = cause;
        return false;
    }
    if (cause.status)
        observer_notice(options->observer, "running on the CPU: %s", cause.message);
    gpu_close(gpu);
    planner->gpu = NULL;
    planner->host_bytes += wanted ? GPU_HOST_BYTES : GPU_FINDING_BYTES;
    return true;
}

bool placement_choose(struct planner *planner, const sl_engine_options *options, sl_error *error)
{
    const char *device = options->device ? options->device : "auto";
    if (strcmp(device, "cpu") == 0)
        return true;
    if (strcmp(device, "auto") == 0)
        return take_gpu_if_faster(planner, options, error);
    if (strcmp(device, "cuda") != 0)
        return FAIL(error, SL_ERROR_ARGUMENT, "there is no device '%s'; choose from auto, cpu, cuda", device);
    if (options->kernels)
        return FAIL(error, SL_ERROR_ARGUMENT, "--kernels is for the CPU; leave it out, or use --device cpu");
    planner->gpu = gpu_find(error);
    return planner->gpu && take_gpu(planner, options, error);
}
