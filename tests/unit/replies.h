/* Streams a reply through the parser and checks its invariants. The unit tests and the fuzzer share this. */
#pragma once

#include "chat/reply/parser.h"

/* How a reply is cut up: the first piece has `first` bytes, and the others up to `longest`. */
struct pieces {
    size_t first, longest;
};

#define IN_ONE_PIECE ((struct pieces){SIZE_MAX, SIZE_MAX})

/* Parses a reply with a copy of `start`, which has had no input but the reply's prefix. The result, for the
 * caller to free, is what a client would have been streamed: the parts with a bar between them, as
 * `R:reasoning`, `T:text`, `NAME{arguments}` or `NAME{argu cut`, and then `|stopped` if a stop ended it.
 *
 * Aborts if a part shrinks, or if a call is of no declared tool, is left unfinished
 * in a reply that was not `cut`, or has arguments that are not a JSON object. */
struct string reply_stream(const struct reply_parser *start, struct text_span reply, struct pieces pieces,
                           bool cut);
