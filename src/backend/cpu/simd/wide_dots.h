/* The rest of the dot primitives, for instruction sets whose dot_step sums straight into 32 bits. */
#pragma once

#include "backend/cpu/simd/matmul.h"

INLINE unsigned dot_run(unsigned bits)
{
    (void)bits;
    return SUPER_BLOCK / 4;
}

INLINE words dot_value(words partial, unsigned bits)
{
    (void)bits;
    return partial;
}

INLINE words dot_factor(words scale, unsigned bits)
{
    (void)bits;
    return scale;
}

INLINE words dot_scaled(words partial, words factor, unsigned bits)
{
    (void)bits;
    return partial * factor;
}
