/* A tokenizer to GGUF metadata: the inverse of load_gguf.c. */
#include "text/tokenizer_save.h"

#include "base/arith.h"
#include "format/unwritable.h"
#include "text/tokenizer/gguf_types.h"
#include "text/tokenizer/parts.h"
#include "text/tokenizer/patterns.h"
#include "text/tokenizer/presets.h"
#include "text/tokenizer/refuse.h"
#include "text/tokenizer/scores.h"

#include <stdio.h>

/* Those that llama.cpp has been seen to split as Sluice does. Not all do. */
static const char *const written_presets[] = {"gpt-2",  "olmo",       "smollm",     "llama-bpe", "dbrx",
                                              "qwen2",  "stablelm2",  "qwen35",     "gpt-4o",    "kanana2",
                                              "tekken", "seed-coder", "deepseek-v3"};

#define DEEPSEEK_V3(breaks)                                                                                  \
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^" breaks                                        \
    "\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[" breaks "]*|\\s*[" breaks "]+|\\s+(?!\\S)|\\s+"

/* Where checkpoints spell a pattern otherwise than its preset does. */
static const struct {
    const char *preset;
    size_t step;
    const char *pattern;
} spellings[] = {
    {"seed-coder", 0,
     PATTERN_CONTRACTION "|" PATTERN_WORD_LEAD
                         "\\p{L}+|\\p{N}{1}| ?[^\\s\\p{L}\\p{N}\\r\\n]+|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"},
    {"deepseek-v3", 1, "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"},
    {"deepseek-v3", 2, DEEPSEEK_V3("\r\n")},
    {"deepseek-v3", 2, DEEPSEEK_V3("\\r\\n")},
};

static bool has_pattern(const struct matcher *matcher, const char *name, size_t step)
{
    for (size_t i = 0; i < COUNT_OF(spellings); i++)
        if (spellings[i].step == step && !strcmp(spellings[i].preset, name) &&
            matcher_is_pattern(matcher, spellings[i].pattern))
            return true;
    return matcher_is_pattern(matcher, preset_find(name)->patterns[step]);
}

/* A preset's only pattern matches every character, so to keep its matches alone is to isolate them. */
static bool isolates(const struct step *step, bool is_only)
{
    return step->kind == STEP_SPLIT &&
           (step->invert ? is_only && step->behavior == SPLIT_REMOVED : step->behavior == SPLIT_ISOLATED);
}

static bool splits_as(const struct splitter *splitter, const char *name)
{
    const char *const *patterns = preset_find(name)->patterns;
    size_t i = 0;
    for (; i < PRESET_PATTERN_LIMIT && patterns[i]; i++)
        if (i == splitter->count || !isolates(&splitter->steps[i], !patterns[1]) ||
            !has_pattern(&splitter->steps[i].matcher, name, i))
            return false;
    return splitter->count == i + 1 && splitter->steps[i].kind == STEP_BYTE_LEVEL;
}

static bool put_preset(const struct tokenizer *tokenizer, struct gguf_writer *writer, sl_error *error)
{
    const struct edit *edit = tokenizer->normalizer.edits;
    bool nfc = tokenizer->normalizer.count == 1 && edit->kind == EDIT_NORMAL_FORM && edit->form == FORM_NFC;
    if (tokenizer->normalizer.count && !nfc)
        return UNWRITABLE(error, "a byte-level tokenizer with a normalizer other than NFC");
    gguf_put_flag(writer, "normalizer.nfc", nfc);
    /* Where several names split alike, the one that implies the normal form is the vocabulary's usual one. */
    unsigned options = (nfc ? PRESET_NFC : 0) | (tokenizer->bpe.ignore_merges ? PRESET_IGNORE_MERGES : 0);
    static const unsigned compared[] = {PRESET_IGNORE_MERGES | PRESET_NFC, PRESET_IGNORE_MERGES};
    for (size_t round = 0; round < COUNT_OF(compared); round++)
        for (size_t i = 0; i < COUNT_OF(written_presets); i++) {
            const char *name = written_presets[i];
            if (!((preset_find(name)->options ^ options) & compared[round]) &&
                splits_as(&tokenizer->splitter, name)) {
                gguf_put_name(writer, "pre", name);
                return true;
            }
        }
    return UNWRITABLE(error, "a pre-tokenizer that is none of those that llama.cpp knows by name");
}

static bool put_merges(const struct bpe *bpe, struct gguf_writer *writer, sl_error *error)
{
    size_t count = 0;
    for (size_t i = 0; i < bpe->merges.count; i++)
        count += bpe->merges.items[i].left != NO_TOKEN;
    gguf_put_array(writer, "merges", CATALOG_STRINGS, count);
    struct string line = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < bpe->merges.count; i++) {
        struct merge merge = bpe->merges.items[i];
        if (merge.left == NO_TOKEN)
            continue;
        struct slice left = vocab_spelling(bpe->vocab, merge.left);
        struct slice right = vocab_spelling(bpe->vocab, merge.right);
        line.count = 0;
        ok = ((left.length && !memchr(left.bytes + 1, ' ', left.length - 1)) ||
              UNWRITABLE(error, "a merge of the token \"%.*s\"", QUOTED(left))) &&
             string_append(&line, left.bytes, left.length, error) && string_append(&line, " ", 1, error) &&
             string_append(&line, right.bytes, right.length, error);
        if (ok)
            gguf_add_text(writer, line.items, line.count);
    }
    free(line.items);
    return ok;
}

static bool holds(const struct string *text, struct slice expected)
{
    return slice_equals((struct slice){text->items, text->count}, expected);
}

bool tokenizer_has_prepend_scheme(const struct tokenizer *tokenizer)
{
    return splitter_has(&tokenizer->splitter, STEP_PREFIX) ||
           splitter_has(&tokenizer->splitter, STEP_PREFIX_FIRST);
}

static bool is_metaspace(const struct tokenizer *tokenizer)
{
    const struct step *first = tokenizer->splitter.steps;
    size_t count = 1 + tokenizer_has_prepend_scheme(tokenizer);
    return tokenizer->splitter.count == count && first->kind == STEP_MARK_SPACES &&
           !strcmp(first->text, SPACE_MARK) && !strcmp(first[count - 1].text, SPACE_MARK);
}

/* Gemma's splits at spaces, of which its normalizer has left none. */
static bool splits_at_spaces(const struct splitter *splitter)
{
    const struct step *step = splitter->steps;
    return splitter->count == 1 && step->kind == STEP_SPLIT && !step->invert &&
           holds(&step->matcher.text, SLICE(" "));
}

/* GGUF can say a mark for each space, and one more before stretches of text: before all, or by a scheme. */
static bool put_space_prefix(const struct tokenizer *tokenizer, struct gguf_writer *writer, sl_error *error)
{
    const struct splitter *splitter = &tokenizer->splitter;
    const struct edit *edit = tokenizer->normalizer.edits, *end = edit + tokenizer->normalizer.count;
    bool prefix = edit < end && edit->kind == EDIT_PREPEND && holds(&edit->text, SLICE(SPACE_MARK));
    edit += prefix;
    bool replaces = edit < end && edit->kind == EDIT_REPLACE && holds(&edit->matcher.text, SLICE(" ")) &&
                    holds(&edit->text, SLICE(SPACE_MARK));
    if (edit + replaces != end)
        return UNWRITABLE(error, "a normalizer that does more than mark spaces");
    bool leaves_whole = !splitter->count || (!prefix && splits_at_spaces(splitter));
    if (!is_metaspace(tokenizer) && !(replaces && leaves_whole))
        return UNWRITABLE(error, "a pre-tokenizer that is neither byte-level nor SentencePiece's");
    gguf_put_flag(writer, "add_space_prefix", prefix || tokenizer_has_prepend_scheme(tokenizer));
    if (tokenizer_has_prepend_scheme(tokenizer) && !prefix)
        gguf_put_name(writer, "metaspace.prepend_scheme",
                      splitter_has(splitter, STEP_PREFIX) ? "always" : "first");
    return true;
}

static bool put_scores(const struct bpe *bpe, uint32_t vocab_size, struct gguf_writer *writer,
                       sl_error *error)
{
    float *scores = scores_from_merges(bpe, error);
    if (!scores)
        return false;
    gguf_put_array(writer, "scores", CATALOG_FLOATS, vocab_size);
    for (size_t token = 0; token < vocab_size; token++)
        gguf_add_float(writer, token < bpe->vocab->entries.count ? scores[token] : 0);
    free(scores);
    return true;
}

static bool put_marked_spaces(const struct tokenizer *tokenizer, uint32_t vocab_size,
                              struct gguf_writer *writer, sl_error *error)
{
    const struct bpe *bpe = &tokenizer->bpe;
    if (!put_space_prefix(tokenizer, writer, error))
        return false;
    for (size_t byte = 0; byte < COUNT_OF(bpe->bytes); byte++)
        if (bpe->bytes[byte] == NO_TOKEN)
            return UNWRITABLE(error, "a tokenizer that is not byte-level and has no byte fallback");
    if (bpe->ignore_merges)
        return UNWRITABLE(error, "a tokenizer with both byte_fallback and ignore_merges");
    bool gemma = splits_at_spaces(&tokenizer->splitter);
    gguf_put_name(writer, "model", gemma ? "gemma4" : "llama");
    return gemma ? put_merges(bpe, writer, error) : put_scores(bpe, vocab_size, writer, error);
}

/* Only by the model's name does llama.cpp know that added tokens take in the white space after them. */
static void put_stripping(const struct added_set *added, struct gguf_writer *writer)
{
    for (size_t i = 0; i < added->tokens.count; i++) {
        if (added->tokens.items[i].rules.strip_right) {
            writer->section = "general";
            gguf_put_name(writer, "name", "Phi-3");
            return;
        }
    }
}

static int32_t type_of(const struct tokenizer *tokenizer, sl_token token)
{
    const struct vocab *vocab = &tokenizer->vocab;
    if (vocab_is(vocab, token, TOKEN_HIDDEN))
        return token == tokenizer->bpe.unknown && !tokenizer->pieces.byte_level ? TYPE_UNKNOWN : TYPE_CONTROL;
    if (vocab_is(vocab, token, TOKEN_ADDED))
        return TYPE_USER_DEFINED;
    if (!vocab_is(vocab, token, TOKEN_IN_MODEL))
        return TYPE_UNUSED;
    size_t length;
    const char *piece = tokenizer_piece(tokenizer, token, &length);
    return length == 1 && tokenizer->bpe.bytes[(uint8_t)*piece] == token ? TYPE_BYTE : TYPE_NORMAL;
}

static void put_tokens(const struct tokenizer *tokenizer, sl_token vocabulary, struct gguf_writer *writer)
{
    gguf_put_array(writer, "tokens", CATALOG_STRINGS, vocabulary);
    for (sl_token token = 0; token < vocabulary; token++) {
        char padding[24];
        struct slice spelling = type_of(tokenizer, token) == TYPE_UNUSED
                                    ? (struct slice){padding, sprintf(padding, "[PAD%d]", token)}
                                    : vocab_spelling(&tokenizer->vocab, token);
        gguf_add_text(writer, spelling.bytes, spelling.length);
    }
    gguf_put_array(writer, "token_type", CATALOG_INTEGERS, vocabulary);
    for (sl_token token = 0; token < vocabulary; token++)
        gguf_add_integer(writer, type_of(tokenizer, token));
}

static void put_id(struct gguf_writer *writer, const char *key, sl_token token, sl_token vocabulary)
{
    if (token != NO_TOKEN && token < vocabulary)
        gguf_put_count(writer, key, token);
}

static sl_token find_named(const struct tokenizer *tokenizer, const json_object *named, const char *name)
{
    const char *spelling = json_string(named, name);
    return spelling ? tokenizer_find(tokenizer, slice_of(spelling)) : NO_TOKEN;
}

static void put_names(const struct tokenizer *tokenizer, sl_token vocabulary, const json_object *named,
                      struct gguf_writer *writer)
{
    gguf_put_flag(writer, "add_bos_token", tokenizer->wants_bos);
    put_id(writer, "bos_token_id", tokenizer->bos, vocabulary);
    put_id(writer, "eos_token_id", tokenizer->eos, vocabulary);
    put_id(writer, "padding_token_id", find_named(tokenizer, named, "pad_token"), vocabulary);
    put_id(writer, "unknown_token_id",
           tokenizer->pieces.byte_level ? find_named(tokenizer, named, "unk_token") : tokenizer->bpe.unknown,
           vocabulary);

    /* There is room for two more ends, and readers know the usual ones by their spelling. */
    static const char *const keys[] = {"eot_token_id", "eom_token_id"};
    const struct vocab *vocab = &tokenizer->vocab;
    for (sl_token token = 0, used = 0; token < (sl_token)vocab->entries.count && used < 2; token++)
        if (token != tokenizer->eos && vocab_is(vocab, token, TOKEN_ENDS_REPLY) &&
            !tokenizer_is_turn_ending(tokenizer, token))
            put_id(writer, keys[used++], token, vocabulary);
}

/* An added token that has no embedding cannot be used, so it may go. */
static bool fits(const struct tokenizer *tokenizer, uint32_t vocab_size)
{
    for (size_t token = vocab_size; token < tokenizer_size(tokenizer); token++)
        if (!vocab_is(&tokenizer->vocab, (sl_token)token, TOKEN_ADDED))
            return false;
    return vocab_size <= VOCAB_LIMIT && MAX(tokenizer->bos, tokenizer->eos) < (sl_token)vocab_size;
}

bool tokenizer_save(const struct tokenizer *tokenizer, uint32_t vocab_size, const json_object *named,
                    struct gguf_writer *writer, sl_error *error)
{
    if (!fits(tokenizer, vocab_size))
        return UNWRITABLE(error, "a tokenizer of %zu tokens for %u embeddings", tokenizer_size(tokenizer),
                          vocab_size);
    put_stripping(&tokenizer->added, writer);
    writer->section = "tokenizer.ggml";
    put_tokens(tokenizer, (sl_token)vocab_size, writer);
    put_names(tokenizer, (sl_token)vocab_size, named, writer);
    if (!tokenizer->pieces.byte_level)
        return put_marked_spaces(tokenizer, vocab_size, writer, error);
    gguf_put_name(writer, "model", "gpt2");
    return put_preset(tokenizer, writer, error) && put_merges(&tokenizer->bpe, writer, error);
}
