/* An NVIDIA GPU: what a plan needs to know of it, and the device that runs on it. */
#pragma once

#include "backend/device.h"
#include "base/arith.h"

struct gpu_info {
    struct driver *driver;
    const char *name;
    char kernels[128]; /* the name, and the generation that its code was built for: both decide the bits */
    uint32_t major, minor, processors;
    uint64_t memory;
    bool integrated; /* its memory is the host's */

    /* Until the card is started, these are as if no other program used it, and the rate is zero. */
    uint64_t context_bytes; /* that the driver holds for this process */
    uint64_t available;     /* the most that this process could hold, with those */
    double link_rate;       /* bytes a second from the host */
};

enum {
    /* What the driver's library holds of the host's memory, and the device's buffer for small transfers. */
    GPU_HOST_BYTES = 224 * MIB,
    /* What the library keeps after gpu_find alone. */
    GPU_FINDING_BYTES = 128 * MIB,
    /* What the device charges to its ledger besides the context, and an allowance for the gaps in its heap.
     */
    GPU_OWN_BYTES = 20 * MIB,
    GPU_SLACK_BYTES = 12 * MIB,
};

/* Describes the GPU, and takes none of its memory. It fails with SL_ERROR_NOT_FOUND if the build or the
 * system has no driver, which costs nothing to find out, and with SL_ERROR_UNSUPPORTED if there is no GPU
 * that suits. */
struct gpu_info *gpu_find(sl_error *error);

/* Loads the kernels. It fails with SL_ERROR_MEMORY while other programs leave no room, and otherwise with
 * SL_ERROR_UNSUPPORTED. */
bool gpu_start(struct gpu_info *gpu, sl_error *error);

/* Finds the card and starts it. */
struct gpu_info *gpu_open(sl_error *error);
void gpu_close(struct gpu_info *gpu);

/* The ledger is for the GPU's memory. The card must have been started, and must outlive the device. */
struct device *gpu_device(const struct gpu_info *gpu, struct ledger *ledger, sl_error *error);
