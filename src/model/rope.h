/* The angles by which RoPE turns each pair of a head's columns. */
#pragma once

#include "model/config.h"

bool rope_equal(const struct rope *a, const struct rope *b);

/* Radians a position, for each of rope->columns / 2 pairs. `is_short` picks among LongRoPE's lists. */
void rope_frequencies(const struct rope *rope, bool is_short, float *frequencies);

/* One row for the `rotate` operation: the cosines, then the sines. */
void rope_cos_sin(const struct rope *rope, const float *frequencies, uint32_t position, float *turns);
