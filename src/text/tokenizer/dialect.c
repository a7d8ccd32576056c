#include "text/tokenizer/dialect.h"

#include "base/arith.h"
#include "text/tokenizer/patterns.h"
#include "text/tokenizer/refuse.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <string.h>

/* Oniguruma's \w. Outside brackets it also takes the superscripts and fractions of Latin-1. */
#define WORD_MEMBERS                                                                                         \
    "\\p{L}\\p{M}\\p{Nd}\\p{Nl}\\p{Pc}\\x{24b6}-\\x{24e9}\\x{1f130}-\\x{1f149}\\x{1f150}-\\x{1f169}\\x{"     \
    "1f170}-\\x{1f189}"
#define WORD_ALONE WORD_MEMBERS "\\xb2\\xb3\\xb9\\xbc-\\xbe"
#define WORD "[" WORD_ALONE "]"

/* From 10.40 on, a bare script name also takes in the characters that the script merely shares. */
#define SCRIPT_PREFIX (PCRE2_MINOR >= 40 ? "sc:" : "")

#define SKIP_AND_FAIL "(*SKIP)(*FAIL)"

/* Published patterns that take quadratic time, or stack for each character, on a long run. Each stands
 * beside one that finds the same matches without that. */
static const struct {
    const char *published, *linear;
} rewrites[] = {
    {PATTERN_TRAILING_SPACE, PATTERN_TRAILING_SPACE "|\\s+" SKIP_AND_FAIL},
    /* Once one group of a number has matched, the rest of it is whole groups. */
    {PATTERN_THOUSANDS, "\\G(?<=\\d)\\d{3}|\\d{1,3}(?=(?:\\d{3})*+\\b)|\\d+" SKIP_AND_FAIL},
    /* A match ends inside a run of spaces only when no line break is left in the run. */
    {PATTERN_JAIS2(""), PATTERN_JAIS2("(?<![^\\S\\r\\n])")},
    {PATTERN_EXAONE_MOE(PATTERN_PHRASE), PATTERN_EXAONE_MOE("\\p{L}(?:[\\p{L}\\p{M}]| \\p{L})*+")},
};

struct translation {
    struct slice rest;
    struct string *out;
    size_t group_depth, class_depth;
    size_t caseless_depth; /* of the outermost (?i: group that is open, or 0 */
    bool rewritten;
    sl_error *error;
};

static bool comes(const struct translation *t, const char *text)
{
    return slice_starts_with(t->rest, slice_of(text));
}

static bool is_among(const struct translation *t, size_t at, const char *characters)
{
    return at < t->rest.length && t->rest.bytes[at] && strchr(characters, t->rest.bytes[at]);
}

/* Where the run of these characters that starts at `at` ends. */
static size_t skip(const struct translation *t, size_t at, const char *characters)
{
    while (is_among(t, at, characters))
        at++;
    return at;
}

static bool replace(struct translation *t, size_t length, const char *text)
{
    t->rest = slice_between(t->rest, length, t->rest.length);
    return string_append(t->out, text, strlen(text), t->error);
}

static bool copy(struct translation *t, size_t length)
{
    return string_append(t->out, t->rest.bytes, length, t->error) && replace(t, length, "");
}

static bool refuse(const struct translation *t)
{
    struct slice start = {t->rest.bytes, MIN(t->rest.length, 12)};
    return FAIL_UNSUPPORTED(t->error, "the syntax at \"%.*s\" in a tokenizer's pattern", QUOTED(start));
}

static bool translate_property(struct translation *t)
{
    size_t name = is_among(t, 3, "^") ? 4 : 3;
    bool category =
        is_among(t, name, "CLMNPSZ") && (is_among(t, name + 1, "}") || is_among(t, name + 2, "}"));
    const char *close = memchr(t->rest.bytes, '}', t->rest.length);
    if (!close)
        return refuse(t);
    size_t tail = close + 1 - t->rest.bytes - name;
    return copy(t, name) && replace(t, 0, category ? "" : SCRIPT_PREFIX) && copy(t, tail);
}

static bool translate_escape(struct translation *t)
{
    size_t hex_digits = skip(t, 2, "0123456789abcdefABCDEF") - 2;
    if (comes(t, "\\p{") || comes(t, "\\P{"))
        return translate_property(t);
    if (comes(t, "\\u") && hex_digits >= 4)
        return replace(t, 2, "\\x{") && copy(t, 4) && replace(t, 0, "}");
    if (comes(t, "\\x{"))
        return copy(t, 3);
    if (comes(t, "\\x") && hex_digits >= 2 && is_among(t, 2, "01234567"))
        return copy(t, 4);
    if (comes(t, "\\v"))
        return replace(t, 2, "\\x0b");
    if (comes(t, "\\w"))
        return replace(t, 2, t->class_depth ? WORD_MEMBERS : WORD);
    if (comes(t, "\\W") && !t->class_depth)
        return replace(t, 2, "[^" WORD_ALONE "]");
    if (comes(t, "\\b") && !t->class_depth)
        return replace(t, 2, "(?:(?<=" WORD ")(?!" WORD ")|(?<!" WORD ")(?=" WORD "))");
    if (is_among(t, 1, "AGZzDdSsfnrt !\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~"))
        return copy(t, 2);
    return refuse(t);
}

/* Oniguruma nests classes. A union of them is one flat class. */
static bool translate_in_class(struct translation *t)
{
    if (comes(t, "&&") || comes(t, "[^") || comes(t, "[:") || comes(t, "[-") || comes(t, "[]"))
        return refuse(t);
    if (comes(t, "[")) {
        t->class_depth++;
        return replace(t, 1, "");
    }
    if (t->class_depth > 1 && (comes(t, "-]") || comes(t, "]-")))
        return refuse(t);
    if (comes(t, "]") && --t->class_depth)
        return replace(t, 1, "");
    return copy(t, 1);
}

static bool translate_group(struct translation *t)
{
    static const char *const alike[] = {"(?:", "(?=", "(?!", "(?<=", "(?<!", "(?>", "(?i:"};
    if (t->rewritten && comes(t, SKIP_AND_FAIL))
        return copy(t, strlen(SKIP_AND_FAIL));
    t->group_depth++;
    if (comes(t, "(?i:") && !t->caseless_depth)
        t->caseless_depth = t->group_depth;
    for (size_t i = 0; i < COUNT_OF(alike); i++)
        if (comes(t, alike[i]))
            return copy(t, strlen(alike[i]));
    return is_among(t, 1, "?*") ? refuse(t) : copy(t, 1);
}

/* To Oniguruma {,n} is {0,n}, and {n,m}+ and {n}? each repeat a repetition. */
static bool translate_interval(struct translation *t)
{
    size_t comma = skip(t, 1, "0123456789");
    size_t close = is_among(t, comma, ",") ? skip(t, comma + 1, "0123456789") : comma;
    if (!is_among(t, close, "}") || close == 1 || comes(t, "{,}"))
        return replace(t, 1, "\\{");
    if (is_among(t, close + 1, comma == close ? "+?" : "+"))
        return refuse(t);
    return replace(t, 1, comma == 1 ? "{0" : "{");
}

/* Oniguruma folds ß to "ss" and ligatures to their letters, and applies folding to properties. The two agree
 * on other ASCII. */
static bool folds_differently(const struct translation *t)
{
    if (is_among(t, 0, "\\") || (t->rest.bytes[0] & 0x80) || comes(t, "[^"))
        return true;
    return !t->class_depth && ((is_among(t, 0, "sS") && is_among(t, 1, "sStT")) ||
                               (is_among(t, 0, "fF") && is_among(t, 1, "fFiIlL")));
}

static bool translate_next(struct translation *t)
{
    if (t->caseless_depth && folds_differently(t))
        return refuse(t);
    if (comes(t, "\\"))
        return translate_escape(t);
    if (t->class_depth)
        return translate_in_class(t);
    if (comes(t, "("))
        return translate_group(t);
    if (comes(t, "{"))
        return translate_interval(t);
    if (comes(t, "[")) {
        t->class_depth = 1;
        size_t opening = is_among(t, 1, "^") ? 2 : 1;
        return copy(t, opening + is_among(t, opening, "]"));
    }
    if (comes(t, ")") && t->group_depth-- == t->caseless_depth)
        t->caseless_depth = 0;
    return copy(t, 1);
}

bool dialect_translate(struct slice pattern, struct string *out, sl_error *error)
{
    struct translation t = {.rest = pattern, .out = out, .error = error};
    for (size_t i = 0; i < COUNT_OF(rewrites); i++) {
        if (slice_equals(pattern, slice_of(rewrites[i].published))) {
            t.rest = slice_of(rewrites[i].linear);
            t.rewritten = true;
        }
    }
    bool ok = string_append(out, "", 0, error);
    while (ok && t.rest.length)
        ok = translate_next(&t);
    return ok;
}
