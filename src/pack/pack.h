/* Converts a safetensors checkpoint to GGUF.
 *
 * The header is written first (metadata.h, tensor_plan.h), and then read back as any GGUF file is. A setting
 * that did not survive is refused by name, before any weight is read. Then the weights follow (convert.h). */
#pragma once

#include "text/tokenizer.h"

/* `options` must have its full size and a count of threads. For a catalog of headers only, this makes every
 * check and writes nothing. */
bool pack(const struct catalog *catalog, const struct tokenizer *tokenizer, const char *path,
          const sl_pack_options *options, sl_error *error);
