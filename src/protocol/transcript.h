/* A copy of the parts that a parser has made so far, for another thread to read. */
#pragma once

#include "chat/reply/parser.h"

/* A zeroed one is empty. */
struct transcript {
    struct ARRAY_OF(struct reply_part) parts;
    size_t closed; /* parts that will not change again */
    size_t calls;  /* that are done */
    size_t bytes;  /* of all the parts' text */
};

/* Copies what the transcript lacks of `parts`, in whole characters, until it has `byte_limit` bytes. A part
 * is closed only once all its text is there. */
bool transcript_catch_up(struct transcript *transcript, const struct reply_part *parts, size_t count,
                         size_t byte_limit, sl_error *error);

bool transcript_is_behind(const struct transcript *copy, const struct transcript *original);

void transcript_free(struct transcript *transcript);
