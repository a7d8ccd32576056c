/* The normalizer, pre-tokenizer, post-processor and decoder of a tokenizer.json. */
#include "text/tokenizer/load_json.h"

#include "base/arith.h"
#include "text/tokenizer/patterns.h"
#include "text/tokenizer/refuse.h"

enum { SECTION_LIMIT = MIB, SECTION_VALUE_LIMIT = 4096, TREE_BYTES_PER_VALUE = 1024 };

/* One of the four. Each is a step with a type, or a Sequence of them. */
struct section {
    const char *name, *sequence_key;
    bool (*read)(struct json_load *load, const char *type, json_object *step);
};

static bool flag(json_object *step, const char *key, bool otherwise)
{
    json_object *value = json_member(step, key);
    return value ? json_object_get_boolean(value) : otherwise;
}

/* A member that is a string. Its bytes are NULL if there is none. */
static struct slice text_member(json_object *step, const char *key)
{
    const char *text = json_string(step, key);
    return (struct slice){text, text ? json_object_get_string_len(json_member(step, key)) : 0};
}

static json_object *item(json_object *array, size_t index)
{
    return json_object_is_type(array, json_type_array) ? json_object_array_get_idx(array, index) : NULL;
}

static bool lacks(struct json_load *load, const char *key)
{
    return FAIL_DAMAGED(load->error, "one of its steps has no valid \"%s\"", key);
}

/* The position of a name in a list, or -1. */
static int position(const char *name, const char *const *names, size_t count)
{
    for (size_t i = 0; name && i < count; i++)
        if (!strcmp(name, names[i]))
            return i;
    return -1;
}

static bool is_one_character(struct slice text)
{
    return text.length && unicode_at(text, 0).code > 0 && unicode_at(text, 0).length == text.length;
}

static bool read_pattern(struct json_load *load, json_object *step, struct matcher *matcher)
{
    json_object *pattern = json_member(step, "pattern");
    struct slice regex = text_member(pattern, "Regex"), text = text_member(pattern, "String");
    if (regex.bytes)
        return matcher_for_pattern(matcher, regex, load->error);
    return text.bytes ? matcher_for_text(matcher, text, load->error) : lacks(load, "pattern");
}

static struct edit *add_edit(struct json_load *load, enum edit_kind kind, json_object *step,
                             const char *text_key)
{
    struct slice text = text_key ? text_member(step, text_key) : SLICE("");
    if (text.bytes)
        return normalizer_add(&load->tokenizer->normalizer, kind, text, load->error);
    lacks(load, text_key);
    return NULL;
}

static bool read_normalizer(struct json_load *load, const char *type, json_object *step)
{
    static const char *const forms[] = {
        [FORM_NFD] = "NFD", [FORM_NFC] = "NFC", [FORM_NFKD] = "NFKD", [FORM_NFKC] = "NFKC"};
    if (!strcmp(type, "Prepend"))
        return add_edit(load, EDIT_PREPEND, step, "prepend") != NULL;
    if (!strcmp(type, "Replace")) {
        struct edit *edit = add_edit(load, EDIT_REPLACE, step, "content");
        return edit && read_pattern(load, step, &edit->matcher);
    }
    int form = position(type, forms, COUNT_OF(forms));
    if (form < 0 && strcmp(type, "Strip") != 0)
        return FAIL_UNSUPPORTED(load->error, "the normalizer \"%.80s\"", type);
    struct edit *edit = add_edit(load, form < 0 ? EDIT_STRIP : EDIT_NORMAL_FORM, step, NULL);
    if (!edit)
        return false;
    edit->form = MAX(form, 0);
    edit->strip_left = flag(step, "strip_left", false);
    edit->strip_right = flag(step, "strip_right", false);
    return true;
}

static struct step *add_split(struct json_load *load, enum behavior behavior, bool (*is_member)(int32_t))
{
    struct step *split = splitter_add(&load->tokenizer->splitter, STEP_SPLIT, "", load->error);
    if (split) {
        split->behavior = behavior;
        split->matcher.is_member = is_member;
    }
    return split;
}

/* Split, which has a pattern, and Punctuation. */
static bool read_split(struct json_load *load, json_object *step, bool (*is_member)(int32_t))
{
    static const char *const behaviors[] = {
        [SPLIT_ISOLATED] = "Isolated",
        [SPLIT_REMOVED] = "Removed",
        [SPLIT_WITH_PREVIOUS] = "MergedWithPrevious",
        [SPLIT_WITH_NEXT] = "MergedWithNext",
        [SPLIT_CONTIGUOUS] = "Contiguous",
    };
    const char *name = json_string(step, "behavior");
    int behavior = name ? position(name, behaviors, COUNT_OF(behaviors)) : SPLIT_ISOLATED;
    if (behavior < 0)
        return FAIL_UNSUPPORTED(load->error, "the split behavior \"%.80s\"", name);
    struct step *split = add_split(load, behavior, is_member);
    if (!split || is_member)
        return split != NULL;
    split->invert = flag(step, "invert", false);
    return read_pattern(load, step, &split->matcher);
}

static bool add_character_split(struct json_load *load, enum behavior behavior, json_object *step,
                                const char *key)
{
    struct slice character = text_member(step, key);
    if (!is_one_character(character))
        return lacks(load, key);
    struct step *split = add_split(load, behavior, NULL);
    return split && matcher_for_text(&split->matcher, character, load->error);
}

static bool read_byte_level(struct json_load *load, json_object *step)
{
    struct splitter *splitter = &load->tokenizer->splitter;
    return (!flag(step, "add_prefix_space", true) || splitter_add(splitter, STEP_PREFIX, " ", load->error)) &&
           (!flag(step, "use_regex", true) || splitter_add_pattern(splitter, PATTERN_GPT2, load->error)) &&
           splitter_add(splitter, STEP_BYTE_LEVEL, "", load->error);
}

static bool read_metaspace(struct json_load *load, json_object *step)
{
    enum { ALWAYS, FIRST, NEVER };
    static const char *const schemes[] = {[ALWAYS] = "always", [FIRST] = "first", [NEVER] = "never"};
    const char *name = json_string(step, "prepend_scheme");
    int scheme = !flag(step, "add_prefix_space", true) ? NEVER
                 : name                                ? position(name, schemes, COUNT_OF(schemes))
                                                       : ALWAYS;
    if (scheme < 0)
        return FAIL_UNSUPPORTED(load->error, "the prepend_scheme \"%.80s\"", name);
    struct slice mark = text_member(step, "replacement");
    if (!is_one_character(mark))
        return lacks(load, "replacement");
    struct splitter *splitter = &load->tokenizer->splitter;
    return splitter_add(splitter, STEP_MARK_SPACES, mark.bytes, load->error) &&
           (scheme == NEVER || splitter_add(splitter, scheme == FIRST ? STEP_PREFIX_FIRST : STEP_PREFIX,
                                            mark.bytes, load->error)) &&
           (!flag(step, "split", true) || add_character_split(load, SPLIT_WITH_NEXT, step, "replacement"));
}

static bool read_pre_tokenizer(struct json_load *load, const char *type, json_object *step)
{
    if (!strcmp(type, "Split"))
        return read_split(load, step, NULL);
    if (!strcmp(type, "ByteLevel"))
        return read_byte_level(load, step);
    if (!strcmp(type, "Metaspace"))
        return read_metaspace(load, step);
    if (!strcmp(type, "Punctuation"))
        return read_split(load, step, unicode_is_punctuation);
    if (!strcmp(type, "Digits"))
        return add_split(load, flag(step, "individual_digits", false) ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS,
                         unicode_is_number);
    if (!strcmp(type, "CharDelimiterSplit"))
        return add_character_split(load, SPLIT_REMOVED, step, "delimiter");
    if (!strcmp(type, "WhitespaceSplit"))
        return add_split(load, SPLIT_REMOVED, unicode_is_space);
    if (!strcmp(type, "Whitespace"))
        return add_split(load, SPLIT_REMOVED, unicode_is_space) &&
               add_split(load, SPLIT_CONTIGUOUS, unicode_is_word);
    return FAIL_UNSUPPORTED(load->error, "the pre-tokenizer \"%.80s\"", type);
}

/* Post-processors leave the text's own tokens alone. All that matters here is whether one puts a BOS first.
 */
static bool read_post_processor(struct json_load *load, const char *type, json_object *step)
{
    if (strcmp(type, "TemplateProcessing") != 0)
        return true;
    const char *name = json_string(json_member(item(json_member(step, "single"), 0), "SpecialToken"), "id");
    json_object *id =
        name ? item(json_member(json_member(json_member(step, "special_tokens"), name), "ids"), 0) : NULL;
    if (id) {
        load->tokenizer->bos = json_object_get_int(id);
        load->tokenizer->wants_bos = true;
    }
    return true;
}

static bool set_space_mark(struct json_load *load, const char *type, struct slice mark)
{
    struct pieces *pieces = &load->tokenizer->pieces;
    if (!is_one_character(mark) || *pieces->space_mark)
        return FAIL_UNSUPPORTED(load->error, "this use of the decoder \"%s\"", type);
    memcpy(pieces->space_mark, mark.bytes, mark.length);
    return true;
}

static bool read_decoder(struct json_load *load, const char *type, json_object *step)
{
    struct pieces *pieces = &load->tokenizer->pieces;
    bool of_space = slice_equals(text_member(step, "content"), SLICE(" "));
    if (!strcmp(type, "Metaspace"))
        return set_space_mark(load, type, text_member(step, "replacement"));
    if (!strcmp(type, "Replace"))
        return set_space_mark(load, type,
                              of_space ? text_member(json_member(step, "pattern"), "String") : SLICE(""));
    /* Dropping the space that encoding put first is left to the caller. */
    if (!strcmp(type, "Strip") && of_space && json_object_get_int(json_member(step, "start")) <= 1 &&
        !json_object_get_int(json_member(step, "stop")))
        return true;
    if (!strcmp(type, "ByteLevel"))
        pieces->byte_level = true;
    else if (!strcmp(type, "ByteFallback"))
        pieces->byte_tokens = true;
    else if (strcmp(type, "Fuse") != 0)
        return FAIL_UNSUPPORTED(load->error, "the decoder \"%.80s\"", type);
    return true;
}

/* The JSON parser bounds the depth. */
static bool read_step(struct json_load *load, const struct section *section, json_object *step)
{
    const char *type = json_string(step, "type");
    if (!type)
        return lacks(load, "type");
    if (strcmp(type, "Sequence") != 0)
        return section->read(load, type, step);
    json_object *steps = json_member(step, section->sequence_key);
    if (!json_object_is_type(steps, json_type_array))
        return lacks(load, section->sequence_key);
    for (size_t i = 0; i < json_object_array_length(steps); i++)
        if (!read_step(load, section, item(steps, i)))
            return false;
    return true;
}

static bool read_section(struct json_load *load, struct text_span text, struct section section)
{
    if (!text.start)
        return true;
    size_t length = text.end - text.start, values = 1;
    for (size_t i = 0; i < length; i++)
        values += text.start[i] == ',' || text.start[i] == '{' || text.start[i] == '[';
    if (length > SECTION_LIMIT || values > SECTION_VALUE_LIMIT)
        return FAIL_UNSUPPORTED(load->error, "%s of %zu bytes", section.name, length);
    load->tokenizer->transient_bytes += 4 * length + values * TREE_BYTES_PER_VALUE;
    json_object *step = json_parse_object(text.start, length, section.name, load->error);
    bool ok = step && read_step(load, &section, step);
    json_object_put(step);
    return ok;
}

/* Without a decoder, undo what encoding does. */
static void infer_decoder(struct tokenizer *tokenizer)
{
    tokenizer->pieces.byte_level = splitter_has(&tokenizer->splitter, STEP_BYTE_LEVEL);
    tokenizer->pieces.byte_tokens = tokenizer->bpe.byte_fallback;
    memcpy(tokenizer->pieces.space_mark, SPACE_MARK, sizeof SPACE_MARK);
}

bool json_load_steps(struct json_load *load, const struct json_sections *sections)
{
    if (!read_section(load, sections->normalizer,
                      (struct section){"a normalizer", "normalizers", read_normalizer}) ||
        !read_section(load, sections->pre_tokenizer,
                      (struct section){"a pre-tokenizer", "pretokenizers", read_pre_tokenizer}) ||
        !read_section(load, sections->post_processor,
                      (struct section){"a post-processor", "processors", read_post_processor}) ||
        !read_section(load, sections->decoder, (struct section){"a decoder", "decoders", read_decoder}))
        return false;
    const struct pieces *pieces = &load->tokenizer->pieces;
    if (pieces->byte_level && *pieces->space_mark)
        return FAIL_UNSUPPORTED(load->error, "a ByteLevel decoder with a mark for spaces");
    if (!sections->decoder.start)
        infer_decoder(load->tokenizer);
    return true;
}
