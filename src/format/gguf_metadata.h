/* The key-value section of a GGUF header. */
#pragma once

#include "format/builder.h"
#include "format/cursor.h"

/* Reads `count` pairs into `settings`. The tokenizer's arrays are only located, and added to `arrays` unless
 * that is NULL. */
bool gguf_metadata_read(struct cursor *cursor, uint64_t count, json_object *settings,
                        struct deferred_arrays *arrays);
