#include "chat/reply/call.h"

#include "chat/reply/parameters.h"
#include "chat/reply/xml_args.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define NAME_ENDS " \t\r\n\"'`<>(){}[],"
#define FENCE "```"

bool call_starts(struct scanner *s, const struct tool_format *format)
{
    return scan_sees_any(s, format->openers) || (format->tags && scan_sees(s, format->tags->call_open));
}

/* Harmony writes functions.NAME, and Kimi functions.NAME:INDEX. */
void call_name(struct scanner *s, struct text_span name)
{
    if (s->state)
        return;
    s->name = name;
    if ((s->tool = tool_named(s->tools, name)))
        return;
    struct scanner bare = {name.start, name.end, .whole = true};
    scan_accept(&bare, "functions.");
    const char *index = name.end;
    while (index > bare.at && isdigit((unsigned char)index[-1]))
        index--;
    bool numbered = index > bare.at && index[-1] == ':';
    s->tool = tool_named(s->tools, (struct text_span){bare.at, numbered ? index - 1 : name.end});
}

static void skip_value(struct scanner *s)
{
    struct json_writer *out = s->out;
    s->out = NULL;
    scan_value(s);
    s->out = out;
}

/* Passes the start of a fenced block of JSON, if one comes next. */
static void accept_fence(struct scanner *s)
{
    struct scanner ahead = *s;
    bool fenced = scan_accept(&ahead, FENCE);
    if (fenced) {
        scan_accept(&ahead, "json");
        scan_space(&ahead);
    }
    if (scan_looked(s, &ahead, fenced && (scan_sees(&ahead, "{") || scan_sees(&ahead, "["))))
        s->at = ahead.at;
}

/* Some models write the arguments as a string of JSON, as the APIs do. */
static void read_quoted_arguments(struct scanner *s)
{
    struct json_writer quoted = {0}, object = {0};
    struct string text = {0};
    const char *start = s->at;
    skip_value(s);
    bool decoded = !s->state && scan_text((struct text_span){start, s->at}, &quoted) &&
                   json_scan_string(string_span(&quoted.text), &text, &(sl_error){0});
    if (decoded && !text.count)
        scan_emit(s, "{}");
    else if (decoded && scan_text(string_span(&text), &object) && *object.text.items == '{')
        scan_emit(s, object.text.items);
    else
        scan_fail(s);
    free(object.text.items);
    free(text.items);
    free(quoted.text.items);
}

static void read_arguments(struct scanner *s)
{
    if (scan_accept(s, "{"))
        scan_members(s, "}");
    else if (scan_accept(s, "null"))
        scan_emit(s, "{}");
    else if (scan_sees(s, "\""))
        read_quoted_arguments(s);
    else
        scan_fail(s);
}

/* A call that is a JSON object */

struct json_call {
    bool exact;
    bool wrapped; /* its members are inside "function", as in OpenAI's API */
    bool has_arguments;
    bool skipped; /* a member after the name, which may have been meant as an argument */
};

static bool accept_quote(struct scanner *s)
{
    return scan_accept(s, "\"") || scan_accept(s, "'");
}

static struct text_span read_key(struct scanner *s)
{
    accept_quote(s);
    struct text_span key = scan_word(s, "\"':<\n");
    accept_quote(s);
    scan_space(s);
    scan_expect(s, ":");
    scan_space(s);
    return key;
}

static bool names_arguments(struct text_span key)
{
    return span_is(key, "arguments") || span_is(key, "parameters") || span_is(key, "args");
}

/* The APIs' calls have these members, so some models write them. */
static bool is_from_api(struct text_span key)
{
    return span_is(key, "id") || span_is(key, "type");
}

static void read_json_members(struct scanner *s, struct json_call *call);

static void read_json_member(struct scanner *s, struct json_call *call, struct text_span key)
{
    bool named = s->name.start != NULL;
    if (!named && (span_is(key, "name") || span_is(key, "function")) && accept_quote(s)) {
        call_name(s, scan_word(s, "\"'<\n"));
        if (!accept_quote(s) || (call->exact && !s->tool))
            scan_fail(s);
    } else if (!named && !call->wrapped && span_is(key, "function") && scan_accept(s, "{")) {
        call->wrapped = true;
        read_json_members(s, call);
    } else if (!call->has_arguments && names_arguments(key)) {
        call->has_arguments = true;
        read_arguments(s);
    } else if (!named && !call->exact && !call->has_arguments && tool_named(s->tools, key) &&
               scan_sees(s, "{")) {
        /* Apertus writes {NAME: ARGUMENTS}. */
        call_name(s, key);
        call->has_arguments = true;
        read_arguments(s);
    } else if (is_from_api(key) || !(call->exact || tool_has_parameter(s->tool, key))) {
        call->skipped |= named;
        skip_value(s);
    } else {
        scan_fail(s);
    }
}

/* Whether the arguments stand beside the name, with no object of their own. */
static bool is_flattened(const struct scanner *s, const struct json_call *call, struct text_span key)
{
    return !call->exact && !call->has_arguments && !call->skipped && tool_has_parameter(s->tool, key) &&
           !is_from_api(key) && !names_arguments(key);
}

/* The members come in any order. Models often forget the last brace. */
static void read_json_members(struct scanner *s, struct json_call *call)
{
    do {
        scan_space(s);
        const char *member = s->at;
        if (scan_sees(s, "}"))
            break;
        struct text_span key = read_key(s);
        if (!s->state && is_flattened(s, call, key)) {
            s->at = member;
            call->has_arguments = true;
            scan_members(s, "}");
            return;
        }
        read_json_member(s, call, key);
        scan_space(s);
    } while (scan_accept(s, ","));
    bool stops = scan_sees(s, "<") || scan_sees(s, "]") || scan_sees(s, FENCE) || scan_ended(s);
    if (!scan_accept(s, "}") && !(call->has_arguments && stops))
        scan_fail(s);
}

/* Two templates show the form with its braces doubled, and their models copy that. */
static void read_json(struct scanner *s, bool exact)
{
    struct json_call call = {.exact = exact};
    scan_expect(s, "{");
    scan_accept(s, "{");
    read_json_members(s, &call);
    if (!s->name.start || (!call.has_arguments && (exact || call.skipped)))
        scan_fail(s);
    scan_emit(s, call.has_arguments ? "" : "{}");
}

/* Calls that start with the name */

static void read_tagged(struct scanner *s, const struct tool_format *format, const struct tags *tags)
{
    call_name(s, scan_tag_name(s));
    struct scanner ahead = *s;
    scan_space(&ahead);
    if (!scan_looked(s, &ahead, scan_accept(&ahead, "{"))) {
        scan_xml_args(s, format, tags);
        return;
    }
    s->at = ahead.at;
    scan_members(s, "}");
    scan_space(s);
    scan_accept(s, tags->call_close);
}

static void read_named(struct scanner *s, const struct tool_format *format, bool exact, bool listed)
{
    static const char *const separators[] = {"[ARGS]", "<｜tool▁sep｜>", "<|tool_call_argument_begin|>",
                                             "<tool_sep>", NULL};
    if (scan_accept(s, "call:"))
        s->notation = NOTATION_GEMMA;
    /* DeepSeek-V3 gives the tool's type first. */
    struct scanner ahead = *s;
    if (scan_looked(s, &ahead,
                    scan_accept(&ahead, "function") && scan_accept_any(&ahead, separators) &&
                        !scan_sees(&ahead, "{")))
        s->at = ahead.at;
    struct text_span name = scan_word(s, NAME_ENDS);
    call_name(s, name);
    /* An answer must not wait for the end of its first word, which in Chinese is a paragraph. */
    if (exact && (!tools_start_with(s->tools, name) || (!s->state && !s->tool)))
        s->state = SCAN_BAD;
    if (scan_accept(s, "[CALL_ID]"))
        scan_word(s, NAME_ENDS);
    if ((!exact || listed) && scan_accept(s, "(")) {
        s->notation = s->notation ? s->notation : NOTATION_PYTHON;
        scan_members(s, ")");
        return;
    }
    const char *name_end = s->at;
    scan_space(s);
    if (exact) {
        scan_expect(s, "{");
        scan_members(s, "}");
        return;
    }
    if (scan_accept_any(s, separators))
        name_end = s->at;
    scan_space(s);
    accept_fence(s);
    if (scan_sees(s, tags_glm.key_open) || scan_sees_any(s, s->closers)) {
        s->at = name_end;
        scan_xml_args(s, format, &tags_glm);
    } else {
        read_arguments(s);
    }
}

void call_read(struct scanner *s, const struct tool_format *format, enum call_place place)
{
    const struct tags *tags = format->tags ? format->tags : &tags_xml;
    do
        scan_space(s);
    while (scan_accept_any(s, format->openers));
    if (scan_accept(s, tags->call_open)) {
        read_tagged(s, format, tags);
        return;
    }
    bool exact = place == CALL_UNMARKED;
    if (!exact)
        accept_fence(s);
    if (place == CALL_ADDRESSED) {
        read_arguments(s);
        return;
    }
    bool listed = scan_accept(s, "[");
    scan_space(s);
    if (scan_sees(s, "{"))
        read_json(s, exact);
    else
        read_named(s, format, exact, listed);
}

/* Passes the end of a fenced block of JSON, if that is all that is left of the call. */
static bool accept_fence_end(struct scanner *s)
{
    struct scanner ahead = *s;
    bool fenced = scan_accept(&ahead, FENCE);
    const char *end = ahead.at;
    scan_space(&ahead);
    if (!scan_looked(s, &ahead, fenced && (scan_sees_any(&ahead, s->closers) || scan_ended(&ahead))))
        return false;
    s->at = end;
    return true;
}

bool call_pass_end(struct scanner *s, const struct tool_format *format, enum call_place *place)
{
    bool closed = false, separated = false;
    const char *end;
    *place = CALL_MARKED;
    for (;;) {
        end = s->at;
        scan_space(s);
        if (call_starts(s, format))
            return true;
        /* One syntax has a fence for a closer, but a fence after any closer opens a block of code. */
        if (!(closed && scan_sees(s, FENCE)) && scan_accept_any(s, s->closers))
            closed = true;
        else if (!closed && (scan_accept(s, ",") || scan_accept(s, ";")))
            separated = true;
        else if (closed || !(scan_accept(s, "]") || scan_accept(s, "}") || accept_fence_end(s)))
            break;
    }
    bool another = !format->header_close && (scan_sees(s, "{") || (separated && !closed && !scan_ended(s)));
    *place = closed ? CALL_UNMARKED : CALL_MARKED;
    s->at = another ? s->at : end;
    return another;
}
