#pragma once

#include "backend/cuda/arguments.h"

#include <stddef.h>

/* The most shared memory for a block, as on a desktop's GPU. */
enum { EMULATED_SHARED_BYTES = 96 << 10 };

size_t emulator_argument_bytes(enum kernel kernel);
void emulator_run(enum kernel kernel, struct launch_grid grid, uint32_t shared_bytes, const void *argument);
