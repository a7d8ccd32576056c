/* Where a tensor's weights lie in the files, and reading a few of them without a store. */
#pragma once

#include "format/catalog.h"
#include "store/weight_index.h"

/* Rows of one of a tensor's matrices. `first` is counted through all of them. */
struct slab tensor_rows(const struct tensor *tensor, uint64_t first, uint64_t count);
/* How the rows from there on are grouped. */
struct grouping tensor_grouping(const struct tensor *tensor, uint64_t first);

/* As floats, counted through the whole tensor. Blocks that hold their own scales must be taken whole. */
bool tensor_read(const struct catalog *catalog, const struct tensor *tensor, float *out, uint64_t first,
                 uint32_t count, sl_error *error);
