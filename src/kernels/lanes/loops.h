/* All the loops that every kernel set shares, which is all but the product. */
#pragma once

#include "kernels/lanes/attention.h"
#include "kernels/lanes/codes.h"
#include "kernels/lanes/recurrence.h"
#include "kernels/lanes/rows.h"
#include "kernels/lanes/transposed.h"

#define SHARED_LOOPS                                                                                         \
    .quantize = quantize, .sum_of_squares = sum_of_squares, .scale = scale, .add = add, .gate = gate,        \
    .rotate = rotate, .to_halves = to_halves, .to_codes = to_codes, .attend_page = attend_page,              \
    .convolve = convolve, .memory_step = memory_step, .cap = cap, .xielu = xielu, .widen = widen,            \
    .combine = combine
