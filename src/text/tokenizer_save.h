/* Writing a checkpoint's tokenizer as GGUF metadata. */
#pragma once

#include "format/gguf_writer.h"
#include "text/tokenizer.h"

/* Pads the tokens to the model's `vocabulary`, or drops added ones that lie beyond it. `named` is an object
 * of spellings under names such as "pad_token". What GGUF has no way to say is refused by name. */
bool tokenizer_save(const struct tokenizer *tokenizer, uint32_t vocab_size, const json_object *named,
                    struct gguf_writer *writer, sl_error *error);

/* Metaspace spares text that starts with a space, and maybe text after an added token, the mark that
 * SentencePiece puts before both. GGUF has a key for that, but llama.cpp ignores it in such a vocabulary. */
bool tokenizer_has_prepend_scheme(const struct tokenizer *tokenizer);

/* Fails, in the same way, unless the tokenizer that was loaded from that metadata does as the original. */
bool tokenizer_check_saved(const struct tokenizer *original, const struct tokenizer *saved, sl_error *error);
