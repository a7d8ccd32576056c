/* Moves the weights. Each thread reads a few rows, converts them and writes them in their place, so memory
 * does not grow with the model, and the bytes do not depend on the threads. */
#pragma once

#include "base/staged.h"
#include "pack/manifest.h"

struct copy {
    const struct catalog *catalog;
    const struct manifest *manifest;
    const struct staged *file;
    uint64_t data_start;
    /* If not zero, the halves of each head of queries and keys, which has so many rows, are interleaved. */
    uint32_t interleaved_head;
    uint32_t threads;
    const sl_observer *observer;
};

bool copier_run(const struct copy *copy, sl_error *error);
