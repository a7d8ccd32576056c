/* A latent page holds its keys alone, which halves it. They are turned round as they are read. */
#pragma once

#include "backend/cpu/kernels.h"

/* Writes one head's keys in the layout of values. */
void keys_as_values(uint8_t *values, const uint8_t *keys, struct kv_shape kv);
