/* The bytes that each token stands for, decoded from its spelling once, at load. */
#pragma once

#include "text/tokenizer/vocab.h"

struct pieces {
    /* How spellings decode. */
    bool byte_level;
    bool byte_tokens;   /* <0x0A> is a line break */
    char space_mark[5]; /* the character that is a space, if any */

    char *bytes; /* token t is bytes[starts[t]] up to bytes[starts[t + 1]] */
    uint32_t *starts;
    uint64_t allocated;
};

bool pieces_decode(struct pieces *pieces, const struct vocab *vocab, sl_error *error);
void pieces_free(struct pieces *pieces);
