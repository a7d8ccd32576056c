/* Holds a tokenizer that went through GGUF against its original. */
#include "text/tokenizer_save.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/refuse.h"

#include <stdio.h>

enum { LONGEST_RUN = 40 };

struct pair {
    const struct tokenizer *original, *saved;
    sl_error *error;
};

static struct slice piece_of(const struct tokenizer *tokenizer, sl_token token)
{
    struct slice piece;
    piece.bytes = tokenizer_piece(tokenizer, token, &piece.length);
    return piece;
}

/* `subject` stands for the text in a message. */
static bool check_text(struct pair pair, struct slice text, struct slice subject)
{
    struct marked_text marked = {.bytes = text.bytes, .length = text.length};
    struct tokens expected = {0}, actual = {0};
    bool ok = tokenizer_encode(pair.original, marked, &expected, pair.error) &&
              tokenizer_encode(pair.saved, marked, &actual, pair.error);
    if (ok && (actual.count != expected.count ||
               (actual.count && memcmp(actual.items, expected.items, actual.count * sizeof(sl_token)) != 0)))
        ok = UNWRITABLE(pair.error, "the way in which the tokenizer encodes \"%.*s\"", QUOTED(subject));
    free(expected.items);
    free(actual.items);
    return ok;
}

static bool check_in_context(struct pair pair, struct slice middle)
{
    char *text = string_format(pair.error, "a%.*s b", (int)middle.length, middle.bytes);
    bool ok = text && check_text(pair, slice_of(text), middle);
    free(text);
    return ok;
}

static bool check_token(struct pair pair, sl_token token)
{
    const struct vocab *vocab = &pair.original->vocab;
    if (!vocab_is(vocab, token, TOKEN_IN_MODEL | TOKEN_ADDED))
        return true;
    struct slice spelling = vocab_spelling(vocab, token);
    if (tokenizer_ends_reply(pair.original, token) != tokenizer_ends_reply(pair.saved, token))
        return UNWRITABLE(pair.error, "whether the token \"%.*s\" ends a reply", QUOTED(spelling));
    if (!slice_equals(piece_of(pair.original, token), piece_of(pair.saved, token)))
        return UNWRITABLE(pair.error, "the way in which the token \"%.*s\" decodes", QUOTED(spelling));
    return !vocab_is(vocab, token, TOKEN_ADDED) || check_in_context(pair, spelling);
}

static bool strips_right(const struct added_set *set, sl_token token)
{
    for (size_t i = 0; i < set->tokens.count; i++)
        if (set->tokens.items[i].token == token)
            return set->tokens.items[i].rules.strip_right;
    return false;
}

/* GGUF has no place for these options, though readers give Phi-3's tokens one of them. */
static bool check_options(struct pair pair, const struct added_set *set)
{
    for (size_t i = 0; i < set->tokens.count; i++) {
        const struct added_token *added = &set->tokens.items[i];
        struct slice spelling = vocab_spelling(&pair.original->vocab, added->token),
                     found = {added->spelling, added->length};
        bool loses_strip = added->rules.strip_right && !strips_right(&pair.saved->added, added->token);
        const char *option = added->rules.single_word         ? "single_word"
                             : added->rules.strip_left        ? "lstrip"
                             : loses_strip                    ? "rstrip"
                             : !slice_equals(found, spelling) ? "normalized"
                                                              : NULL;
        if (option)
            return UNWRITABLE(pair.error, "the option %s of the added token \"%.*s\"", option,
                              QUOTED(spelling));
    }
    return true;
}

bool tokenizer_check_saved(const struct tokenizer *original, const struct tokenizer *saved, sl_error *error)
{
    struct pair pair = {original, saved, error};
    bool ok = check_options(pair, &original->added) && check_options(pair, &original->added_normalized);
    for (size_t token = 0; ok && token < MIN(tokenizer_size(original), tokenizer_size(saved)); token++)
        ok = check_token(pair, (sl_token)token);
    /* A vocabulary may lack some bytes. */
    for (unsigned byte = 0; ok && byte < 256; byte++) {
        char name[8];
        snprintf(name, sizeof name, "\\x%02x", byte);
        ok = check_text(pair, (struct slice){&(char){(char)byte}, 1}, slice_of(name));
    }
    /* Runs of spaces are where scores tie. */
    char spaces[LONGEST_RUN];
    memset(spaces, ' ', sizeof spaces);
    for (size_t length = 1; ok && length <= sizeof spaces; length++)
        ok = check_in_context(pair, (struct slice){spaces, length});
    return ok;
}
