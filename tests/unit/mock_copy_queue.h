/* A copy queue whose copies happen late, and in order, so that reusing their memory early corrupts the data.
 */
#pragma once

#include "backend/device.h"

struct mock_copy_queue {
    struct copy_queue copies;
    uint64_t seed, count, done;
    int pins;
    struct {
        void *to;
        const void *from;
        uint64_t bytes;
    } transfers[1024];
};

void mock_copy_queue_init(struct mock_copy_queue *mock);
