/* Random inputs for kernels. */
#pragma once

#include "backend/device.h"

/* Floats of up to `size` in magnitude. The caller frees them. */
float *random_floats(size_t count, float size, uint64_t *seed);

enum filling {
    ORDINARY, /* random bytes, with sane floats put where the type has them */
    EXTREME,  /* the same floats, but row r repeats the byte r, so that some row has the largest sums */
    HOSTILE,  /* random floats too: subnormal, huge, infinite or NaN */
};

/* Each plane is misaligned, and ends where its allocation does, so that ASan catches a read past it. */
struct weights random_weights(struct weights shape, enum filling filling, uint64_t *seed);
void free_weights(struct weights weights);
