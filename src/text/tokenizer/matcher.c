#include "text/tokenizer/matcher.h"

#include "base/arith.h"
#include "text/tokenizer/dialect.h"
#include "text/tokenizer/refuse.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>
#include <xxhash.h>

enum {
    PATTERN_LIMIT = 16 * KIB,
    STACK_START = 32 * KIB,
    STACK_LIMIT = 4 * MIB,
    /* A sound pattern goes back over a run a few times at most. */
    STEPS_PER_BYTE = 32,
    STEPS_AT_LEAST = 10000,
    /* Stands in for a byte that is not UTF-8: like U+FFFD, it is no letter, number or space. */
    SUBSTITUTE = 0x1a,
};

bool matcher_for_text(struct matcher *matcher, struct slice text, sl_error *error)
{
    if (!text.length)
        return FAIL_UNSUPPORTED(error, "an empty pattern in a tokenizer");
    return string_append(&matcher->text, text.bytes, text.length, error);
}

static bool compile(struct matcher *matcher, const struct string *pattern, sl_error *error)
{
    pcre2_compile_context *context = pcre2_compile_context_create(NULL);
    if (!context)
        return FAIL_MEMORY(error);
    pcre2_set_newline(context, PCRE2_NEWLINE_LF);
    int status;
    PCRE2_SIZE offset;
    matcher->pattern = pcre2_compile((PCRE2_SPTR)pattern->items, pattern->count,
                                     PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NO_AUTO_CAPTURE, &status,
                                     &offset, context);
    pcre2_compile_context_free(context);
    if (!matcher->pattern) {
        PCRE2_UCHAR cause[128];
        pcre2_get_error_message(status, cause, sizeof cause);
        return FAIL_UNSUPPORTED(error, "the tokenizer's pattern \"%.80s\" (%s)", pattern->items,
                                (char *)cause);
    }
    /* Where there is no compiler, PCRE2 interprets. */
    pcre2_jit_compile(matcher->pattern, PCRE2_JIT_COMPLETE);
    return true;
}

bool matcher_for_pattern(struct matcher *matcher, struct slice pattern, sl_error *error)
{
    if (pattern.length > PATTERN_LIMIT)
        return FAIL_UNSUPPORTED(error, "a tokenizer's pattern of %zu bytes", pattern.length);
    matcher->pattern_hash = XXH3_64bits(pattern.bytes, pattern.length);
    struct string translated = {0};
    bool ok = dialect_translate(pattern, &translated, error) && compile(matcher, &translated, error);
    free(translated.items);
    return ok;
}

bool matcher_is_pattern(const struct matcher *matcher, const char *pattern)
{
    if (matcher->is_member == unicode_is_number)
        return strcmp(pattern, "\\p{N}") == 0;
    return matcher->pattern && matcher->pattern_hash == XXH3_64bits(pattern, strlen(pattern));
}

void matcher_free(struct matcher *matcher)
{
    free(matcher->text.items);
    pcre2_code_free(matcher->pattern);
}

uint64_t matcher_bytes(const struct matcher *matcher)
{
    if (!matcher->pattern)
        return matcher->text.capacity;
    /* The size of machine code depends on where it lands, so this is a bound on it. */
    size_t size = 0;
    pcre2_pattern_info(matcher->pattern, PCRE2_INFO_SIZE, &size);
    return 64 * KIB + 128 * size;
}

/* Leaves search->text as UTF-8 with the same offsets, so that PCRE2 never has to check it. */
static bool use_stand_ins(struct search *search, sl_error *error)
{
    struct slice text = search->text;
    search->copy.count = 0;
    for (size_t at = 0; at < text.length;) {
        struct character next = unicode_at(text, at);
        int32_t code = next.code == NOT_UTF8 ? SUBSTITUTE
                       : next.length == 1    ? next.code
                                             : unicode_stand_in(next.code);
        if (code != next.code) {
            if (!search->copy.count && !string_append(&search->copy, text.bytes, text.length, error))
                return false;
            utf8proc_encode_char(code, (uint8_t *)search->copy.items + at);
            search->text.bytes = search->copy.items;
        }
        at += next.length;
    }
    return true;
}

static bool prepare_pattern(struct search *search, sl_error *error)
{
    if (!search->match) {
        search->match = pcre2_match_data_create(1, NULL);
        search->limits = pcre2_match_context_create(NULL);
        if (!search->match || !search->limits)
            return FAIL_MEMORY(error);
        pcre2_set_heap_limit(search->limits, STACK_LIMIT / KIB);
    }
    pcre2_set_match_limit(search->limits,
                          MIN(STEPS_AT_LEAST + STEPS_PER_BYTE * search->text.length, UINT32_MAX));
    return use_stand_ins(search, error);
}

bool search_start(struct search *search, const struct matcher *matcher, struct slice text, sl_error *error)
{
    search->matcher = matcher;
    search->text = text;
    search->at = 0;
    search->after_match = false;
    return !matcher->pattern || prepare_pattern(search, error);
}

static bool find_text(const struct search *search, struct text_range *match)
{
    const struct string *wanted = &search->matcher->text;
    const char *found = memmem(search->text.bytes + search->at, search->text.length - search->at,
                               wanted->items, wanted->count);
    if (!found)
        return false;
    match->start = found - search->text.bytes;
    match->end = match->start + wanted->count;
    return true;
}

static bool find_member(const struct search *search, struct text_range *match)
{
    for (size_t at = search->at; at < search->text.length; at = match->end) {
        struct character next = unicode_at(search->text, at);
        *match = (struct text_range){at, at + next.length};
        if (search->matcher->is_member(next.code))
            return true;
    }
    return false;
}

static bool find_pattern(struct search *search, struct text_range *match, sl_error *error)
{
    int status;
    for (;;) {
        status = pcre2_match(search->matcher->pattern, (PCRE2_SPTR)search->text.bytes, search->text.length,
                             search->at, PCRE2_NO_UTF_CHECK, search->match, search->limits);
        if (status != PCRE2_ERROR_JIT_STACKLIMIT || search->stack)
            break;
        search->stack = pcre2_jit_stack_create(STACK_START, STACK_LIMIT, NULL);
        if (!search->stack)
            break;
        pcre2_jit_stack_assign(search->limits, NULL, search->stack);
    }
    if (status >= 0) {
        const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(search->match);
        *match = (struct text_range){bounds[0], bounds[1]};
        return true;
    }
    if (status == PCRE2_ERROR_NOMATCH)
        return false;
    search->failed = true;
    return FAIL(error, SL_ERROR_ARGUMENT,
                "the tokenizer's pattern needs too much time or memory for this text; break up its longest "
                "run of like characters");
}

bool search_next(struct search *search, struct text_range *match, sl_error *error)
{
    const struct matcher *matcher = search->matcher;
    for (;;) {
        if (!(matcher->pattern     ? find_pattern(search, match, error)
              : matcher->is_member ? find_member(search, match)
                                   : find_text(search, match)))
            return false;
        if (match->end > search->at || !search->after_match)
            break;
        /* An empty match right after another match does not count. */
        if (search->at == search->text.length)
            return false;
        search->at += unicode_at(search->text, search->at).length;
        search->after_match = false;
    }
    search->at = match->end;
    search->after_match = true;
    return true;
}

void search_free(struct search *search)
{
    free(search->copy.items);
    pcre2_match_data_free(search->match);
    pcre2_match_context_free(search->limits);
    pcre2_jit_stack_free(search->stack);
}
