/* All the loops that every kernel set shares, which is all but the product. */
#pragma once

#include "backend/cpu/simd/attention.h"
#include "backend/cpu/simd/codes.h"
#include "backend/cpu/simd/matmul_transposed.h"
#include "backend/cpu/simd/recurrence.h"
#include "backend/cpu/simd/rows.h"

#define SHARED_LOOPS                                                                                         \
    .quantize = quantize, .sum_of_squares = sum_of_squares, .scale = scale, .add = add, .glu = glu,          \
    .rope = rope, .to_halves = to_halves, .to_codes = to_codes, .attend_page = attend_page,                  \
    .conv1d = conv1d, .ssm_step = ssm_step, .softcap = softcap, .xielu = xielu, .dequantize = dequantize,    \
    .combine = combine
