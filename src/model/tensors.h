/* Where a tensor's weights lie in the files, and reading a few of them without a store. */
#pragma once

#include "format/catalog.h"
#include "store/weight_index.h"

/* The byte ranges of `count` rows in one matrix of a stack. `first` counts through the whole stack. */
struct slab tensor_rows(const struct tensor *tensor, uint64_t first, uint64_t count);
/* How the tensor's scales are grouped, for a slice that starts at row `first`. */
struct grouping tensor_grouping(const struct tensor *tensor, uint64_t first);

/* Dequantizes `count` elements from `first` on. In a block-quantized type they must be whole blocks. */
bool tensor_read(const struct catalog *catalog, const struct tensor *tensor, float *out, uint64_t first,
                 uint32_t count, sl_error *error);
