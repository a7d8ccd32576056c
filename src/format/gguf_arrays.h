/* Reading a vocabulary's arrays, which opening a GGUF file only locates. */
#pragma once

#include "format/builder.h"

/* Fills in a zeroed `out`. The caller frees it, after a failure too. */
bool gguf_array_load(const struct catalog_file *file, const struct deferred_array *array,
                     enum catalog_element element, struct catalog_array *out, sl_error *error);
