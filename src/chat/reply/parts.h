/* The parser's output. Words are held back while they may yet turn out to be a stop string, or white space
 * before markup, which is the format's and not the model's. */
#pragma once

#include "chat/reply/parser.h"

/* The last part, if it is open and of this kind; or NULL. */
struct part *parts_growing(const struct parser *parser, enum part_kind kind);

/* That one, or else a new one. */
struct part *parts_open(struct parser *parser, enum part_kind kind, sl_error *error);

void parts_close(struct parser *parser, enum part_state state);

/* Adds words, which a stop string may end if `may_stop`. */
bool parts_hold(struct parser *parser, enum part_kind kind, struct text_span words, bool may_stop,
                sl_error *error);

/* The same for words of the input, of which some may be dictated, or be newlines that follow markup. */
bool parts_add(struct parser *parser, enum part_kind kind, struct text_span words, sl_error *error);

/* Releases what is held, because markup follows. */
bool parts_end_words(struct parser *parser, enum part_kind kind, sl_error *error);

/* Releases it with its white space, unless that is all that the answer has had since markup. */
bool parts_end_text(struct parser *parser, sl_error *error);
