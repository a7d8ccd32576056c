/* An NVIDIA GPU: what a plan needs to know of it, and the device that runs on it. */
#pragma once

#include "base/arith.h"
#include "kernels/device.h"

struct card {
    struct driver *driver;
    const char *name;
    uint32_t major, minor, processors;
    uint64_t memory;
    uint64_t context_bytes; /* that the driver holds for this process */
    uint64_t available;     /* the most that this process could hold, with those */
    double link_rate;       /* bytes a second from the host */
};

enum {
    /* What the driver's library holds of the host's memory, and the device's buffer for small transfers. */
    CARD_HOST_BYTES = 224 * MIB,
    /* What the device charges to its ledger besides the context, and an allowance for the gaps in its heap.
     */
    CARD_OWN_BYTES = 20 * MIB,
    CARD_SLACK_BYTES = 12 * MIB,
};

/* Fails with SL_ERROR_NOT_FOUND if the build or the system has no driver, which costs nothing to find out,
 * and otherwise with SL_ERROR_UNSUPPORTED. */
struct card *card_open(sl_error *error);
void card_close(struct card *card);

/* The ledger is for the GPU's memory. The card must outlive the device. */
struct device *card_device(const struct card *card, struct ledger *ledger, sl_error *error);
