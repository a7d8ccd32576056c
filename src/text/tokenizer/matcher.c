/* Finds what a tokenizer splits on or replaces: a string, a character of some class, or a regex.
 *
 * Tokenizers write regexes in Oniguruma's syntax. They are translated to PCRE2's here, and anything that the
 * two would read differently is refused. Oniguruma itself (6.9.8, in Debian 12) is not used: it matches the
 * usual patterns 3 to 5 times slower than PCRE2's JIT, and takes 32 bytes of heap for each byte of a run of
 * spaces. It also lacks (*SKIP), which keeps some published patterns linear, and knows only Unicode 14. */
#include "text/tokenizer/internal.h"

#include <utf8proc.h>

enum {
    PATTERN_LIMIT = 16 * KIB,
    STACK_START = 32 * KIB,
    STACK_LIMIT = 4 * MIB,
    /* The match limit. A well-behaved pattern backtracks over a run only a few times. */
    STEPS_PER_BYTE = 32,
    STEPS_AT_LEAST = 10000,
    /* Replaces a byte that is not UTF-8. Like U+FFFD, it is not a letter, a number or a space. */
    SUBSTITUTE = 0x1a,
};

/* ---- From Oniguruma's syntax to PCRE2's ---- */

/* Oniguruma's \w. Outside a character class it also matches the superscripts and fractions of Latin-1. */
#define WORD_MEMBERS                                                                                         \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}"                                                   \
    "\\x{1f130}-\\x{1f149}\\x{1f150}-\\x{1f169}\\x{1f170}-\\x{1f189}"
#define WORD_ALONE WORD_MEMBERS "\\xb2\\xb3\\xb9\\xbc-\\xbe"
#define WORD "[" WORD_ALONE "]"

/* From PCRE2 10.40 on, \p{Han} also matches characters shared with other scripts; \p{sc:Han} does not. */
#define SCRIPT_PREFIX (PCRE2_MINOR >= 40 ? "sc:" : "")

/* Starts every translation, since PCRE2 may have been built with another default for line breaks. */
#define NEWLINE_OPTION "(*LF)"

struct regex_translator {
    struct slice rest; /* of the pattern, still to be translated */
    struct string out;
    size_t group_depth, class_depth;
    size_t caseless_depth; /* of the outermost (?i: group that is open, or 0 */
    bool rewritten;        /* the pattern is from preset_rewrite, so it may use SKIP_AND_FAIL */
    sl_error *error;
};

static bool next_is(const struct regex_translator *t, const char *text)
{
    return slice_starts_with(t->rest, slice_of(text));
}

static bool byte_in(const struct regex_translator *t, size_t at, const char *characters)
{
    return at < t->rest.length && t->rest.bytes[at] && strchr(characters, t->rest.bytes[at]);
}

/* Returns the end of the run of `characters` that starts at `at`. */
static size_t skip(const struct regex_translator *t, size_t at, const char *characters)
{
    while (byte_in(t, at, characters))
        at++;
    return at;
}

/* Consumes `length` bytes of the pattern and emits `text` instead. */
static bool replace(struct regex_translator *t, size_t length, const char *text)
{
    t->rest = slice_between(t->rest, length, t->rest.length);
    return string_append_text(&t->out, text, t->error);
}

static bool copy(struct regex_translator *t, size_t length)
{
    return string_append(&t->out, t->rest.bytes, length, t->error) && replace(t, length, "");
}

static bool refuse_syntax(const struct regex_translator *t)
{
    struct slice start = {t->rest.bytes, MIN(t->rest.length, 12)};
    return FAIL_UNSUPPORTED(t->error, "the syntax at \"%.*s\" in a tokenizer's pattern", QUOTED(start));
}

static bool translate_property(struct regex_translator *t)
{
    size_t name = byte_in(t, 3, "^") ? 4 : 3;
    bool category = byte_in(t, name, "CLMNPSZ") && (byte_in(t, name + 1, "}") || byte_in(t, name + 2, "}"));
    const char *close = memchr(t->rest.bytes, '}', t->rest.length);
    if (!close)
        return refuse_syntax(t);
    size_t tail = close + 1 - t->rest.bytes - name;
    return copy(t, name) && replace(t, 0, category ? "" : SCRIPT_PREFIX) && copy(t, tail);
}

static bool translate_escape(struct regex_translator *t)
{
    size_t hex_digits = skip(t, 2, "0123456789abcdefABCDEF") - 2;
    if (next_is(t, "\\p{") || next_is(t, "\\P{"))
        return translate_property(t);
    if (next_is(t, "\\u") && hex_digits >= 4)
        return replace(t, 2, "\\x{") && copy(t, 4) && replace(t, 0, "}");
    if (next_is(t, "\\x{"))
        return copy(t, 3);
    if (next_is(t, "\\x") && hex_digits >= 2 && byte_in(t, 2, "01234567"))
        return copy(t, 4);
    if (next_is(t, "\\v"))
        return replace(t, 2, "\\x0b");
    if (next_is(t, "\\w"))
        return replace(t, 2, t->class_depth ? WORD_MEMBERS : WORD);
    if (next_is(t, "\\W") && !t->class_depth)
        return replace(t, 2, "[^" WORD_ALONE "]");
    if (next_is(t, "\\b") && !t->class_depth)
        return replace(t, 2, "(?:(?<=" WORD ")(?!" WORD ")|(?<!" WORD ")(?=" WORD "))");
    if (byte_in(t, 1, "AGZzDdSsfnrt !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"))
        return copy(t, 2);
    return refuse_syntax(t);
}

/* Oniguruma allows nested character classes. A plain union of them flattens to one class. */
static bool translate_in_class(struct regex_translator *t)
{
    if (next_is(t, "&&") || next_is(t, "[^") || next_is(t, "[:") || next_is(t, "[-") || next_is(t, "[]"))
        return refuse_syntax(t);
    if (next_is(t, "[")) {
        t->class_depth++;
        return replace(t, 1, "");
    }
    if (t->class_depth > 1 && (next_is(t, "-]") || next_is(t, "]-")))
        return refuse_syntax(t);
    if (!next_is(t, "]"))
        return copy(t, 1);
    t->class_depth--;
    return replace(t, 1, t->class_depth ? "" : "]");
}

static bool translate_group(struct regex_translator *t)
{
    static const char *const same_in_both[] = {"(?:", "(?=", "(?!", "(?<=", "(?<!", "(?>", "(?i:"};
    if (t->rewritten && next_is(t, SKIP_AND_FAIL))
        return copy(t, strlen(SKIP_AND_FAIL));
    t->group_depth++;
    if (next_is(t, "(?i:") && !t->caseless_depth)
        t->caseless_depth = t->group_depth;
    for (size_t i = 0; i < COUNT_OF(same_in_both); i++)
        if (next_is(t, same_in_both[i]))
            return copy(t, strlen(same_in_both[i]));
    return byte_in(t, 1, "?*") ? refuse_syntax(t) : copy(t, 1);
}

/* In Oniguruma {,n} means {0,n}. Its {n,m}+ and {n}? apply a second quantifier, where in PCRE2 they are
 * possessive and lazy. */
static bool translate_interval(struct regex_translator *t)
{
    size_t comma = skip(t, 1, "0123456789");
    size_t close = byte_in(t, comma, ",") ? skip(t, comma + 1, "0123456789") : comma;
    if (!byte_in(t, close, "}") || close == 1 || next_is(t, "{,}"))
        return replace(t, 1, "\\{");
    if (byte_in(t, close + 1, comma == close ? "+?" : "+"))
        return refuse_syntax(t);
    return replace(t, 1, comma == 1 ? "{0" : "{");
}

/* When ignoring case, Oniguruma folds ß to "ss" and ligatures to their letters, and folds properties too.
 * PCRE2 does none of that, so only ASCII that no ligature can match is safe. */
static bool folds_differently(const struct regex_translator *t)
{
    if (byte_in(t, 0, "\\") || (t->rest.bytes[0] & 0x80) || next_is(t, "[^"))
        return true;
    return !t->class_depth && ((byte_in(t, 0, "sS") && byte_in(t, 1, "sStT")) ||
                               (byte_in(t, 0, "fF") && byte_in(t, 1, "fFiIlL")));
}

static bool translate_next(struct regex_translator *t)
{
    if (t->caseless_depth && folds_differently(t))
        return refuse_syntax(t);
    if (next_is(t, "\\"))
        return translate_escape(t);
    if (t->class_depth)
        return translate_in_class(t);
    if (next_is(t, "("))
        return translate_group(t);
    if (next_is(t, "{"))
        return translate_interval(t);
    if (next_is(t, "[")) {
        t->class_depth = 1;
        size_t opening = byte_in(t, 1, "^") ? 2 : 1; /* a ] right after the opening is an ordinary member */
        return copy(t, byte_in(t, opening, "]") ? opening + 1 : opening);
    }
    if (next_is(t, ")")) {
        if (t->group_depth == t->caseless_depth)
            t->caseless_depth = 0;
        t->group_depth--;
    }
    return copy(t, 1);
}

/* ---- Matchers ---- */

bool matcher_init_text(struct matcher *matcher, struct slice text, sl_error *error)
{
    if (!text.length)
        return FAIL_UNSUPPORTED(error, "an empty pattern in a tokenizer");
    return string_append(&matcher->text, text.bytes, text.length, error);
}

static bool compile(struct matcher *matcher, const struct string *pattern, sl_error *error)
{
    int status;
    PCRE2_SIZE offset;
    matcher->regex = pcre2_compile((PCRE2_SPTR)pattern->items, pattern->count,
                                   PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE, &status,
                                   &offset, NULL);
    if (!matcher->regex) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(status, cause, sizeof cause);
        return FAIL_UNSUPPORTED(error, "the tokenizer's pattern \"%.80s\" (%s)",
                                pattern->items + strlen(NEWLINE_OPTION), (char *)cause);
    }
    /* This fails where PCRE2 has no JIT, and PCRE2 then interprets the pattern. */
    pcre2_jit_compile(matcher->regex, PCRE2_JIT_COMPLETE);
    return true;
}

bool matcher_init_regex(struct matcher *matcher, struct slice pattern, sl_error *error)
{
    if (pattern.length > PATTERN_LIMIT)
        return FAIL_UNSUPPORTED(error, "a tokenizer's pattern of %zu bytes", pattern.length);
    matcher->regex_hash = XXH3_64bits(pattern.bytes, pattern.length);
    const char *linear = preset_rewrite(pattern);
    struct regex_translator t = {
        .rest = linear ? slice_of(linear) : pattern, .rewritten = linear != NULL, .error = error};
    bool ok = string_append_text(&t.out, NEWLINE_OPTION, error);
    while (ok && t.rest.length)
        ok = translate_next(&t);
    ok = ok && compile(matcher, &t.out, error);
    free(t.out.items);
    return ok;
}

bool matcher_is_regex(const struct matcher *matcher, const char *pattern)
{
    if (matcher->is_member == unicode_is_number)
        return strcmp(pattern, "\\p{N}") == 0;
    return matcher->regex && matcher->regex_hash == XXH3_64bits(pattern, strlen(pattern));
}

void matcher_free(struct matcher *matcher)
{
    free(matcher->text.items);
    pcre2_code_free(matcher->regex);
}

uint64_t matcher_bytes(const struct matcher *matcher)
{
    if (!matcher->regex)
        return matcher->text.capacity;
    /* An upper bound. The JIT code's real size depends on its address, and the figure must not vary. */
    size_t size = 0;
    pcre2_pattern_info(matcher->regex, PCRE2_INFO_SIZE, &size);
    return 64 * KIB + 128 * size;
}

/* Makes iter->text valid UTF-8 that PCRE2 classifies as `tokenizers` does, without moving any offset. */
static bool use_stand_ins(struct match_iter *iter, sl_error *error)
{
    struct slice text = iter->text;
    iter->copy.count = 0;
    for (size_t at = 0; at < text.length;) {
        struct utf8_char next = unicode_at(text, at);
        int32_t code = next.code == NOT_UTF8 ? SUBSTITUTE : next.code;
        if (next.length > 1)
            code = unicode_stand_in(code);
        if (code != next.code) {
            if (!iter->copy.count && !string_append(&iter->copy, text.bytes, text.length, error))
                return false;
            utf8proc_encode_char(code, (uint8_t *)iter->copy.items + at);
            iter->text.bytes = iter->copy.items;
        }
        at += next.length;
    }
    return true;
}

bool match_iter_start(struct match_iter *iter, const struct matcher *matcher, struct slice text,
                      sl_error *error)
{
    iter->matcher = matcher;
    iter->text = text;
    iter->at = 0;
    iter->after_match = false;
    if (!matcher->regex)
        return true;
    if (!iter->match) {
        iter->match = pcre2_match_data_create(1, NULL);
        iter->limits = pcre2_match_context_create(NULL);
        if (!iter->match || !iter->limits)
            return FAIL_MEMORY(error);
        pcre2_set_heap_limit(iter->limits, STACK_LIMIT / KIB);
    }
    pcre2_set_match_limit(iter->limits, MIN(STEPS_AT_LEAST + STEPS_PER_BYTE * text.length, UINT32_MAX));
    return use_stand_ins(iter, error);
}

static bool find_text(const struct match_iter *iter, struct text_range *match)
{
    const struct string *wanted = &iter->matcher->text;
    const char *found =
        memmem(iter->text.bytes + iter->at, iter->text.length - iter->at, wanted->items, wanted->count);
    if (!found)
        return false;
    match->start = found - iter->text.bytes;
    match->end = match->start + wanted->count;
    return true;
}

static bool find_member(const struct match_iter *iter, struct text_range *match)
{
    for (size_t at = iter->at; at < iter->text.length; at = match->end) {
        struct utf8_char next = unicode_at(iter->text, at);
        *match = (struct text_range){at, at + next.length};
        if (iter->matcher->is_member(next.code))
            return true;
    }
    return false;
}

static bool find_regex(struct match_iter *iter, struct text_range *match, sl_error *error)
{
    int status = pcre2_match(iter->matcher->regex, (PCRE2_SPTR)iter->text.bytes, iter->text.length, iter->at,
                             PCRE2_NO_UTF_CHECK, iter->match, iter->limits);
    /* Few texts outgrow the JIT's default stack, so a larger one is made only on demand. */
    if (status == PCRE2_ERROR_JIT_STACKLIMIT && !iter->stack) {
        iter->stack = pcre2_jit_stack_create(STACK_START, STACK_LIMIT, NULL);
        pcre2_jit_stack_assign(iter->limits, NULL, iter->stack);
        if (iter->stack)
            return find_regex(iter, match, error);
    }
    if (status >= 0) {
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(iter->match);
        *match = (struct text_range){bounds[0], bounds[1]};
        return true;
    }
    if (status == PCRE2_ERROR_NOMATCH)
        return false;
    iter->failed = true;
    return FAIL(error, SL_ERROR_ARGUMENT,
                "the tokenizer's pattern needs too much time or memory for this text; break up its longest "
                "run of like characters");
}

static bool find_match(struct match_iter *iter, struct text_range *match, sl_error *error)
{
    if (iter->matcher->regex)
        return find_regex(iter, match, error);
    return iter->matcher->is_member ? find_member(iter, match) : find_text(iter, match);
}

bool match_iter_next(struct match_iter *iter, struct text_range *match, sl_error *error)
{
    while (find_match(iter, match, error)) {
        if (match->end > iter->at || !iter->after_match) {
            iter->at = match->end;
            iter->after_match = true;
            return true;
        }
        /* An empty match right after another match does not count. */
        if (iter->at == iter->text.length)
            break;
        iter->at += unicode_at(iter->text, iter->at).length;
        iter->after_match = false;
    }
    return false;
}

void match_iter_free(struct match_iter *iter)
{
    free(iter->copy.items);
    pcre2_match_data_free(iter->match);
    pcre2_match_context_free(iter->limits);
    pcre2_jit_stack_free(iter->stack);
}
