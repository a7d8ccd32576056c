#include "chat/reply/partial_json.h"

#include "base/arith.h"
#include "chat/reply/parameters.h"

#include <string.h>
#include <utf8proc.h>

#define SPACES " \t\r\n"
#define GEMMA_QUOTE "<|\"|>"

static bool is_one_of(char c, const char *set)
{
    return c && strchr(set, c);
}

bool span_is(struct text_span span, const char *text)
{
    return span_length(span) == strlen(text) && memcmp(span.start, text, strlen(text)) == 0;
}

void scan_fail(struct scanner *s)
{
    s->state = s->state ? s->state : SCAN_BAD;
}

void scan_run_out(struct scanner *s)
{
    s->state = s->state ? s->state : s->whole ? SCAN_BAD : SCAN_SHORT;
}

void scan_emit(struct scanner *s, const char *json)
{
    if (!s->state && s->out)
        json_raw(s->out, json, strlen(json));
}

static void emit_escaped(struct scanner *s, const char *bytes, size_t length)
{
    if (!s->state && s->out)
        json_escape(s->out, bytes, length);
}

static size_t written(const struct scanner *s)
{
    return s->out ? s->skipped + s->out->text.count : 0;
}

struct scan_loop scan_resume(struct scanner *s, unsigned level)
{
    struct scan_loop loop = {NULL, s->at, written(s)};
    if (s->state || !s->bookmarks)
        return loop;
    struct bookmark *bookmark = &s->bookmarks->levels[level];
    size_t start = (size_t)(s->at - s->origin);
    /* A key is read again on the way to its value, whose bookmark must outlast it. */
    if (start < bookmark->start)
        return loop;
    if (start > bookmark->start)
        *bookmark = (struct bookmark){.start = start};
    s->at += bookmark->passed;
    s->jumped += bookmark->passed;
    s->skipped += bookmark->written;
    loop.bookmark = bookmark;
    return loop;
}

void scan_mark(const struct scanner *s, struct scan_loop loop)
{
    if (s->state || !loop.bookmark)
        return;
    loop.bookmark->passed = (size_t)(s->at - loop.start);
    loop.bookmark->written = written(s) - loop.written;
}

void scan_space(struct scanner *s)
{
    while (!s->state && s->at < s->end && is_one_of(*s->at, SPACES))
        s->at++;
}

bool scan_sees(struct scanner *s, const char *text)
{
    if (s->state || !text || (s->at < s->end && *s->at != *text))
        return false;
    size_t length = strlen(text), left = (size_t)(s->end - s->at);
    if (memcmp(s->at, text, MIN(length, left)) != 0)
        return false;
    if (left < length && !s->whole)
        s->state = SCAN_SHORT;
    return left >= length;
}

bool scan_accept(struct scanner *s, const char *text)
{
    bool seen = scan_sees(s, text);
    s->at += seen ? strlen(text) : 0;
    return seen;
}

void scan_expect(struct scanner *s, const char *text)
{
    if (!scan_accept(s, text))
        scan_fail(s);
}

bool scan_sees_any(struct scanner *s, const char *const *texts)
{
    while (texts && *texts && !scan_sees(s, *texts))
        texts++;
    return texts && *texts;
}

bool scan_accept_any(struct scanner *s, const char *const *texts)
{
    while (texts && *texts && !scan_accept(s, *texts))
        texts++;
    return texts && *texts;
}

bool scan_looked(struct scanner *s, const struct scanner *ahead, bool found)
{
    if (ahead->state == SCAN_SHORT)
        s->state = SCAN_SHORT;
    return found && !ahead->state;
}

struct text_span scan_word(struct scanner *s, const char *stops)
{
    const char *start = s->at;
    while (!s->state && s->at < s->end && !is_one_of(*s->at, stops))
        s->at++;
    if (!s->state && s->at == s->end && !s->whole)
        s->state = SCAN_SHORT;
    if (s->at == start)
        scan_fail(s);
    return (struct text_span){start, s->at};
}

/* An escape that means nothing is kept as it is, as Python does. */
static void scan_escape(struct scanner *s)
{
    ptrdiff_t left = s->end - s->at;
    bool coded = left > 1 && s->at[1] == 'u', paired = coded && left > 2 && is_one_of(s->at[2], "dD");
    if (!s->whole && left < (paired ? 12 : coded ? 6 : 2)) {
        s->state = SCAN_SHORT;
        return;
    }
    struct text_span rest = {s->at, s->end};
    int32_t code_point;
    if (json_scan_escape(&rest, &code_point)) {
        s->at = rest.start;
    } else {
        s->at += left > 1 && s->at[1] == '\'';
        code_point = (unsigned char)*s->at++;
    }
    uint8_t bytes[4];
    emit_escaped(s, (const char *)bytes, (size_t)utf8proc_encode_char(code_point, bytes));
}

/* Whether the next argument or the end of the call follows, which alone tells a closing quote from one
 * inside. */
static bool argument_ends(struct scanner *s)
{
    struct scanner ahead = *s;
    scan_space(&ahead);
    bool closes = scan_accept(&ahead, ")"), goes_on = !closes && scan_accept(&ahead, ",");
    scan_space(&ahead);
    bool ends = closes ? scan_sees(&ahead, "]") || scan_sees(&ahead, ",") ||
                             scan_sees_any(&ahead, s->closers) || scan_ended(&ahead)
                       : goes_on && scan_sees(&ahead, ")");
    if (goes_on && !ends) {
        scan_word(&ahead, SPACES "=,'\"()");
        ends = scan_sees(&ahead, "=");
    }
    return scan_looked(s, &ahead, ends);
}

static bool sees_value_end(struct scanner *s)
{
    return scan_sees_any(s, (const char *const[]){",", "}", "]", ")", NULL});
}

/* Whether an argument of Gemma's ends here with no quote: before the end of the call, or before another of
 * the tool's parameters. If it began with a quote, so must the next, or this is text that it holds. */
static bool gemma_argument_ends(struct scanner *s, bool opened)
{
    struct scanner ahead = *s;
    bool ends;
    if (scan_accept(&ahead, ",")) {
        scan_space(&ahead);
        ends = tool_has_parameter(s->tool, scan_word(&ahead, SPACES ":=,<")) &&
               (scan_accept(&ahead, ":") || scan_accept(&ahead, "=")) &&
               (!opened || (scan_accept(&ahead, GEMMA_QUOTE) && !sees_value_end(&ahead)));
    } else {
        ahead.at++;
        bool closed = scan_accept_any(&ahead, s->closers);
        ends = (closed && (!opened || scan_sees(&ahead, "<|tool_call>"))) ||
               ((closed || !opened) && scan_ended(&ahead));
    }
    return scan_looked(s, &ahead, ends);
}

/* A string of Gemma's, after its first quote if it is `opened` by one. It has no escapes. */
static void scan_gemma_string(struct scanner *s, bool opened)
{
    const char *stops = s->depth == 1 ? "<,})" : "<";
    scan_emit(s, "\"");
    struct scan_loop loop = scan_resume(s, s->depth + 1);
    while (!s->state) {
        const char *start = s->at;
        while (s->at < s->end && !is_one_of(*s->at, stops))
            s->at++;
        emit_escaped(s, start, (size_t)(s->at - start));
        scan_mark(s, loop);
        if (s->at == s->end)
            scan_run_out(s);
        else if (*s->at == '<' ? scan_accept(s, GEMMA_QUOTE) : gemma_argument_ends(s, opened))
            break;
        else
            emit_escaped(s, s->at++, 1);
    }
    scan_emit(s, "\"");
}

static bool scan_string(struct scanner *s)
{
    static const char *const quotes[] = {"\"\"\"", "'''", "\"", "'"};
    if (scan_accept(s, GEMMA_QUOTE)) {
        scan_gemma_string(s, true);
        return true;
    }
    const char *quote = NULL;
    for (size_t i = 0; !quote && i < COUNT_OF(quotes); i++)
        quote = scan_accept(s, quotes[i]) ? quotes[i] : NULL;
    if (!quote)
        return false;
    bool doubtful = s->notation == NOTATION_PYTHON && s->depth == 1 && !quote[1];
    scan_emit(s, "\"");
    struct scan_loop loop = scan_resume(s, s->depth + 1);
    while (!s->state) {
        const char *start = s->at;
        while (s->at < s->end && *s->at != *quote && *s->at != '\\')
            s->at++;
        emit_escaped(s, start, (size_t)(s->at - start));
        scan_mark(s, loop);
        if (s->at == s->end)
            scan_run_out(s);
        else if (*s->at == '\\')
            scan_escape(s);
        else if (!scan_accept(s, quote))
            emit_escaped(s, s->at++, 1);
        else if (doubtful && !argument_ends(s))
            emit_escaped(s, quote, 1);
        else
            break;
    }
    scan_emit(s, "\"");
    return true;
}

static bool pass_digits(struct text_span *text)
{
    const char *start = text->start;
    while (text->start < text->end && is_one_of(*text->start, "0123456789"))
        text->start++;
    return text->start > start;
}

static bool pass_one_of(struct text_span *text, const char *set)
{
    bool found = text->start < text->end && is_one_of(*text->start, set);
    text->start += found;
    return found;
}

static bool is_number(struct text_span text)
{
    pass_one_of(&text, "-");
    if (!(pass_one_of(&text, "0") || pass_digits(&text)) || (pass_one_of(&text, ".") && !pass_digits(&text)))
        return false;
    if (!pass_one_of(&text, "eE"))
        return text.start == text.end;
    pass_one_of(&text, "+-");
    return pass_digits(&text) && text.start == text.end;
}

static void scan_atom(struct scanner *s)
{
    static const char *const constants[][2] = {{"true", "True"}, {"false", "False"}, {"null", "None"}};
    struct text_span word = scan_word(s, SPACES ",}])<");
    for (size_t i = 0; i < COUNT_OF(constants); i++)
        if (span_is(word, constants[i][0]) || span_is(word, constants[i][1])) {
            scan_emit(s, constants[i][0]);
            return;
        }
    if (!is_number(word))
        scan_fail(s);
    emit_escaped(s, word.start, span_length(word));
}

static bool sees_atom(struct scanner *s)
{
    struct scanner ahead = *s;
    ahead.out = NULL;
    scan_atom(&ahead);
    scan_space(&ahead);
    return scan_looked(s, &ahead, sees_value_end(&ahead) || scan_sees_any(&ahead, s->closers));
}

/* Passes to the next member or item, or out of their container. A comma may follow the last. */
static bool has_next(struct scanner *s, const char *close, struct scan_loop loop)
{
    bool first = s->at == loop.start;
    scan_mark(s, loop);
    scan_space(s);
    if (!first && scan_sees_any(s, s->closers))
        return false;
    if (!first && !scan_sees(s, close))
        scan_expect(s, ",");
    scan_space(s);
    if (scan_accept(s, close))
        return false;
    scan_emit(s, first ? "" : ", ");
    return !s->state;
}

static void enter(struct scanner *s, const char *opening)
{
    if (++s->depth > SCAN_DEPTH_LIMIT)
        scan_fail(s);
    scan_emit(s, opening);
}

static void leave(struct scanner *s, const char *closing)
{
    s->depth--;
    scan_emit(s, closing);
}

static void scan_key(struct scanner *s)
{
    if (scan_string(s))
        return;
    struct text_span key = scan_word(s, ":={}[](),<\n");
    while (key.end > key.start && key.end[-1] == ' ')
        key.end--;
    scan_emit(s, "\"");
    emit_escaped(s, key.start, span_length(key));
    scan_emit(s, "\"");
}

void scan_members(struct scanner *s, const char *close)
{
    enter(s, "{");
    for (struct scan_loop loop = scan_resume(s, s->depth); has_next(s, close, loop);) {
        scan_key(s);
        scan_space(s);
        if (!scan_accept(s, "="))
            scan_expect(s, ":");
        scan_emit(s, ": ");
        scan_value(s);
    }
    leave(s, "}");
}

static void scan_items(struct scanner *s, const char *close)
{
    enter(s, "[");
    for (struct scan_loop loop = scan_resume(s, s->depth); has_next(s, close, loop);)
        scan_value(s);
    leave(s, "]");
}

void scan_value(struct scanner *s)
{
    scan_space(s);
    if (scan_string(s))
        return;
    if (scan_accept(s, "{"))
        scan_members(s, "}");
    else if (scan_accept(s, "["))
        scan_items(s, "]");
    else if (scan_accept(s, "("))
        scan_items(s, ")");
    else if (s->notation == NOTATION_GEMMA && s->depth == 1 && !sees_atom(s))
        scan_gemma_string(s, false);
    else
        scan_atom(s);
}

bool scan_text(struct text_span text, struct json_writer *json)
{
    struct scanner s = {text.start, text.end, .whole = true, .out = json};
    scan_value(&s);
    scan_space(&s);
    return !s.state && scan_ended(&s) && !json->failed;
}
