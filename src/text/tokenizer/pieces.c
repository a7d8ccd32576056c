#include "text/tokenizer/pieces.h"

#include "text/tokenizer/byte_level.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* Each decoder writes at most the spelling's length, and returns how much it wrote. */

static size_t decode_verbatim(struct slice spelling, char *out)
{
    memcpy(out, spelling.bytes, spelling.length);
    return spelling.length;
}

static size_t decode_byte_level(struct slice spelling, char *out)
{
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        struct character next = unicode_at(spelling, at);
        int byte = byte_level_byte(next.code);
        if (byte < 0)
            return decode_verbatim(spelling, out);
        out[length++] = byte;
        at += next.length;
    }
    return length;
}

static size_t decode_spaces(struct slice spelling, struct slice mark, char *out)
{
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        bool space = spelling.bytes[at] == *mark.bytes &&
                     slice_starts_with(slice_between(spelling, at, spelling.length), mark);
        out[length++] = space ? ' ' : spelling.bytes[at];
        at += space ? mark.length : 1;
    }
    return length;
}

static bool is_byte_token(struct slice spelling)
{
    return spelling.length == 6 && slice_starts_with(spelling, SLICE("<0x")) &&
           isxdigit((uint8_t)spelling.bytes[3]) && isxdigit((uint8_t)spelling.bytes[4]) &&
           spelling.bytes[5] == '>';
}

static size_t decode(const struct pieces *pieces, const struct vocab *vocab, sl_token token, char *out)
{
    struct slice spelling = vocab_spelling(vocab, token);
    if (pieces->byte_tokens && is_byte_token(spelling)) {
        *out = strtol(spelling.bytes + 3, NULL, 16);
        return 1;
    }
    if (vocab_is(vocab, token, TOKEN_VERBATIM))
        return decode_verbatim(spelling, out);
    if (pieces->byte_level)
        return decode_byte_level(spelling, out);
    return *pieces->space_mark ? decode_spaces(spelling, slice_of(pieces->space_mark), out)
                               : decode_verbatim(spelling, out);
}

bool pieces_decode(struct pieces *pieces, const struct vocab *vocab, sl_error *error)
{
    size_t count = vocab->entries.count;
    pieces->allocated = vocab->text.count + (count + 1) * sizeof *pieces->starts;
    pieces->bytes = allocate(vocab->text.count, 1, error);
    pieces->starts = allocate(count + 1, sizeof *pieces->starts, error);
    if (!pieces->bytes || !pieces->starts)
        return false;
    for (size_t token = 0; token < count; token++) {
        uint32_t start = pieces->starts[token];
        pieces->starts[token + 1] = start + decode(pieces, vocab, token, pieces->bytes + start);
    }
    return true;
}

void pieces_free(struct pieces *pieces)
{
    free(pieces->bytes);
    free(pieces->starts);
}
