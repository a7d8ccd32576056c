#include "chat/reply/xml_args.h"

#include "chat/reply/parameters.h"
#include "chat/reply/quoting.h"

#include <stdlib.h>
#include <string.h>

/* Of bookmarks. */
enum { LEVEL_ARGUMENTS, LEVEL_SEARCH, LEVEL_TEXT };

struct reading {
    const struct tool_format *format;
    const struct tags *tags;
    const char *arguments; /* where they start */
    const char *value;     /* where the present one does */
    bool on_lines;         /* its key's tag starts a line */
};

/* What a tag within a value looks like, given what follows it. */
enum tag {
    TAG_NONE,
    TAG_KEY,         /* another argument's */
    TAG_CALL_END,    /* with no closing tag of the value's before it */
    TAG_STRAY_CLOSE, /* the value's closing tag, and then words */
    TAG_LOOSE_CLOSE, /* the value's and the call's, and then words */
    TAG_CLOSE,       /* the value's, and then the next key or the end of the call */
};

/* A name that lacks its > ends with its line. */
struct text_span scan_tag_name(struct scanner *s)
{
    if (!scan_accept(s, " name="))
        scan_accept(s, "=");
    scan_accept(s, "\"");
    struct text_span name = scan_word(s, "<>\"\r\n");
    scan_accept(s, "\"");
    if (!scan_accept(s, ">") && !scan_sees(s, "\n"))
        scan_fail(s);
    return name;
}

/* Passes all that comes before the value. */
static struct text_span scan_key(struct scanner *s, const struct tags *tags)
{
    scan_expect(s, tags->key_open);
    if (!tags->value_open) {
        if (!scan_sees(s, "=") && !scan_sees(s, " name="))
            scan_fail(s);
        struct text_span key = scan_tag_name(s);
        if (tags->framed || s->at[-1] != '>')
            scan_accept(s, "\n");
        return key;
    }
    struct text_span key = scan_word(s, "<>\"\n");
    bool closed = scan_accept(s, tags->key_close);
    scan_space(s);
    if (!scan_accept(s, tags->value_open) && !closed)
        scan_fail(s);
    return key;
}

/* Models sometimes leave out the inner closing tag of a call, or stop before both. */
static bool sees_call_end(struct scanner *s, const struct reading *r)
{
    struct scanner ahead = *s;
    bool closed = scan_accept(&ahead, r->tags->call_close);
    scan_space(&ahead);
    bool ends =
        scan_sees_any(&ahead, s->closers) || scan_ended(&ahead) ||
        (closed && (scan_sees(&ahead, r->tags->call_open) || scan_sees_any(&ahead, r->format->openers)));
    return scan_looked(s, &ahead, ends);
}

/* Passes nothing. *key is set for TAG_KEY. */
static enum tag next_tag(struct scanner *s, const struct reading *r, struct text_span *key)
{
    struct scanner ahead = *s;
    enum tag tag;
    if (scan_accept(&ahead, r->tags->value_close)) {
        scan_space(&ahead);
        tag = scan_sees(&ahead, r->tags->key_open) || sees_call_end(&ahead, r) ? TAG_CLOSE
              : scan_sees(&ahead, r->tags->call_close)                         ? TAG_LOOSE_CLOSE
                                                                               : TAG_STRAY_CLOSE;
    } else if (scan_sees(&ahead, r->tags->key_open)) {
        *key = scan_key(&ahead, r->tags);
        tag = TAG_KEY;
    } else {
        tag = sees_call_end(&ahead, r) ? TAG_CALL_END : TAG_NONE;
    }
    return scan_looked(s, &ahead, true) ? tag : TAG_NONE;
}

static bool find_angle(struct scanner *s)
{
    const char *angle = memchr(s->at, '<', (size_t)(s->end - s->at));
    s->at = angle ? angle : s->end;
    return angle != NULL;
}

/* Searches are counted, so that parsing stays linear in the length of any reply. */
static bool may_search(struct scanner *s)
{
    if (*s->searches)
        return (*s->searches)--;
    scan_fail(s);
    return false;
}

static bool starts_line(const struct reading *r, const char *tag)
{
    while (tag > r->arguments && (tag[-1] == ' ' || tag[-1] == '\t'))
        tag--;
    return tag > r->arguments && tag[-1] == '\n';
}

/* Whether the key has a tag of its own in the call, between the scanner's place and `end`. */
static bool gives_key(struct scanner s, const char *end, const struct reading *r, struct text_span key)
{
    for (; find_angle(&s) && s.at < end; s.at++) {
        struct text_span other;
        enum tag tag = next_tag(&s, r, &other);
        if (tag == TAG_CALL_END)
            return false;
        if (tag == TAG_KEY && (!r->on_lines || starts_line(r, s.at)) &&
            span_length(other) == span_length(key) && memcmp(other.start, key.start, span_length(key)) == 0)
            return true;
    }
    return false;
}

/* Whether a key within a value is the next argument's, and the model dropped the closing tag before it. It
 * must be laid out as the last was, and name a parameter that the call gives nowhere else. */
static bool is_next_key(struct scanner *s, const struct reading *r, struct text_span key)
{
    if ((r->on_lines && !starts_line(r, s->at)) ||
        (tool_lists_parameters(s->tool) && !tool_has_parameter(s->tool, key)) || !may_search(s))
        return false;
    struct scanner before = *s, after = *s;
    before.at = r->arguments;
    after.at++;
    return !gives_key(before, r->value, r, key) && !gives_key(after, s->end, r, key);
}

/* Moves to the end of a value that holds tags, in a whole reply. Tags that it quotes mostly come in pairs, so
 * it ends at a closing tag that has no opening one. If there is none, it ends at the first place that it can.
 */
static void find_value_end(struct scanner *s, const struct reading *r)
{
    const char *doubt = s->at, *first = NULL, *last = NULL, *unpaired = NULL;
    struct quoting quoting = {0};
    size_t depth = 0;
    if (!may_search(s))
        return;
    for (s->at = r->value; s->at < s->end && !s->state; quoting_add(&quoting, *s->at++)) {
        struct text_span key;
        enum tag tag = *s->at == '<' ? next_tag(s, r, &key) : TAG_NONE;
        if (tag == TAG_NONE)
            continue;
        bool quoted = quoting_in_code(&quoting, '<') != QUOTED_NO;
        if (!first && (tag >= TAG_LOOSE_CLOSE ||
                       (!quoted && (tag == TAG_CALL_END || (tag == TAG_KEY && is_next_key(s, r, key))))))
            first = s->at;
        bool is_unpaired = tag == TAG_CLOSE && !depth;
        unpaired = is_unpaired ? s->at : unpaired;
        /* Code may quote a closing tag alone, but a value may also end in code that it never closes. */
        if (is_unpaired ? !quoted : unpaired && unpaired == last && tag == TAG_KEY && is_next_key(s, r, key))
            break;
        last = s->at;
        depth += tag == TAG_KEY;
        depth -= tag >= TAG_STRAY_CLOSE && depth;
    }
    if (!unpaired && !first)
        scan_fail(s);
    s->at = s->state ? doubt : unpaired ? unpaired : first;
}

static bool ends_in_code(struct text_span text)
{
    struct quoting quoting = {0};
    while (text.start < text.end)
        quoting_add(&quoting, *text.start++);
    return quoting_in_code(&quoting, '<') != QUOTED_NO;
}

/* Moves to the value's end, or as far as it certainly goes. If the first tag that could end it leaves any
 * doubt, that waits for the whole reply. */
static void pass_value(struct scanner *s, const struct reading *r)
{
    struct scan_loop loop = scan_resume(s, LEVEL_SEARCH);
    enum tag tag = TAG_NONE;
    for (struct text_span key; find_angle(s); s->at++) {
        scan_mark(s, loop);
        tag = next_tag(s, r, &key);
        if (s->state || (tag != TAG_NONE && tag != TAG_STRAY_CLOSE))
            break;
    }
    scan_mark(s, loop);
    if (s->at == s->end)
        scan_run_out(s);
    if (s->state || (tag == TAG_CLOSE && !ends_in_code((struct text_span){r->value, s->at})))
        return;
    if (s->whole) {
        find_value_end(s, r);
        return;
    }
    s->state = SCAN_SHORT;
    s->jumped = 0; /* the value may have been read again */
}

static unsigned type_starting_with(char first)
{
    switch (first) {
    case '"': return TYPES_STRING;
    case '{': return 1U << json_type_object;
    case '[': return 1U << json_type_array;
    case 't':
    case 'f': return 1U << json_type_boolean;
    case 'n': return TYPES_NULL;
    default: return TYPES_NUMBER;
    }
}

static void emit_typed(struct scanner *s, struct text_span text, unsigned allowed)
{
    struct json_writer json = {0};
    unsigned type = scan_text(text, &json) ? type_starting_with(*json.text.items) : TYPES_STRING;
    if (type != TYPES_STRING && (allowed & type || !(allowed & TYPES_STRING)))
        scan_emit(s, json.text.items);
    else
        json_print(s->out, "%.*s", (int)span_length(text), text.start);
    free(json.text.items);
}

/* The text is final as far as it goes, even if the scanner has stopped after it. */
static void emit_text(struct scanner *s, struct text_span text)
{
    struct scanner copier = *s;
    copier.state = SCAN_OK;
    copier.at = text.start;
    scan_emit(&copier, "\"");
    struct scan_loop loop = scan_resume(&copier, LEVEL_TEXT);
    json_escape(s->out, copier.at, (size_t)(text.end - copier.at));
    copier.at = text.end;
    scan_mark(&copier, loop);
    s->skipped = copier.skipped;
    scan_emit(s, "\"");
}

static void scan_bare_value(struct scanner *s, const struct reading *r, unsigned types)
{
    pass_value(s, r);
    struct text_span text = {r->value, s->at};
    bool closed = scan_accept(s, r->tags->value_close);
    if ((r->tags->framed || !closed) && text.end > text.start && text.end[-1] == '\n')
        text.end--;
    /* A text, such as a file's, streams. Anything else has to be seen whole. */
    if (types == TYPES_STRING || (types == (TYPES_STRING | TYPES_NULL) && span_length(text) > strlen("null")))
        emit_text(s, text);
    else if (!s->state)
        emit_typed(s, text, types);
}

/* A call with no arguments needs a closing tag, or any mention of a tool in a tag would be one. */
void scan_xml_args(struct scanner *s, const struct tool_format *format, const struct tags *tags)
{
    struct reading r = {format, tags, .arguments = s->at};
    scan_emit(s, "{");
    struct scan_loop loop = scan_resume(s, LEVEL_ARGUMENTS);
    for (bool first = s->at == loop.start;; first = false) {
        scan_space(s);
        if (scan_accept(s, tags->call_close) || scan_sees_any(s, s->closers) || (!first && scan_ended(s)))
            break;
        r.on_lines = starts_line(&r, s->at);
        struct text_span key = scan_key(s, tags);
        if (s->state)
            return;
        json_print(s->out, first ? "%.*s: " : ", %.*s: ", (int)span_length(key), key.start);
        r.value = s->at;
        scan_bare_value(s, &r, tool_parameter_types(s->tool, key));
        scan_mark(s, loop);
    }
    scan_emit(s, "}");
}
