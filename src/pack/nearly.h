/* Equality after a trip through GGUF, which keeps numbers in single precision. */
#pragma once

#include <math.h>
#include <stdbool.h>

static inline bool nearly(double a, double b)
{
    return fabs(a - b) <= 1e-6 * fabs(a);
}
