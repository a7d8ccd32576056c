/* Writing a checkpoint as GGUF.
 *
 * The header is written first, and read back as any GGUF file is. Whatever then describes another model than
 * the checkpoint does is refused by name, before any weight is read. */
#pragma once

#include "text/tokenizer.h"

/* The options are complete: they have their full size and a count of threads. For a catalog that has only
 * headers, it makes every check and writes nothing. */
bool pack(const struct catalog *catalog, const struct tokenizer *tokenizer, const char *path,
          const sl_pack_options *options, sl_error *error);
