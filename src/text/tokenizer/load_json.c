/* A tokenizer from tokenizer.json: its vocabulary, added tokens and merges. */
#include "text/tokenizer/load_json.h"

#include "base/arith.h"
#include "text/tokenizer/refuse.h"

#include <inttypes.h>

static struct slice span_text(struct text_span span)
{
    return (struct slice){span.start, span.start ? span.end - span.start : 0};
}

bool json_load_fields(struct json_load *load, struct text_span object, const char *what,
                      const struct json_field *fields, size_t count)
{
    for (size_t i = 0; i < count; i++)
        *fields[i].value = (struct text_span){0};
    struct json_scan scan = json_scan_start(object, '{');
    for (struct text_span key, value; json_scan_next(&scan, &key, &value);)
        for (size_t i = 0; i < count; i++)
            if (json_scan_is(key, fields[i].key) && !slice_equals(span_text(value), SLICE("null")))
                *fields[i].value = value;
    return !scan.failed || FAIL_DAMAGED(load->error, "%s is not a whole JSON object", what);
}

bool json_load_is_true(struct text_span value)
{
    return slice_equals(span_text(value), SLICE("true"));
}

bool json_load_string(struct json_load *load, struct text_span value, struct slice *out)
{
    load->spelling.count = 0;
    bool ok = json_scan_string(value, &load->spelling, load->error);
    *out = (struct slice){load->spelling.items, load->spelling.count};
    return ok;
}

bool json_load_file(struct json_load *load, const char *name, struct string *text, struct text_span *root)
{
    if (!catalog_read_text(load->catalog, name, text, load->error))
        return false;
    load->tokenizer->transient_bytes += text->capacity;
    struct slice all = text->items ? (struct slice){text->items, text->count} : SLICE("{}");
    *root = (struct text_span){all.bytes + (slice_starts_with(all, SLICE("\xef\xbb\xbf")) ? 3 : 0),
                               all.bytes + all.length};
    return true;
}

/* At least as many as there are, and much quicker to count than by scanning. */
static size_t count_strings(struct text_span value)
{
    struct slice text = span_text(value);
    size_t quotes = 0;
    for (size_t i = 0; i < text.length; i++)
        quotes += text.bytes[i] == '"';
    return quotes / 2;
}

static bool read_id(struct json_load *load, struct text_span value, uint64_t *id)
{
    struct slice text = span_text(value);
    return json_scan_integer(value, id) ||
           FAIL_DAMAGED(load->error, "token id \"%.*s\" is out of range", QUOTED(text));
}

static bool read_vocab(struct json_load *load, struct text_span object, size_t added_count)
{
    struct vocab *vocab = &load->tokenizer->vocab;
    if (!ARRAY_RESERVE(&vocab->entries, MIN(count_strings(object) + added_count, VOCAB_LIMIT), load->error))
        return false;
    struct json_scan scan = json_scan_start(object, '{');
    for (struct text_span key, value; json_scan_next(&scan, &key, &value);) {
        size_t start = vocab->text.count;
        uint64_t id;
        if (!json_scan_string(key, &vocab->text, load->error) || !read_id(load, value, &id) ||
            !vocab_define(vocab, id, (struct text_range){start, vocab->text.count}, TOKEN_IN_MODEL,
                          load->error))
            return false;
    }
    if (scan.failed)
        return FAIL_DAMAGED(load->error, "its vocab is not a whole JSON object");
    return vocab_index(vocab, load->error);
}

static bool add_token(struct json_load *load, sl_token token, struct addition addition, bool normalized)
{
    struct tokenizer *tokenizer = load->tokenizer;
    if (!normalized)
        return tokenizer_add(tokenizer, token, addition, load->error);
    struct slice spelling = vocab_spelling(&tokenizer->vocab, token);
    char *marks = allocate(spelling.length, 1, load->error);
    struct traced text = {spelling, marks};
    addition.normalized = &text.text;
    bool ok = marks && normalizer_apply(&tokenizer->normalizer, &load->normalizing, &text, load->error) &&
              tokenizer_add(tokenizer, token, addition, load->error);
    free(marks);
    return ok;
}

/* The tokenizers package ignores the id that the file gives: a token keeps its id in the vocabulary, or takes
 * the next one. Where the two differ, there is no telling which the model was trained with. */
static bool define_added(struct json_load *load, struct slice spelling, uint64_t id)
{
    struct vocab *vocab = &load->tokenizer->vocab;
    sl_token known = vocab_find(vocab, spelling);
    uint64_t expected = known != NO_TOKEN ? (uint64_t)known : vocab->entries.count;
    if (id != expected || vocab_is(vocab, id, TOKEN_ADDED))
        return FAIL_DAMAGED(load->error, "the added token \"%.*s\" cannot have the id %" PRIu64,
                            QUOTED(spelling), id);
    if (known != NO_TOKEN)
        return true;
    struct text_range range = {vocab->text.count, vocab->text.count + spelling.length};
    return string_append(&vocab->text, spelling.bytes, spelling.length, load->error) &&
           vocab_define(vocab, id, range, load->tokenizer->pieces.byte_level ? TOKEN_VERBATIM : 0,
                        load->error);
}

bool json_load_added(struct json_load *load, struct text_span entry, const uint64_t *config_id)
{
    struct text_span id, content, special, normalized, single_word, lstrip, rstrip;
    struct slice spelling;
    uint64_t token = config_id ? *config_id : 0;
    if (!JSON_LOAD_FIELDS(load, entry, "an added token", {"id", &id}, {"content", &content},
                          {"special", &special}, {"normalized", &normalized}, {"single_word", &single_word},
                          {"lstrip", &lstrip}, {"rstrip", &rstrip}) ||
        !json_load_string(load, content, &spelling) || (!config_id && !read_id(load, id, &token)))
        return false;
    if (!spelling.length || (config_id && vocab_find(&load->tokenizer->vocab, spelling) != NO_TOKEN))
        return true;
    struct addition addition = {
        .special = json_load_is_true(special),
        .rules = {.single_word = json_load_is_true(single_word),
                  .strip_left = json_load_is_true(lstrip),
                  .strip_right = json_load_is_true(rstrip)},
    };
    return define_added(load, spelling, token) &&
           add_token(load, token, addition, json_load_is_true(normalized));
}

static bool read_added_tokens(struct json_load *load, struct text_span array)
{
    if (!array.start)
        return true;
    struct json_scan scan = json_scan_start(array, '[');
    for (struct text_span entry; json_scan_next(&scan, NULL, &entry);)
        if (!json_load_added(load, entry, NULL))
            return false;
    return !scan.failed || FAIL_DAMAGED(load->error, "its added_tokens are not a whole JSON array");
}

static bool read_merge_line(struct json_load *load, struct text_span value)
{
    struct slice line;
    if (!json_load_string(load, value, &line))
        return false;
    return slice_starts_with(line, SLICE("#version")) ||
           bpe_add_merge_line(&load->tokenizer->bpe, load->spelling.items, line.length, load->error);
}

static bool read_merge_pair(struct json_load *load, struct text_span value)
{
    struct json_scan scan = json_scan_start(value, '[');
    struct text_span left, right, extra;
    if (!json_scan_next(&scan, NULL, &left) || !json_scan_next(&scan, NULL, &right) ||
        json_scan_next(&scan, NULL, &extra) || scan.failed) {
        struct slice text = span_text(value);
        return FAIL_DAMAGED(load->error, "the merge %.*s is not a pair", QUOTED(text));
    }
    struct slice first;
    return json_load_string(load, left, &first) && json_scan_string(right, &load->spelling, load->error) &&
           bpe_add_merge(&load->tokenizer->bpe, (struct slice){load->spelling.items, load->spelling.count},
                         first.length, load->error);
}

/* Merges are all spelled "a b", or all ["a", "b"]. */
static bool read_merges(struct json_load *load, struct text_span array)
{
    struct json_scan scan = json_scan_start(array, '[');
    struct text_span merge;
    bool more = json_scan_next(&scan, NULL, &merge), pairs = more && *merge.start == '[';
    if (!bpe_reserve_merges(&load->tokenizer->bpe, count_strings(array) / (pairs ? 2 : 1), load->error))
        return false;
    for (; more; more = json_scan_next(&scan, NULL, &merge))
        if (!(pairs ? read_merge_pair(load, merge) : read_merge_line(load, merge)))
            return false;
    return !scan.failed || FAIL_DAMAGED(load->error, "its merges are not a whole JSON array");
}

static bool read_unknown(struct json_load *load, struct text_span value)
{
    struct slice spelling;
    if (!value.start)
        return true;
    if (!json_load_string(load, value, &spelling))
        return false;
    /* Byte-level vocabularies may name one that they lack, and never need. */
    struct tokenizer *tokenizer = load->tokenizer;
    tokenizer->bpe.unknown = vocab_find(&tokenizer->vocab, spelling);
    if (tokenizer->bpe.unknown == NO_TOKEN && !tokenizer->bpe.byte_fallback &&
        !splitter_has(&tokenizer->splitter, STEP_BYTE_LEVEL))
        return FAIL_DAMAGED(load->error, "its unk_token \"%.*s\" is not in its vocab", QUOTED(spelling));
    return true;
}

struct model {
    struct text_span vocab, merges, unknown;
};

static bool read_model(struct json_load *load, struct text_span object, struct model *model)
{
    struct text_span type, dropout, prefix, suffix, fuse_unknown, byte_fallback, ignore_merges;
    if (!JSON_LOAD_FIELDS(load, object, "its model", {"type", &type}, {"vocab", &model->vocab},
                          {"merges", &model->merges}, {"unk_token", &model->unknown}, {"dropout", &dropout},
                          {"continuing_subword_prefix", &prefix}, {"end_of_word_suffix", &suffix},
                          {"fuse_unk", &fuse_unknown}, {"byte_fallback", &byte_fallback},
                          {"ignore_merges", &ignore_merges}))
        return false;
    struct slice name = span_text(type);
    if (type.start && !json_scan_is(type, "BPE"))
        return FAIL_UNSUPPORTED(load->error, "the tokenizer model %.*s", QUOTED(name));
    if (!type.start && !model->merges.start)
        return FAIL_UNSUPPORTED(load->error, "a tokenizer model without merges");
    if (dropout.start && strspn(dropout.start, "0.") < span_text(dropout).length)
        return FAIL_UNSUPPORTED(load->error, "a tokenizer with dropout");
    if (prefix.start && !json_scan_is(prefix, ""))
        return FAIL_UNSUPPORTED(load->error, "a tokenizer with a continuing_subword_prefix");
    if (suffix.start && !json_scan_is(suffix, ""))
        return FAIL_UNSUPPORTED(load->error, "a tokenizer with an end_of_word_suffix");
    struct bpe *bpe = &load->tokenizer->bpe;
    bpe->fuse_unknown = json_load_is_true(fuse_unknown);
    bpe->byte_fallback = json_load_is_true(byte_fallback);
    bpe->ignore_merges = json_load_is_true(ignore_merges);
    return true;
}

static bool read_root(struct json_load *load, struct text_span root)
{
    enum { STRINGS_PER_ADDED_TOKEN = 8 };
    struct text_span object, added;
    struct json_sections sections;
    struct model model;
    return JSON_LOAD_FIELDS(load, root, "tokenizer.json", {"model", &object}, {"added_tokens", &added},
                            {"normalizer", &sections.normalizer}, {"pre_tokenizer", &sections.pre_tokenizer},
                            {"post_processor", &sections.post_processor}, {"decoder", &sections.decoder}) &&
           read_model(load, object, &model) && json_load_steps(load, &sections) &&
           read_vocab(load, model.vocab, count_strings(added) / STRINGS_PER_ADDED_TOKEN) &&
           read_unknown(load, model.unknown) && read_added_tokens(load, added) && json_load_names(load) &&
           read_merges(load, model.merges);
}

/* Kimi's repositories have only tiktoken's list, and transformers cannot save a tokenizer.json from it. */
static bool refuse_absence(const struct catalog *catalog, sl_error *error)
{
    const char *family = json_string(catalog->settings, "model_type");
    if (catalog_has_file(catalog, "tiktoken.model") || (family && !strncmp(family, "kimi", strlen("kimi"))))
        return FAIL(error, SL_ERROR_UNSUPPORTED,
                    "there is no tokenizer.json, and a vocabulary in tiktoken.model is not supported; use a "
                    "GGUF file of this model");
    return FAIL(
        error, SL_ERROR_NOT_FOUND,
        "there is no tokenizer.json; copy it from the model's repository, save one with transformers, "
        "or use a GGUF file of this model");
}

bool tokenizer_load_json(struct tokenizer *tokenizer, const struct catalog *catalog, sl_error *error)
{
    struct json_load load = {.tokenizer = tokenizer, .catalog = catalog, .error = error};
    struct string text = {0};
    struct text_span root;
    bool ok = json_load_file(&load, "tokenizer.json", &text, &root);
    if (ok && !text.items)
        ok = refuse_absence(catalog, error);
    ok = ok && read_root(&load, root);
    /* An array that grows is there twice for a moment. The vocabulary's are done before the pieces take their
     * room, so only what exceeds that counts. */
    const struct vocab *vocab = &tokenizer->vocab;
    uint64_t grown = MAX(vocab->text.capacity, vocab->entries.capacity * sizeof *vocab->entries.items);
    tokenizer->transient_bytes += saturating_sub(grown, vocab->text.count) + 2 * load.spelling.capacity;
    normalizer_scratch_free(&load.normalizing);
    free(load.spelling.items);
    free(text.items);
    return ok;
}
