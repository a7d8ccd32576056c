#include "text/tokenizer/parts.h"

#include "base/arith.h"

/* What the allocator adds to the few dozen arrays of a tokenizer, and what compiling a pattern needs. */
enum { ALLOCATOR_BYTES = 64 * KIB, COMPILER_BYTES = 256 * KIB };

/* </s> is not here: Gemma has it as an HTML tag, and models that end with it name it. */
static const char *const turn_endings[] = {
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|eom|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<end_of_turn>",
    "<turn|>",
    "<eos>",
    "<EOT>",
    "[EOT]",
    "[EOS]",
    "[|endofturn|]",
    "<|END_OF_TURN_TOKEN|>",
    "<end_of_utterance>",
    "<｜end▁of▁sentence｜>",
};

bool tokenizer_add(struct tokenizer *tokenizer, sl_token token, struct addition addition, sl_error *error)
{
    struct slice spelling = vocab_spelling(&tokenizer->vocab, token);
    addition.rules.control = addition.special || added_is_markup(spelling);
    tokenizer->vocab.entries.items[token].flags |=
        TOKEN_ADDED | (addition.special ? TOKEN_HIDDEN : 0) |
        (addition.rules.control ? TOKEN_CONTROL | TOKEN_VERBATIM : 0);
    if (addition.normalized)
        return added_insert(&tokenizer->added_normalized, *addition.normalized, token, addition.rules, error);
    return added_insert(&tokenizer->added, spelling, token, addition.rules, error);
}

bool tokenizer_name(struct tokenizer *tokenizer, sl_token token, bool ends_reply, sl_error *error)
{
    if (token == NO_TOKEN)
        return true;
    struct vocab *vocab = &tokenizer->vocab;
    if (ends_reply)
        vocab->entries.items[token].flags |= TOKEN_ENDS_REPLY;
    if (vocab_is(vocab, token, TOKEN_ADDED) || !added_is_markup(vocab_spelling(vocab, token)))
        return true;
    return tokenizer_add(tokenizer, token, (struct addition){.special = true}, error);
}

sl_token tokenizer_find(const struct tokenizer *tokenizer, struct slice spelling)
{
    const struct vocab *vocab = &tokenizer->vocab;
    sl_token token = vocab_find(vocab, spelling);
    for (size_t id = 0; token == NO_TOKEN && id < vocab->entries.count; id++)
        if (vocab_is(vocab, id, TOKEN_ADDED) && slice_equals(vocab_spelling(vocab, id), spelling))
            token = id;
    return token;
}

bool tokenizer_is_turn_ending(const struct tokenizer *tokenizer, sl_token token)
{
    const struct vocab *vocab = &tokenizer->vocab;
    for (size_t i = 0; vocab_is(vocab, token, TOKEN_CONTROL) && i < COUNT_OF(turn_endings); i++)
        if (slice_equals(vocab_spelling(vocab, token), slice_of(turn_endings[i])))
            return true;
    return false;
}

static void mark_turn_endings(struct tokenizer *tokenizer)
{
    struct vocab *vocab = &tokenizer->vocab;
    /* Where one of these ends the reply, <|end|> only closes a message within it. */
    bool end_is_final = tokenizer_find(tokenizer, SLICE("<|return|>")) == NO_TOKEN &&
                        tokenizer_find(tokenizer, SLICE("<|flush|>")) == NO_TOKEN;
    for (size_t token = 0; token < vocab->entries.count; token++) {
        struct slice spelling = vocab_spelling(vocab, token);
        if (tokenizer_is_turn_ending(tokenizer, token) ||
            (end_is_final && vocab_is(vocab, token, TOKEN_CONTROL) &&
             slice_equals(spelling, SLICE("<|end|>"))))
            vocab->entries.items[token].flags |= TOKEN_ENDS_REPLY;
    }
}

static bool load(struct tokenizer *tokenizer, const struct catalog *catalog, sl_error *error)
{
    tokenizer->bos = tokenizer->eos = tokenizer->bpe.unknown = NO_TOKEN;
    tokenizer->bpe.vocab = &tokenizer->vocab;
    if (!(catalog->format == FORMAT_GGUF ? tokenizer_load_gguf : tokenizer_load_json)(tokenizer, catalog,
                                                                                      error))
        return false;
    tokenizer->wants_bos &= tokenizer->bos != NO_TOKEN;
    mark_turn_endings(tokenizer);
    added_finish(&tokenizer->added);
    added_finish(&tokenizer->added_normalized);
    bpe_finish(&tokenizer->bpe);
    return pieces_decode(&tokenizer->pieces, &tokenizer->vocab, error);
}

struct tokenizer *tokenizer_load(const struct catalog *catalog, sl_error *error)
{
    struct tokenizer *tokenizer = allocate(1, sizeof *tokenizer, error);
    if (!tokenizer || load(tokenizer, catalog, error))
        return tokenizer;
    if (!strstr(error->message, catalog->path))
        error_prefix(error, "%s", catalog->path);
    tokenizer_free(tokenizer);
    return NULL;
}

void tokenizer_free(struct tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    vocab_free(&tokenizer->vocab);
    added_free(&tokenizer->added);
    added_free(&tokenizer->added_normalized);
    normalizer_free(&tokenizer->normalizer);
    splitter_free(&tokenizer->splitter);
    bpe_free(&tokenizer->bpe);
    pieces_free(&tokenizer->pieces);
    free(tokenizer);
}

static uint64_t added_sets_bytes(const struct tokenizer *tokenizer)
{
    return added_bytes(&tokenizer->added) + added_bytes(&tokenizer->added_normalized);
}

uint64_t tokenizer_bytes(const struct tokenizer *tokenizer)
{
    return sizeof *tokenizer + ALLOCATOR_BYTES + vocab_bytes(&tokenizer->vocab) +
           added_sets_bytes(tokenizer) + normalizer_bytes(&tokenizer->normalizer) +
           splitter_bytes(&tokenizer->splitter) + bpe_bytes(&tokenizer->bpe) + tokenizer->pieces.allocated;
}

uint64_t tokenizer_load_bytes(const struct tokenizer *tokenizer)
{
    /* The added tokens' arrays are there twice while they grow and while they are sorted. */
    return tokenizer_bytes(tokenizer) + tokenizer->transient_bytes + added_sets_bytes(tokenizer) +
           COMPILER_BYTES;
}

size_t tokenizer_size(const struct tokenizer *tokenizer)
{
    return tokenizer->vocab.entries.count;
}

sl_token tokenizer_bos(const struct tokenizer *tokenizer)
{
    return tokenizer->bos;
}

sl_token tokenizer_eos(const struct tokenizer *tokenizer)
{
    return tokenizer->eos;
}

bool tokenizer_wants_bos(const struct tokenizer *tokenizer)
{
    return tokenizer->wants_bos;
}

bool tokenizer_ends_reply(const struct tokenizer *tokenizer, sl_token token)
{
    return vocab_is(&tokenizer->vocab, token, TOKEN_ENDS_REPLY);
}

bool tokenizer_is_control(const struct tokenizer *tokenizer, sl_token token)
{
    const struct vocab *vocab = &tokenizer->vocab;
    return vocab_is(vocab, token, TOKEN_HIDDEN) ||
           (vocab_is(vocab, token, TOKEN_ADDED) && added_is_markup(vocab_spelling(vocab, token)));
}

bool tokenizer_is_hidden(const struct tokenizer *tokenizer, sl_token token)
{
    return vocab_is(&tokenizer->vocab, token, TOKEN_HIDDEN);
}

const char *tokenizer_piece(const struct tokenizer *tokenizer, sl_token token, size_t *length)
{
    const struct pieces *pieces = &tokenizer->pieces;
    bool known = token >= 0 && (size_t)token < tokenizer_size(tokenizer);
    *length = known ? pieces->starts[token + 1] - pieces->starts[token] : 0;
    return known ? pieces->bytes + pieces->starts[token] : "";
}

bool tokenizer_prefixes_space(const struct tokenizer *tokenizer)
{
    for (size_t i = 0; i < tokenizer->normalizer.count; i++) {
        const struct edit *edit = &tokenizer->normalizer.edits[i];
        if (edit->kind == EDIT_PREPEND &&
            (!strcmp(edit->text.items, " ") || !strcmp(edit->text.items, SPACE_MARK)))
            return true;
    }
    return splitter_has(&tokenizer->splitter, STEP_PREFIX) ||
           splitter_has(&tokenizer->splitter, STEP_PREFIX_FIRST);
}
