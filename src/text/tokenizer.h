/* Text to tokens and back, as the model's own tokenizer does it. A tokenizer never changes once loaded, so
 * any thread may use it. */
#pragma once

#include "format/catalog.h"
#include "text/marked.h"

enum { NO_TOKEN = -1 };

struct tokenizer;

/* From GGUF metadata, or from a checkpoint's tokenizer.json and the files beside it. */
struct tokenizer *tokenizer_load(const struct catalog *catalog, sl_error *error);
void tokenizer_free(struct tokenizer *tokenizer);

/* The heap that it holds, and the most that loading it held at once. The same files always give the same
 * figures, and neither is less than the truth. */
uint64_t tokenizer_bytes(const struct tokenizer *tokenizer);
uint64_t tokenizer_load_bytes(const struct tokenizer *tokenizer);

/* One more than the highest token. A model's vocabulary may be padded beyond it. */
size_t tokenizer_size(const struct tokenizer *tokenizer);

/* NO_TOKEN where the model has none. */
sl_token tokenizer_bos(const struct tokenizer *tokenizer);
sl_token tokenizer_eos(const struct tokenizer *tokenizer);

/* Whether the model expects plain text to start with its BOS. */
bool tokenizer_wants_bos(const struct tokenizer *tokenizer);

/* Whether a token ends a reply: any end-of-text or end-of-turn token that the metadata, config.json or
 * generation_config.json names, or a control token with a well-known end-of-turn spelling. */
bool tokenizer_ends_reply(const struct tokenizer *tokenizer, sl_token token);

/* Appends the text's tokens, adding no BOS. A control token is recognised only where none of its bytes is
 * literal; markup such as <think> counts as one. Bytes that are not UTF-8 are kept, as byte tokens. Scratch
 * memory is a few bytes for each byte of text, and about 30 for each byte of one unbroken run. */
bool tokenizer_encode(const struct tokenizer *tokenizer, struct marked_text text, struct tokens *out,
                      sl_error *error);

/* The bytes that a token stands for, which need not be whole characters. A control token gives its spelling;
 * a token outside the vocabulary gives nothing. */
const char *tokenizer_piece(const struct tokenizer *tokenizer, sl_token token, size_t *length);

/* Whether the token is one that replies do not show, as with skip_special_tokens. <think> is not. */
bool tokenizer_is_hidden(const struct tokenizer *tokenizer, sl_token token);

/* Whether the token is hidden, or is markup such as <think>. */
bool tokenizer_is_control(const struct tokenizer *tokenizer, sl_token token);

/* Whether encoding puts a space before the text, which the start of a decoded reply should drop again. */
bool tokenizer_prefixes_space(const struct tokenizer *tokenizer);
