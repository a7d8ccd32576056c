/* Tokenizers write their patterns for Oniguruma. This spells one for PCRE2, and refuses whatever the two
 * would read differently. */
#pragma once

#include "base/array.h"
#include "text/tokenizer/unicode.h"

bool dialect_translate(struct slice pattern, struct string *out, sl_error *error);
