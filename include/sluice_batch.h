/* What a program needs to name the results of a batch, and to know later whether they are still good. */
#ifndef SLUICE_BATCH_H
#define SLUICE_BATCH_H

#include "sluice.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The `custom_id` of a line of an OpenAI batch file, as JSON, which is "null" if it has none. It holds at
 * most about 1 MiB meanwhile, however large the line. `name` is for messages. The caller owns the result. */
char *sl_batch_line_id(const char *line, size_t length, const char *name, sl_error *error);

typedef enum sl_model_part {
    SL_PART_TEMPLATE, /* the chat templates, and the special tokens that they may mention */
    SL_PART_METADATA, /* the tokenizer and settings: a GGUF header and any Modelfile, or JSON files */
    SL_PART_WEIGHTS,  /* every byte of the files that hold them */
} sl_model_part;

/* The hash is the same for every copy of the files. The weights are read once, under the options' io,
 * read_limit and observer, and their hash is then kept in the user's cache folder until a file changes. That
 * takes 10 MiB, so do it before a session has the budget. The options may be NULL. */
bool sl_model_hash(const sl_model *model, sl_model_part part, const sl_engine_options *options,
                   uint64_t *hash, sl_error *error);

#ifdef __cplusplus
}
#endif

#endif
