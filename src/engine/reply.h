/* Turns tokens' bytes into text that is safe to show: whole UTF-8 characters, and nothing that may yet turn
 * out to be the start of a stop string. Bytes that are not UTF-8 become U+FFFD. */
#pragma once

#include "base/array.h"

struct reply {
    const char *const *stops; /* none is empty */
    size_t stop_count;
    const char *stopped; /* by this one, or NULL */

    struct string text; /* the first `ready` bytes may be shown */
    size_t ready;
    uint8_t partial[4]; /* the start of a character */
    size_t partial_length;
};

/* Each of these first drops the text that was ready before it. */
bool reply_add(struct reply *reply, const char *bytes, size_t length, sl_error *error);
bool reply_finish(struct reply *reply, sl_error *error);

void reply_free(struct reply *reply);
