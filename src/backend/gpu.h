/* An NVIDIA GPU: the properties that the planner needs, and the device that runs on it. */
#pragma once

#include "backend/device.h"
#include "base/arith.h"

struct gpu_info {
    struct driver *driver;
    char name[96];
    char kernels[128]; /* the name, and the architecture that the code was built for; both affect the bits */
    uint32_t major, minor, sm_count;
    uint64_t memory;
    uint64_t link_limit; /* bytes a second, or zero; the caller may set it before gpu_start */
    bool integrated;     /* it shares the host's memory */

    /* Until gpu_start, the sizes assume that no other program uses the GPU, and the rate is zero. */
    uint64_t context_bytes; /* what the driver holds for this process's CUDA context */
    uint64_t available;     /* the most that this process could hold, the context included */
    double link_rate;       /* host-to-device bandwidth, in bytes a second */
};

enum {
    /* The host memory that the driver's library and the device's staging buffer take. */
    GPU_HOST_BYTES = 224 * MIB,
    /* The host memory that the driver's library takes after gpu_find alone. */
    GPU_FINDING_BYTES = 128 * MIB,
    /* What the device charges to its ledger besides the context, and an allowance for gaps in its heap. */
    GPU_OWN_BYTES = 20 * MIB,
    GPU_SLACK_BYTES = 12 * MIB,
};

/* Describes the GPU without taking any of its memory. It fails at once with SL_ERROR_NOT_FOUND if the build
 * has no CUDA or the system no driver, and with SL_ERROR_UNSUPPORTED if there is no suitable GPU. */
struct gpu_info *gpu_find(sl_error *error);

/* Creates the context and loads the kernels. It fails with SL_ERROR_MEMORY if other programs leave no room,
 * and otherwise with SL_ERROR_UNSUPPORTED. */
bool gpu_start(struct gpu_info *gpu, sl_error *error);

/* gpu_find, then gpu_start. */
struct gpu_info *gpu_open(sl_error *error);
void gpu_close(struct gpu_info *gpu);

/* `ledger` counts the GPU's memory. `gpu` must have been started, and must outlive the device. */
struct device *gpu_device(const struct gpu_info *gpu, struct ledger *ledger, sl_error *error);
