/* Unicode's four normal forms. utf8proc supplies the data; its own routine would lose the marks, and sorts a
 * run of accents in quadratic time. */
#pragma once

#include "text/tokenizer/traced.h"

enum normal_form {
    FORM_NFD = 0,
    FORM_NFC = 1,
    FORM_NFKD = 2,
    FORM_NFKC = FORM_NFC | FORM_NFKD,
};

bool normal_form_append(enum normal_form form, struct traced in, struct traced_buffer *out, sl_error *error);
