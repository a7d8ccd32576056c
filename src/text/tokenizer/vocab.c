/* The vocabulary: each token's spelling, flags and piece, and the index from spellings to tokens. */
#include "text/tokenizer/internal.h"

#include <ctype.h>
#include <inttypes.h>

bool vocab_define(struct vocab *vocab, uint64_t id, struct text_range spelling, unsigned flags,
                  sl_error *error)
{
    if (id >= VOCAB_LIMIT)
        return FAIL_DAMAGED(error, "token id %" PRIu64 " is out of range", id);
    if (spelling.end - spelling.start > UINT16_MAX || spelling.end > UINT32_MAX)
        return FAIL_DAMAGED(error, "token %" PRIu64 " is too long", id);
    while (vocab->entries.count <= id)
        if (!ARRAY_PUSH(&vocab->entries, (struct vocab_entry){0}, error))
            return false;
    if (vocab->entries.items[id].flags)
        return FAIL_DAMAGED(error, "two tokens have the id %" PRIu64, id);
    vocab->entries.items[id] = (struct vocab_entry){spelling.start, spelling.end - spelling.start, flags};
    return true;
}

static sl_token probe_for(const struct vocab *vocab, struct slice spelling, struct hash_probe *probe)
{
    *probe = hash_index_probe(&vocab->index, spelling.bytes, spelling.length);
    for (uint32_t token; hash_index_next(&vocab->index, probe, &token);)
        if (slice_equals(vocab_spelling(vocab, token), spelling))
            return token;
    return NO_TOKEN;
}

bool vocab_index(struct vocab *vocab, sl_error *error)
{
    if (!vocab->entries.count)
        return FAIL_DAMAGED(error, "it has no tokens");
    if (!hash_index_create(&vocab->index, vocab->entries.count, error))
        return false;
    for (sl_token token = 0; token < (sl_token)vocab->entries.count; token++) {
        struct slice spelling = vocab_spelling(vocab, token);
        if (!vocab_is(vocab, token, TOKEN_IN_MODEL) || !spelling.length)
            continue;
        struct hash_probe probe;
        sl_token earlier = probe_for(vocab, spelling, &probe);
        if (earlier != NO_TOKEN)
            return FAIL_DAMAGED(error, "tokens %d and %d are both \"%.*s\"", earlier, token,
                                QUOTED(spelling));
        hash_index_put(&vocab->index, probe, token);
    }
    return true;
}

sl_token vocab_find(const struct vocab *vocab, struct slice spelling)
{
    struct hash_probe probe;
    return probe_for(vocab, spelling, &probe);
}

static size_t decode_verbatim(struct slice spelling, char *out)
{
    memcpy(out, spelling.bytes, spelling.length);
    return spelling.length;
}

static bool is_byte_token(struct slice spelling)
{
    return spelling.length == 6 && slice_starts_with(spelling, SLICE("<0x")) &&
           isxdigit((uint8_t)spelling.bytes[3]) && isxdigit((uint8_t)spelling.bytes[4]) &&
           spelling.bytes[5] == '>';
}

/* Writes the token's piece, which is no longer than its spelling, and returns the piece's length. */
static size_t decode_token(const struct vocab *vocab, const struct token_decoder *decoder, sl_token token,
                           char *out)
{
    struct slice spelling = vocab_spelling(vocab, token), metaspace = slice_of(decoder->metaspace);
    if (decoder->byte_fallback && is_byte_token(spelling)) {
        *out = strtol(spelling.bytes + 3, NULL, 16);
        return 1;
    }
    if (vocab_is(vocab, token, TOKEN_VERBATIM))
        return decode_verbatim(spelling, out);
    size_t length = 0;
    for (size_t at = 0; at < spelling.length;) {
        struct utf8_char next = unicode_at(spelling, at);
        struct slice character = slice_between(spelling, at, at + next.length);
        if (!decoder->byte_level)
            length +=
                decode_verbatim(slice_equals(character, metaspace) ? SLICE(" ") : character, out + length);
        else if (byte_level_byte(next.code) >= 0)
            out[length++] = byte_level_byte(next.code);
        else
            return decode_verbatim(spelling, out);
        at += next.length;
    }
    return length;
}

bool vocab_decode_pieces(struct vocab *vocab, const struct token_decoder *decoder, sl_error *error)
{
    vocab->pieces = allocate(vocab->text.count, 1, error);
    vocab->piece_starts = allocate(vocab->entries.count + 1, sizeof *vocab->piece_starts, error);
    if (!vocab->pieces || !vocab->piece_starts)
        return false;
    for (size_t token = 0; token < vocab->entries.count; token++) {
        uint32_t start = vocab->piece_starts[token];
        vocab->piece_starts[token + 1] = start + decode_token(vocab, decoder, token, vocab->pieces + start);
    }
    return true;
}
