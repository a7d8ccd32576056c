/* What the loops need to know of a type, as constants. */
#pragma once

#include "backend/cpu/simd/vector.h"

enum { FLOAT_TILE_COLUMNS = 64 };

struct layout {
    enum input_form form;              /* the order of columns aside */
    unsigned bits;                     /* enough for an unpacked value, which below 8 is unsigned */
    unsigned tile_columns, tile_bytes; /* of each weight row */
    unsigned group_words;              /* that share a scale */
    unsigned raise;                    /* of the values, to be taken off in integers */
    bool mins;                         /* to be taken off in floats */
};

INLINE struct layout layout_of(enum dtype type)
{
    switch (type) {
    case DTYPE_Q8_0: return (struct layout){FORM_SMALL, 8, SUPER_BLOCK, 8 * 34, 8, .raise = RAISE_8_BITS};
    case DTYPE_IQ4_NL: return (struct layout){FORM_SMALL, 8, SUPER_BLOCK, 8 * 18, 8, .raise = RAISE_8_BITS};
    case DTYPE_Q4_0: return (struct layout){FORM_SMALL, 4, SUPER_BLOCK, 8 * 18, 8, .raise = 8};
    case DTYPE_Q5_0: return (struct layout){FORM_SMALL, 5, SUPER_BLOCK, 8 * 22, 8, .raise = 16};
    case DTYPE_MXFP4: return (struct layout){FORM_SMALL, 5, SUPER_BLOCK, 8 * 17, 8, .raise = 16};
    case DTYPE_Q4_1: return (struct layout){FORM_SMALL, 4, SUPER_BLOCK, 8 * 20, 8, .mins = true};
    case DTYPE_Q5_1: return (struct layout){FORM_SMALL, 5, SUPER_BLOCK, 8 * 24, 8, .mins = true};
    case DTYPE_Q2_K: return (struct layout){FORM_SUPER, 2, SUPER_BLOCK, 84, 4, .mins = true};
    case DTYPE_Q3_K: return (struct layout){FORM_SUPER, 5, SUPER_BLOCK, 110, 4, .mins = true};
    case DTYPE_Q4_K: return (struct layout){FORM_SUPER, 4, SUPER_BLOCK, 144, 8, .mins = true};
    case DTYPE_Q5_K: return (struct layout){FORM_SUPER, 5, SUPER_BLOCK, 176, 8, .mins = true};
    case DTYPE_Q6_K: return (struct layout){FORM_SUPER, 6, SUPER_BLOCK, 210, 4, .raise = CENTRE};
    case DTYPE_IQ4_XS: return (struct layout){FORM_SUPER, 8, SUPER_BLOCK, 136, 8, .raise = RAISE_8_BITS};
    case DTYPE_IQ3_S: return (struct layout){FORM_SUPER, 5, SUPER_BLOCK, 110, 8, .mins = true};
    case DTYPE_IQ3_XXS: return (struct layout){FORM_SUPER, 7, SUPER_BLOCK, 98, 4, .mins = true};
    case DTYPE_IQ2_S: return (struct layout){FORM_SUPER, 7, SUPER_BLOCK, 82, 4, .mins = true};
    case DTYPE_IQ2_XS: return (struct layout){FORM_SUPER, 7, SUPER_BLOCK, 74, 4, .mins = true};
    case DTYPE_IQ2_XXS: return (struct layout){FORM_SUPER, 7, SUPER_BLOCK, 66, 4, .mins = true};
    case DTYPE_IQ1_M: return (struct layout){FORM_SUPER, 5, SUPER_BLOCK, 56, 4, .mins = true};
    case DTYPE_IQ1_S: return (struct layout){FORM_SUPER, 5, SUPER_BLOCK, 50, 8, .mins = true};
    case DTYPE_AFFINE_2: return (struct layout){FORM_SMALL, 2, SUPER_BLOCK, 8 * 8, 8, .mins = true};
    case DTYPE_AFFINE_3: return (struct layout){FORM_SMALL, 3, SUPER_BLOCK, 8 * 12, 8, .mins = true};
    case DTYPE_AFFINE_4: return (struct layout){FORM_SMALL, 4, SUPER_BLOCK, 8 * 16, 8, .mins = true};
    case DTYPE_AFFINE_5: return (struct layout){FORM_SMALL, 5, SUPER_BLOCK, 8 * 20, 8, .mins = true};
    case DTYPE_AFFINE_6: return (struct layout){FORM_SMALL, 6, SUPER_BLOCK, 8 * 24, 8, .mins = true};
    case DTYPE_AFFINE_8:
        return (struct layout){FORM_SMALL, 8, SUPER_BLOCK, 8 * 32, 8, RAISE_8_BITS - 128U, true};
    case DTYPE_FP4: return (struct layout){FORM_SMALL, 5, SUPER_BLOCK, 8 * 16, 8, .raise = 16};
    case DTYPE_FP8:
        return (struct layout){FORM_FLOAT, 8, FLOAT_TILE_COLUMNS, .tile_bytes = FLOAT_TILE_COLUMNS};
    case DTYPE_F32:
        return (struct layout){FORM_FLOAT, 32, FLOAT_TILE_COLUMNS, .tile_bytes = 4 * FLOAT_TILE_COLUMNS};
    default: return (struct layout){FORM_FLOAT, 16, FLOAT_TILE_COLUMNS, .tile_bytes = 2 * FLOAT_TILE_COLUMNS};
    }
}

/* The loops for several inputs are large, so types share them: X(type, the type whose loops it uses). The two
 * have the same layout, except that the second may have more bytes, and more bits short of 8. That is why
 * Q3_K claims 5 bits, which with groups so short cost no more than its 3. */
// clang-format off
#define EACH_TYPE(X) \
    X(F32, F32) \
    X(F16, F16) \
    X(BF16, BF16) X(FP8, BF16) \
    X(Q8_0, Q8_0) X(IQ4_NL, Q8_0) \
    X(Q4_0, Q4_0) \
    X(Q5_0, Q5_0) X(MXFP4, Q5_0) X(FP4, Q5_0) \
    X(Q5_1, Q5_1) X(Q4_1, Q5_1) X(AFFINE_5, Q5_1) \
    X(AFFINE_4, AFFINE_4) X(AFFINE_3, AFFINE_4) X(AFFINE_2, AFFINE_4) \
    X(AFFINE_6, AFFINE_6) \
    X(AFFINE_8, AFFINE_8) \
    X(Q3_K, Q3_K) X(Q2_K, Q3_K) X(IQ1_M, Q3_K) \
    X(Q4_K, Q4_K) \
    X(Q5_K, Q5_K) X(IQ3_S, Q5_K) X(IQ1_S, Q5_K) \
    X(Q6_K, Q6_K) \
    X(IQ4_XS, IQ4_XS) \
    X(IQ3_XXS, IQ3_XXS) X(IQ2_S, IQ3_XXS) X(IQ2_XS, IQ3_XXS) X(IQ2_XXS, IQ3_XXS)
// clang-format on
