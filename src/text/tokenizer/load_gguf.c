/* A tokenizer from GGUF metadata. */
#include "text/tokenizer/parts.h"

#include "base/arith.h"
#include "text/tokenizer/gguf_types.h"
#include "text/tokenizer/presets.h"
#include "text/tokenizer/refuse.h"

#include <math.h>

#define KEY(name) "tokenizer.ggml." name

enum { READER_BYTES = 256 * KIB }; /* what the catalog may hold while it reads an array */

struct gguf_load {
    struct tokenizer *tokenizer;
    const struct catalog *catalog;
    bool scored; /* SentencePiece: scores instead of merges */
    const char *prepend_scheme;
    sl_error *error;
};

static bool setting_flag(const struct gguf_load *load, const char *key, bool otherwise)
{
    json_object *value = json_member(load->catalog->settings, key);
    return value ? json_object_get_boolean(value) : otherwise;
}

static bool architecture_is(const struct gguf_load *load, const char *name)
{
    const char *architecture = json_string(load->catalog->settings, "general.architecture");
    return architecture && !strcmp(architecture, name);
}

static bool add_nfc(struct gguf_load *load)
{
    struct edit *edit =
        normalizer_add(&load->tokenizer->normalizer, EDIT_NORMAL_FORM, SLICE(""), load->error);
    if (edit)
        edit->form = FORM_NFC;
    return edit != NULL;
}

/* `pack` once wrote no key for NFC, and named "seed-coder" only for a tokenizer that has it. Those files
 * alone are aligned to pages. */
static bool was_packed_with_nfc(const struct gguf_load *load, const char *name)
{
    json_object *alignment = json_member(load->catalog->settings, "general.alignment");
    return !strcmp(name, "seed-coder") && json_object_get_int64(alignment) == 4096;
}

static bool set_up_byte_level(struct gguf_load *load)
{
    struct tokenizer *tokenizer = load->tokenizer;
    const char *name = json_string(load->catalog->settings, KEY("pre"));
    if (!name)
        return FAIL(load->error, SL_ERROR_UNSUPPORTED,
                    "the file does not name its pre-tokenizer in " KEY(
                        "pre") "; use a newer conversion of the model");
    /* Converters take Granite's for Refact's, though it does not split digits first. */
    if (!strcmp(name, "refact") && (architecture_is(load, "granite") || architecture_is(load, "granitemoe")))
        name = "gpt-2";
    const struct preset *preset = preset_find(name);
    if (!preset)
        return FAIL_UNSUPPORTED(load->error, "the pre-tokenizer \"%.80s\"", name);

    if (strcmp(load->prepend_scheme, "never") != 0)
        return FAIL_UNSUPPORTED(load->error, "a byte-level tokenizer with a metaspace.prepend_scheme");

    tokenizer->pieces.byte_level = true;
    tokenizer->bpe.ignore_merges = preset->options & PRESET_IGNORE_MERGES;
    tokenizer->wants_bos = preset->options & PRESET_BOS;
    bool usually_nfc = preset->options & PRESET_NFC || was_packed_with_nfc(load, name);
    if (setting_flag(load, KEY("normalizer.nfc"), usually_nfc) && !add_nfc(load))
        return false;
    for (size_t i = 0; i < PRESET_PATTERN_LIMIT && preset->patterns[i]; i++)
        if (!splitter_add_pattern(&tokenizer->splitter, preset->patterns[i], load->error))
            return false;
    return splitter_add(&tokenizer->splitter, STEP_BYTE_LEVEL, "", load->error) != NULL;
}

/* The same steps as the Metaspace of the tokenizer.json that the file was made from. */
static bool set_up_metaspace(struct gguf_load *load)
{
    struct splitter *splitter = &load->tokenizer->splitter;
    bool first = !strcmp(load->prepend_scheme, "first");
    if (!first && strcmp(load->prepend_scheme, "always") != 0)
        return FAIL_UNSUPPORTED(load->error, "the metaspace.prepend_scheme \"%.80s\"", load->prepend_scheme);
    return splitter_add(splitter, STEP_MARK_SPACES, SPACE_MARK, load->error) &&
           splitter_add(splitter, first ? STEP_PREFIX_FIRST : STEP_PREFIX, SPACE_MARK, load->error);
}

static bool set_up_marked_spaces(struct gguf_load *load)
{
    struct tokenizer *tokenizer = load->tokenizer;
    if (setting_flag(load, KEY("remove_extra_whitespaces"), false))
        return FAIL_UNSUPPORTED(load->error, KEY("remove_extra_whitespaces"));
    tokenizer->wants_bos = tokenizer->bpe.byte_fallback = tokenizer->bpe.fuse_unknown =
        tokenizer->pieces.byte_tokens = true;
    memcpy(tokenizer->pieces.space_mark, SPACE_MARK, sizeof SPACE_MARK);
    if (setting_flag(load, KEY("normalizer.nfc"), false) && !add_nfc(load))
        return false;
    if (strcmp(load->prepend_scheme, "never") != 0)
        return set_up_metaspace(load);
    bool has_scheme = json_member(load->catalog->settings, KEY("metaspace.prepend_scheme"));
    if (setting_flag(load, KEY("add_space_prefix"), load->scored && !has_scheme) &&
        !normalizer_add(&tokenizer->normalizer, EDIT_PREPEND, SLICE(SPACE_MARK), load->error))
        return false;
    struct edit *edit = normalizer_add(&tokenizer->normalizer, EDIT_REPLACE, SLICE(SPACE_MARK), load->error);
    return edit && matcher_for_text(&edit->matcher, SLICE(" "), load->error);
}

static bool set_up(struct gguf_load *load)
{
    const char *model = json_string(load->catalog->settings, KEY("model"));
    if (!model || !strcmp(model, "none") || !strcmp(model, "no_vocab"))
        return FAIL(load->error, SL_ERROR_FORMAT,
                    "the file holds no tokenizer; use a complete conversion of the model");
    static const char *const refused[] = {KEY("normalizer.lowercase"), KEY("normalizer.strip_accents")};
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        if (setting_flag(load, refused[i], false))
            return FAIL_UNSUPPORTED(load->error, "%s", refused[i]);
    const char *scheme = json_string(load->catalog->settings, KEY("metaspace.prepend_scheme"));
    load->prepend_scheme = scheme ? scheme : "never";
    load->scored = !strcmp(model, "llama");
    if (load->scored || !strcmp(model, "gemma4"))
        return set_up_marked_spaces(load);
    if (!strcmp(model, "gpt2"))
        return set_up_byte_level(load);
    return FAIL_UNSUPPORTED(load->error, "the tokenizer model \"%.80s\"", model);
}

/* The file has no place to say so, but Phi-3's added tokens take in the white space after them. */
static bool strips_right(const struct gguf_load *load, struct slice spelling)
{
    return load->scored && architecture_is(load, "phi3") && !slice_equals(spelling, SLICE("<unk>")) &&
           !slice_equals(spelling, SLICE("<s>")) && !slice_equals(spelling, SLICE("<|endoftext|>"));
}

static bool define_token(struct gguf_load *load, sl_token token, struct text_range range, int32_t type)
{
    struct tokenizer *tokenizer = load->tokenizer;
    if (type < TYPE_UNDEFINED || type > TYPE_BYTE)
        return FAIL_DAMAGED(load->error, "token %d has the unknown type %d", token, type);
    unsigned flags = type == TYPE_UNUSED ? TOKEN_HIDDEN | TOKEN_VERBATIM : TOKEN_IN_MODEL;
    if (type == TYPE_USER_DEFINED && tokenizer->pieces.byte_level)
        flags |= TOKEN_VERBATIM;
    if (!vocab_define(&tokenizer->vocab, token, range, flags, load->error))
        return false;
    if (type != TYPE_UNKNOWN && type != TYPE_CONTROL && type != TYPE_USER_DEFINED)
        return true;

    if (type == TYPE_UNKNOWN && !tokenizer->pieces.byte_level)
        tokenizer->bpe.unknown = token;
    struct slice spelling = vocab_spelling(&tokenizer->vocab, token);
    struct addition addition = {.special = type != TYPE_USER_DEFINED,
                                .rules.strip_right = strips_right(load, spelling)};
    if (load->scored && slice_starts_with(spelling, SLICE(SPACE_MARK)))
        addition.normalized = &spelling;
    return tokenizer_add(tokenizer, token, addition, load->error);
}

static bool define_tokens(struct gguf_load *load, struct catalog_array *tokens,
                          const struct catalog_array *types)
{
    struct vocab *vocab = &load->tokenizer->vocab;
    if (!tokens->count || tokens->count > VOCAB_LIMIT)
        return FAIL_DAMAGED(load->error, "it has %zu tokens", tokens->count);
    if (types->count && types->count != tokens->count)
        return FAIL_DAMAGED(load->error, "it has %zu token types for %zu tokens", types->count,
                            tokens->count);
    size_t length = tokens->starts[tokens->count];
    load->tokenizer->transient_bytes +=
        length + tokens->count * (sizeof *tokens->starts + sizeof *types->integers);
    if (!string_append(&vocab->text, tokens->text, length, load->error) ||
        !ARRAY_RESERVE(&vocab->entries, tokens->count, load->error))
        return false;
    for (size_t i = 0; i < tokens->count; i++) {
        struct text_range range = {tokens->starts[i], tokens->starts[i + 1]};
        if (!define_token(load, i, range, types->count ? types->integers[i] : TYPE_NORMAL))
            return false;
    }
    return vocab_index(vocab, load->error);
}

static bool read_tokens(struct gguf_load *load)
{
    struct catalog_array tokens = {0}, types = {0};
    bool ok = catalog_read_array(load->catalog, KEY("tokens"), CATALOG_STRINGS, &tokens, load->error) &&
              catalog_read_array(load->catalog, KEY("token_type"), CATALOG_INTEGERS, &types, load->error) &&
              define_tokens(load, &tokens, &types);
    catalog_array_free(&tokens);
    catalog_array_free(&types);
    return ok;
}

/* Leaves *token as it is when the file does not have the key. */
static bool read_named(struct gguf_load *load, const char *key, bool ends_reply, sl_token *token)
{
    json_object *value = json_member(load->catalog->settings, key);
    int64_t id = value ? json_object_get_int64(value) : *token;
    if (value && !json_object_is_type(value, json_type_int))
        return FAIL_DAMAGED(load->error, "%s is not a number", key);
    /* Some writers store "none" as -1, signed or not. */
    if (id == UINT32_MAX)
        id = NO_TOKEN;
    if (id < NO_TOKEN || id >= (int64_t)tokenizer_size(load->tokenizer))
        return FAIL_DAMAGED(load->error, "%s is out of range", key);
    *token = id;
    return tokenizer_name(load->tokenizer, *token, ends_reply, load->error);
}

/* Ollama lists them, and may leave the one that ends a turn out of the other keys. */
static bool read_listed_ends(struct gguf_load *load)
{
    struct catalog_array ends;
    bool ok = catalog_read_array(load->catalog, KEY("eos_token_ids"), CATALOG_INTEGERS, &ends, load->error);
    for (size_t i = 0; ok && i < ends.count; i++)
        if (ends.integers[i] >= 0 && (size_t)ends.integers[i] < tokenizer_size(load->tokenizer))
            ok = tokenizer_name(load->tokenizer, ends.integers[i], true, load->error);
    catalog_array_free(&ends);
    return ok;
}

static bool read_names(struct gguf_load *load)
{
    struct tokenizer *tokenizer = load->tokenizer;
    if (load->scored) {
        tokenizer->bos = vocab_find(&tokenizer->vocab, SLICE("<s>"));
        tokenizer->eos = vocab_find(&tokenizer->vocab, SLICE("</s>"));
    }
    tokenizer->wants_bos = setting_flag(load, KEY("add_bos_token"), tokenizer->wants_bos);
    sl_token end_of_turn = NO_TOKEN, end_of_message = NO_TOKEN;
    return read_named(load, KEY("bos_token_id"), false, &tokenizer->bos) &&
           read_named(load, KEY("eos_token_id"), true, &tokenizer->eos) &&
           read_named(load, KEY("eot_token_id"), true, &end_of_turn) &&
           read_named(load, KEY("eom_token_id"), true, &end_of_message) && read_listed_ends(load) &&
           (tokenizer->pieces.byte_level ||
            read_named(load, KEY("unknown_token_id"), false, &tokenizer->bpe.unknown));
}

static bool take_scores(struct gguf_load *load, struct catalog_array *scores)
{
    size_t count = tokenizer_size(load->tokenizer);
    if (scores->count != count)
        return FAIL_DAMAGED(load->error, "it has %zu scores for %zu tokens", scores->count, count);
    for (size_t i = 0; i < count; i++)
        if (isnan(scores->floats[i]))
            return FAIL_DAMAGED(load->error, "the score of token %zu is not a number", i);
    load->tokenizer->bpe.scores = scores->floats;
    scores->floats = NULL;
    return true;
}

static bool has_joined_tokens(const struct vocab *vocab)
{
    for (size_t token = 0; token < vocab->entries.count; token++) {
        struct slice spelling = vocab_spelling(vocab, token);
        if (vocab->entries.items[token].flags == TOKEN_IN_MODEL && spelling.length &&
            unicode_at(spelling, 0).length < spelling.length && !added_is_markup(spelling))
            return true;
    }
    return false;
}

static bool add_merges(struct gguf_load *load, struct catalog_array *merges)
{
    struct tokenizer *tokenizer = load->tokenizer;
    if (!merges->count && has_joined_tokens(&tokenizer->vocab))
        return FAIL_DAMAGED(load->error, "it has no merges");
    if (!bpe_reserve_merges(&tokenizer->bpe, merges->count, load->error))
        return false;
    for (size_t i = 0; i < merges->count; i++)
        if (!bpe_add_merge_line(&tokenizer->bpe, merges->text + merges->starts[i],
                                merges->starts[i + 1] - merges->starts[i], load->error))
            return false;
    /* The arrays of tokens are gone by now. */
    uint64_t held =
        merges->count ? merges->starts[merges->count] + merges->count * sizeof *merges->starts : 0;
    tokenizer->transient_bytes = MAX(tokenizer->transient_bytes, held);
    return true;
}

static bool read_ranks(struct gguf_load *load)
{
    struct catalog_array array = {0};
    bool ok = load->scored
                  ? catalog_read_array(load->catalog, KEY("scores"), CATALOG_FLOATS, &array, load->error) &&
                        take_scores(load, &array)
                  : catalog_read_array(load->catalog, KEY("merges"), CATALOG_STRINGS, &array, load->error) &&
                        add_merges(load, &array);
    catalog_array_free(&array);
    return ok;
}

bool tokenizer_load_gguf(struct tokenizer *tokenizer, const struct catalog *catalog, sl_error *error)
{
    struct gguf_load load = {.tokenizer = tokenizer, .catalog = catalog, .error = error};
    bool ok = set_up(&load) && read_tokens(&load) && read_names(&load) && read_ranks(&load);
    tokenizer->transient_bytes += READER_BYTES;
    return ok;
}
