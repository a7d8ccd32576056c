/* Writes the planned tensors. Each thread reads a chunk of rows, converts it and writes it in its place. So
 * memory does not grow with the model, and the file does not depend on the number of threads. */
#pragma once

#include "base/staged.h"
#include "pack/tensor_plan.h"

struct convert_job {
    const struct catalog *catalog;
    const struct tensor_plan *plan;
    const struct staged *file;
    uint64_t data_start;
    /* If not zero, the head_dim of queries and keys whose rows go from NeoX order to interleaved order. */
    uint32_t interleaved_head;
    uint32_t threads;
    const sl_observer *observer;
};

bool convert_tensors(const struct convert_job *job, sl_error *error);
