/* Converts a safetensors checkpoint to GGUF.
 *
 * The header is written first (metadata.c, tensor_plan.c), and then read back as any GGUF file is. A setting
 * that did not survive is refused by name, before any weight is read. Then the weights follow (convert.c). */
#pragma once

#include "text/tokenizer.h"

/* `options` must have its full size and a count of threads. For a catalog of headers only, this makes every
 * check and writes nothing. */
bool pack(const struct catalog *catalog, const struct tokenizer *tokenizer, const char *path,
          const sl_pack_options *options, sl_error *error);

bool pack_supports(const char *model_type);
