/* A link whose copies happen late, and in order. Reusing memory before they have shows. */
#pragma once

#include "backend/device.h"

struct mock_link {
    struct copy_queue copies;
    uint64_t seed, count, done;
    int pins;
    struct {
        void *to;
        const void *from;
        uint64_t bytes;
    } transfers[1024];
};

void mock_link_init(struct mock_link *mock);
