/* Takes text through a tokenizer's parts. Literal ranges become marks on bytes, which only the search for
 * added tokens reads, so that their edges never split a word. */
#include "text/tokenizer/parts.h"

#include "base/arith.h"

struct encoding {
    const struct tokenizer *tokenizer;
    struct tokens *out;
    struct normalizer_scratch normalizing;
    struct split_run splitting;
    struct bpe_scratch merging;
};

typedef bool encode_stage(struct encoding *encoding, struct traced text, sl_error *error);

/* Emits the set's tokens, and gives the text between them to the next stage. */
static bool encode_added(struct encoding *encoding, const struct added_set *set, struct traced text,
                         encode_stage *next, sl_error *error)
{
    struct added_walk walk = {.set = set, .text = text};
    struct traced plain;
    for (sl_token token; added_next(&walk, &plain, &token);) {
        if (plain.text.length && !next(encoding, plain, error))
            return false;
        if (token != NO_TOKEN && !ARRAY_PUSH(encoding->out, token, error))
            return false;
    }
    return true;
}

static bool encode_word(void *context, struct slice word, sl_error *error)
{
    struct encoding *encoding = context;
    return bpe_encode(&encoding->tokenizer->bpe, &encoding->merging, word, encoding->out, error);
}

static bool encode_normalized(struct encoding *encoding, struct traced text, sl_error *error)
{
    struct word whole = {.text = text.text};
    while (whole.first < text.text.length && text.marks[whole.first] & MARK_FIRST)
        whole.first++;
    return split_run_feed(&encoding->splitting, whole, error);
}

static bool encode_plain(struct encoding *encoding, struct traced text, sl_error *error)
{
    const struct tokenizer *tokenizer = encoding->tokenizer;
    return normalizer_apply(&tokenizer->normalizer, &encoding->normalizing, &text, error) &&
           encode_added(encoding, &tokenizer->added_normalized, text, encode_normalized, error);
}

static void mark(struct marked_text text, char *marks)
{
    for (size_t i = 0; i < text.literal_count; i++)
        for (size_t at = text.literal[i].start; at < MIN(text.literal[i].end, text.length); at++)
            marks[at] = MARK_LITERAL;
    struct character first = unicode_at((struct slice){text.bytes, text.length}, 0);
    for (size_t at = 0; at < first.length; at++)
        marks[at] |= MARK_FIRST;
}

bool tokenizer_encode(const struct tokenizer *tokenizer, struct marked_text text, struct tokens *out,
                      sl_error *error)
{
    if (!text.length)
        return true;
    char *marks = allocate(text.length, 1, error);
    if (!marks)
        return false;
    mark(text, marks);

    struct encoding encoding = {
        .tokenizer = tokenizer,
        .out = out,
        .splitting = {.splitter = &tokenizer->splitter, .take = encode_word, .context = &encoding},
    };
    struct traced whole = {{text.bytes, text.length}, marks};
    bool ok = encode_added(&encoding, &tokenizer->added, whole, encode_plain, error);
    normalizer_scratch_free(&encoding.normalizing);
    split_run_free(&encoding.splitting);
    bpe_scratch_free(&encoding.merging);
    free(marks);
    return ok;
}
