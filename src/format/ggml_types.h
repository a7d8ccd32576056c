/* Every tensor type that GGUF numbers, so that one without kernels is still named and range-checked. */
#pragma once

#include "base/dtype.h"

/* NULL for a number that ggml has not given out. */
const struct dtype_info *ggml_types_find(uint32_t number);
