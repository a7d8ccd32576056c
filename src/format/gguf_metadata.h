/* The key-value section of a GGUF header. */
#pragma once

#include "format/builder.h"
#include "format/cursor.h"

/* Reads `count` pairs into `settings`. The tokenizer's arrays are only located, and added to `arrays` unless
 * that is NULL. */
bool gguf_metadata_read(struct cursor *cursor, uint64_t count, json_object *settings,
                        struct deferred_arrays *arrays);

/* Fills in a zeroed `out`. The caller frees it, after a failure too. */
bool gguf_metadata_load(const struct catalog_file *file, const struct deferred_array *array,
                        enum catalog_element element, struct catalog_array *out, sl_error *error);
