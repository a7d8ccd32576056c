#pragma once

#include "backend/cuda/arguments.h"

#include <stddef.h>

size_t emulator_argument_bytes(enum kernel kernel);
void emulator_run(enum kernel kernel, struct launch_grid grid, const void *argument);
