#include "chat/reply/call.h"

#include "chat/reply/markdown.h"

#include <ctype.h>
#include <stdlib.h>

#define NAME_ENDS " \t\r\n\"'`<>(){}[],"
#define FENCE "```"

bool call_starts(struct partial_reader *r, const struct tool_format *format)
{
    return partial_sees_any(r, format->openers) || (format->tags && partial_sees(r, format->tags->call_open));
}

/* Harmony writes functions.NAME, and Kimi functions.NAME:INDEX. */
void call_set_name(struct partial_reader *r, struct text_span name)
{
    if (r->status)
        return;
    r->name = name;
    r->tool = tools_find(r->tools, name);
    if (r->tool)
        return;
    if (span_starts_with(name, "functions."))
        name.start += strlen("functions.");
    const char *index = name.end;
    while (index > name.start && isdigit((unsigned char)index[-1]))
        index--;
    if (index > name.start && index[-1] == ':')
        name.end = index - 1;
    r->tool = tools_find(r->tools, name);
}

static void skip_value(struct partial_reader *r)
{
    struct json_writer *out = r->out;
    r->out = NULL;
    partial_value(r);
    r->out = out;
}

/* Skips the start of a fenced block of JSON, if one comes next. */
static void accept_fence(struct partial_reader *r)
{
    struct partial_reader ahead = *r;
    bool fenced = partial_accept(&ahead, FENCE);
    if (fenced) {
        partial_accept(&ahead, "json");
        partial_skip_space(&ahead);
    }
    if (partial_confirm(r, &ahead, fenced && (partial_sees(&ahead, "{") || partial_sees(&ahead, "["))))
        r->at = ahead.at;
}

/* Some models write the arguments as a string of JSON, as the APIs do. */
static void read_quoted_arguments(struct partial_reader *r)
{
    struct json_writer quoted = {0}, object = {0};
    struct string text = {0};
    const char *start = r->at;
    skip_value(r);
    bool decoded = !r->status && partial_convert((struct text_span){start, r->at}, &quoted) &&
                   json_scan_string(string_span(&quoted.text), &text, &(sl_error){0});
    if (decoded && !text.count)
        partial_emit(r, "{}");
    else if (decoded && partial_convert(string_span(&text), &object) && *object.text.items == '{')
        partial_emit(r, object.text.items);
    else
        partial_fail(r);
    free(object.text.items);
    free(text.items);
    free(quoted.text.items);
}

static void read_arguments(struct partial_reader *r)
{
    if (partial_accept(r, "{"))
        partial_members(r, "}");
    else if (partial_accept(r, "null"))
        partial_emit(r, "{}");
    else if (partial_sees(r, "\""))
        read_quoted_arguments(r);
    else
        partial_fail(r);
}

/* Calls that are a JSON object */

struct json_call {
    bool exact;   /* no slips are forgiven */
    bool wrapped; /* its members are inside "function", as in OpenAI's API */
    bool has_arguments;
    bool skipped; /* a member after the name was skipped, and may have been meant as an argument */
};

static bool accept_quote(struct partial_reader *r)
{
    return partial_accept(r, "\"") || partial_accept(r, "'");
}

static struct text_span read_json_key(struct partial_reader *r)
{
    accept_quote(r);
    struct text_span key = partial_word(r, "\"':<\n");
    accept_quote(r);
    partial_skip_space(r);
    partial_expect(r, ":");
    partial_skip_space(r);
    return key;
}

static bool names_arguments(struct text_span key)
{
    return span_is(key, "arguments") || span_is(key, "parameters") || span_is(key, "args");
}

/* Calls in the HTTP APIs have these members, so some models write them too. */
static bool is_from_api(struct text_span key)
{
    return span_is(key, "id") || span_is(key, "type");
}

static void read_json_members(struct partial_reader *r, struct json_call *call);

static void read_json_member(struct partial_reader *r, struct json_call *call, struct text_span key)
{
    bool named = r->name.start != NULL;
    if (!named && (span_is(key, "name") || span_is(key, "function")) && accept_quote(r)) {
        call_set_name(r, partial_word(r, "\"'<\n"));
        if (!accept_quote(r) || (call->exact && !r->tool))
            partial_fail(r);
    } else if (!named && !call->wrapped && span_is(key, "function") && partial_accept(r, "{")) {
        call->wrapped = true;
        read_json_members(r, call);
    } else if (!call->has_arguments && names_arguments(key)) {
        call->has_arguments = true;
        read_arguments(r);
    } else if (!named && !call->exact && !call->has_arguments && tools_find(r->tools, key) &&
               partial_sees(r, "{")) {
        /* Apertus writes {NAME: ARGUMENTS}. */
        call_set_name(r, key);
        call->has_arguments = true;
        read_arguments(r);
    } else if (is_from_api(key) || !(call->exact || tool_has_parameter(r->tool, key))) {
        call->skipped |= named;
        skip_value(r);
    } else {
        partial_fail(r);
    }
}

/* Whether the arguments stand beside the name, with no object of their own. */
static bool is_flattened(const struct partial_reader *r, const struct json_call *call, struct text_span key)
{
    return !call->exact && !call->has_arguments && !call->skipped && tool_has_parameter(r->tool, key) &&
           !is_from_api(key) && !names_arguments(key);
}

/* The members come in any order. Models often forget the last brace. */
static void read_json_members(struct partial_reader *r, struct json_call *call)
{
    do {
        partial_skip_space(r);
        const char *member = r->at;
        if (partial_sees(r, "}"))
            break;
        struct text_span key = read_json_key(r);
        if (!r->status && is_flattened(r, call, key)) {
            r->at = member;
            call->has_arguments = true;
            partial_members(r, "}");
            return;
        }
        read_json_member(r, call, key);
        partial_skip_space(r);
    } while (partial_accept(r, ","));
    bool at_boundary =
        partial_sees(r, "<") || partial_sees(r, "]") || partial_sees(r, FENCE) || partial_ended(r);
    if (!partial_accept(r, "}") && !(call->has_arguments && at_boundary))
        partial_fail(r);
}

/* Some templates show the call with doubled braces, and their models copy that. */
static void read_json(struct partial_reader *r, bool exact)
{
    struct json_call call = {.exact = exact};
    partial_expect(r, "{");
    partial_accept(r, "{");
    read_json_members(r, &call);
    if (!r->name.start || (!call.has_arguments && (exact || call.skipped)))
        partial_fail(r);
    partial_emit(r, call.has_arguments ? "" : "{}");
}

/* Arguments between tags
 *
 * The values are bare text, so only the tool's schema tells 30 from "30". Nothing is escaped: a value may
 * quote tags, and a model may leave a tag out. Most of this code decides where a value ends. */

enum { LEVEL_ARGUMENTS, LEVEL_SEARCH, LEVEL_TEXT }; /* of bookmarks */

struct xml_call {
    const struct tool_format *format;
    const struct xml_tags *tags;
    const char *arguments; /* where the arguments start */
    const char *value;     /* where the current value starts */
    bool key_starts_line;  /* the current key's tag is the first thing on its line */
};

/* What a tag within a value appears to be, given what follows it. */
enum xml_tag {
    TAG_NONE,
    TAG_KEY,         /* the key of another argument */
    TAG_CALL_END,    /* the call's end, without the value's closing tag before it */
    TAG_LONE_CLOSE,  /* the value's closing tag, and then text */
    TAG_LOOSE_CLOSE, /* the value's and the call's closing tags, and then text */
    TAG_CLOSE,       /* the value's closing tag, and then the next key or the call's end */
};

/* Reads the rest of a tag: =NAME> or name="NAME"> or just NAME>. A missing > is forgiven at a line's end. */
static struct text_span read_tag_name(struct partial_reader *r)
{
    if (!partial_accept(r, " name="))
        partial_accept(r, "=");
    partial_accept(r, "\"");
    struct text_span name = partial_word(r, "<>\"\r\n");
    partial_accept(r, "\"");
    if (!partial_accept(r, ">") && !partial_sees(r, "\n"))
        partial_fail(r);
    return name;
}

/* Reads a key with its tags, up to the start of its value. */
static struct text_span read_xml_key(struct partial_reader *r, const struct xml_tags *tags)
{
    partial_expect(r, tags->key_open);
    if (!tags->value_open) {
        if (!partial_sees(r, "=") && !partial_sees(r, " name="))
            partial_fail(r);
        struct text_span key = read_tag_name(r);
        if (tags->newlines_around_value || r->at[-1] != '>')
            partial_accept(r, "\n");
        return key;
    }
    struct text_span key = partial_word(r, "<>\"\n");
    bool closed = partial_accept(r, tags->key_close);
    partial_skip_space(r);
    if (!partial_accept(r, tags->value_open) && !closed)
        partial_fail(r);
    return key;
}

/* Models sometimes leave out the inner closing tag of a call, or stop before both closing tags. */
static bool sees_call_end(struct partial_reader *r, const struct xml_call *xml)
{
    struct partial_reader ahead = *r;
    bool closed = partial_accept(&ahead, xml->tags->call_close);
    partial_skip_space(&ahead);
    bool ends = partial_sees_any(&ahead, r->closers) || partial_ended(&ahead) ||
                (closed && (partial_sees(&ahead, xml->tags->call_open) ||
                            partial_sees_any(&ahead, xml->format->openers)));
    return partial_confirm(r, &ahead, ends);
}

/* Classifies the tag that comes next, without moving the reader. *key is set for TAG_KEY. */
static enum xml_tag next_tag(struct partial_reader *r, const struct xml_call *xml, struct text_span *key)
{
    struct partial_reader ahead = *r;
    enum xml_tag tag;
    if (partial_accept(&ahead, xml->tags->value_close)) {
        partial_skip_space(&ahead);
        if (partial_sees(&ahead, xml->tags->key_open) || sees_call_end(&ahead, xml))
            tag = TAG_CLOSE;
        else
            tag = partial_sees(&ahead, xml->tags->call_close) ? TAG_LOOSE_CLOSE : TAG_LONE_CLOSE;
    } else if (partial_sees(&ahead, xml->tags->key_open)) {
        *key = read_xml_key(&ahead, xml->tags);
        tag = TAG_KEY;
    } else {
        tag = sees_call_end(&ahead, xml) ? TAG_CALL_END : TAG_NONE;
    }
    return partial_confirm(r, &ahead, true) ? tag : TAG_NONE;
}

static bool find_angle(struct partial_reader *r)
{
    const char *angle = memchr(r->at, '<', (size_t)(r->end - r->at));
    r->at = angle ? angle : r->end;
    return angle != NULL;
}

/* Searches are counted, so that parsing stays linear in the length of any reply. */
static bool may_search(struct partial_reader *r)
{
    if (!*r->searches_left) {
        partial_fail(r);
        return false;
    }
    --*r->searches_left;
    return true;
}

static bool starts_line(const struct xml_call *xml, const char *tag)
{
    while (tag > xml->arguments && (tag[-1] == ' ' || tag[-1] == '\t'))
        tag--;
    return tag > xml->arguments && tag[-1] == '\n';
}

/* Whether the key has a tag of its own in the call, between the reader's position and `end`. */
static bool has_key_tag(struct partial_reader r, const char *end, const struct xml_call *xml,
                        struct text_span key)
{
    for (; find_angle(&r) && r.at < end; r.at++) {
        struct text_span other;
        enum xml_tag tag = next_tag(&r, xml, &other);
        if (tag == TAG_CALL_END)
            return false;
        if (tag == TAG_KEY && (!xml->key_starts_line || starts_line(xml, r.at)) && span_equals(other, key))
            return true;
    }
    return false;
}

/* Whether a key's tag within a value starts the next argument, after a closing tag that the model left out.
 * It must be laid out like the previous key, and name a parameter that the call gives nowhere else. */
static bool is_next_key(struct partial_reader *r, const struct xml_call *xml, struct text_span key)
{
    if ((xml->key_starts_line && !starts_line(xml, r->at)) ||
        (tool_lists_parameters(r->tool) && !tool_has_parameter(r->tool, key)) || !may_search(r))
        return false;
    struct partial_reader before = *r, after = *r;
    before.at = xml->arguments;
    after.at++;
    return !has_key_tag(before, xml->value, xml, key) && !has_key_tag(after, r->end, xml, key);
}

/* Moves to the end of a value that holds tags. The reply must be complete. Quoted tags mostly come in pairs,
 * so the value ends at a closing tag that has no opening tag, or else at the first tag that could end it. */
static void find_value_end(struct partial_reader *r, const struct xml_call *xml)
{
    const char *start = r->at, *first = NULL, *previous = NULL, *unpaired = NULL;
    struct markdown_state markdown = {0};
    size_t depth = 0;
    if (!may_search(r))
        return;
    for (r->at = xml->value; r->at < r->end && !r->status; markdown_add(&markdown, *r->at++)) {
        struct text_span key;
        enum xml_tag tag = *r->at == '<' ? next_tag(r, xml, &key) : TAG_NONE;
        if (tag == TAG_NONE)
            continue;
        bool quoted = markdown_in_code(&markdown, '<') != IN_CODE_NO;
        if (!first && (tag == TAG_CLOSE || tag == TAG_LOOSE_CLOSE ||
                       (!quoted && (tag == TAG_CALL_END || (tag == TAG_KEY && is_next_key(r, xml, key))))))
            first = r->at;
        /* An unpaired tag in code may be quoted, or the value may end in code that it never closes. So such a
         * tag ends the search only if the next argument's key follows it. */
        if (tag == TAG_CLOSE && !depth) {
            unpaired = r->at;
            if (!quoted)
                break;
        } else if (unpaired && unpaired == previous && tag == TAG_KEY && is_next_key(r, xml, key)) {
            break;
        }
        previous = r->at;
        if (tag == TAG_KEY)
            depth++;
        else if (tag != TAG_CALL_END && depth)
            depth--;
    }
    const char *end = unpaired ? unpaired : first;
    if (!end)
        partial_fail(r);
    r->at = r->status ? start : end;
}

static bool ends_in_code(struct text_span text)
{
    struct markdown_state markdown = {0};
    while (text.start < text.end)
        markdown_add(&markdown, *text.start++);
    return markdown_in_code(&markdown, '<') != IN_CODE_NO;
}

/* Moves to the value's end, or as far as the value certainly goes. If the first tag that could end it leaves
 * any doubt, the decision waits for the end of the reply. */
static void skip_xml_value(struct partial_reader *r, const struct xml_call *xml)
{
    struct partial_loop loop = partial_resume(r, LEVEL_SEARCH);
    enum xml_tag tag = TAG_NONE;
    for (struct text_span key; find_angle(r); r->at++) {
        partial_save(r, loop);
        tag = next_tag(r, xml, &key);
        if (r->status || (tag != TAG_NONE && tag != TAG_LONE_CLOSE))
            break;
    }
    partial_save(r, loop);
    partial_need_text(r);
    if (r->status || (tag == TAG_CLOSE && !ends_in_code((struct text_span){xml->value, r->at})))
        return;
    if (r->is_final) {
        find_value_end(r, xml);
        return;
    }
    r->status = PARTIAL_NEED_MORE;
    r->skipped_input = 0; /* ends_in_code may have read the whole value again */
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

/* Writes a value that reads as JSON as such, unless the schema calls for a string. Any other is a string. */
static void emit_typed(struct partial_reader *r, struct text_span text, unsigned allowed)
{
    struct json_writer json = {0};
    unsigned type = partial_convert(text, &json) ? type_starting_with(*json.text.items) : TYPES_STRING;
    if (type != TYPES_STRING && (allowed & type || !(allowed & TYPES_STRING)))
        partial_emit(r, json.text.items);
    else
        json_print(r->out, "%.*s", (int)span_length(text), text.start);
    free(json.text.items);
}

/* Writes a string value as far as it is known, even if the reader has stopped after it. */
static void emit_text(struct partial_reader *r, struct text_span text)
{
    struct partial_reader copier = *r;
    copier.status = PARTIAL_OK;
    copier.at = text.start;
    partial_emit(&copier, "\"");
    struct partial_loop loop = partial_resume(&copier, LEVEL_TEXT);
    json_escape(r->out, copier.at, (size_t)(text.end - copier.at));
    copier.at = text.end;
    partial_save(&copier, loop);
    r->skipped_output = copier.skipped_output;
    partial_emit(r, "\"");
}

static void read_xml_value(struct partial_reader *r, const struct xml_call *xml, unsigned types)
{
    skip_xml_value(r, xml);
    struct text_span text = {xml->value, r->at};
    bool closed = partial_accept(r, xml->tags->value_close);
    if ((xml->tags->newlines_around_value || !closed) && text.end > text.start && text.end[-1] == '\n')
        text.end--;
    /* A string, such as a file's contents, can stream. Any other value must be complete to be typed. */
    if (types == TYPES_STRING || (types == (TYPES_STRING | TYPES_NULL) && span_length(text) > strlen("null")))
        emit_text(r, text);
    else if (!r->status)
        emit_typed(r, text, types);
}

/* Reads all the arguments after a call's name. A call with no arguments needs a closing tag, or else any
 * mention of a tool in a tag would be a call. */
static void read_xml_arguments(struct partial_reader *r, const struct tool_format *format,
                               const struct xml_tags *tags)
{
    struct xml_call xml = {format, tags, .arguments = r->at};
    partial_emit(r, "{");
    struct partial_loop loop = partial_resume(r, LEVEL_ARGUMENTS);
    for (bool first = r->at == loop.start;; first = false) {
        partial_skip_space(r);
        if (partial_accept(r, tags->call_close) || partial_sees_any(r, r->closers) ||
            (!first && partial_ended(r)))
            break;
        xml.key_starts_line = starts_line(&xml, r->at);
        struct text_span key = read_xml_key(r, tags);
        if (r->status)
            return;
        json_print(r->out, first ? "%.*s: " : ", %.*s: ", (int)span_length(key), key.start);
        xml.value = r->at;
        read_xml_value(r, &xml, tool_parameter_types(r->tool, key));
        partial_save(r, loop);
    }
    partial_emit(r, "}");
}

/* Calls that start with the name */

/* Reads a call after its opening tag. Its arguments are tags too, or a JSON object. */
static void read_tagged(struct partial_reader *r, const struct tool_format *format,
                        const struct xml_tags *tags)
{
    call_set_name(r, read_tag_name(r));
    struct partial_reader ahead = *r;
    partial_skip_space(&ahead);
    if (!partial_confirm(r, &ahead, partial_accept(&ahead, "{"))) {
        read_xml_arguments(r, format, tags);
        return;
    }
    r->at = ahead.at;
    partial_members(r, "}");
    partial_skip_space(r);
    partial_accept(r, tags->call_close);
}

/* Reads NAME, any separator, and arguments in JSON, Python's notation, Gemma's, or GLM's tags. */
static void read_named(struct partial_reader *r, const struct tool_format *format, bool exact, bool in_list)
{
    static const char *const separators[] = {"[ARGS]", "<｜tool▁sep｜>", "<|tool_call_argument_begin|>",
                                             "<tool_sep>", NULL};
    if (partial_accept(r, "call:"))
        r->notation = NOTATION_GEMMA;
    /* DeepSeek-V3 gives the tool's type first. */
    struct partial_reader ahead = *r;
    if (partial_confirm(r, &ahead,
                        partial_accept(&ahead, "function") && partial_accept_any(&ahead, separators) &&
                            !partial_sees(&ahead, "{")))
        r->at = ahead.at;
    struct text_span name = partial_word(r, NAME_ENDS);
    call_set_name(r, name);
    /* Give up as soon as no tool's name can match. An answer must not wait for the end of its first word,
     * which in Chinese can be a whole paragraph. */
    if (exact && (!tools_have_name_prefix(r->tools, name) || (!r->status && !r->tool)))
        r->status = PARTIAL_INVALID;
    if (partial_accept(r, "[CALL_ID]"))
        partial_word(r, NAME_ENDS);
    if ((!exact || in_list) && partial_accept(r, "(")) {
        if (r->notation == NOTATION_JSON)
            r->notation = NOTATION_PYTHON;
        partial_members(r, ")");
        return;
    }
    const char *name_end = r->at;
    partial_skip_space(r);
    if (exact) {
        partial_expect(r, "{");
        partial_members(r, "}");
        return;
    }
    if (partial_accept_any(r, separators))
        name_end = r->at;
    partial_skip_space(r);
    accept_fence(r);
    if (partial_sees(r, xml_tags_glm.key_open) || partial_sees_any(r, r->closers)) {
        r->at = name_end;
        read_xml_arguments(r, format, &xml_tags_glm);
    } else {
        read_arguments(r);
    }
}

void call_read(struct partial_reader *r, const struct tool_format *format, enum call_place place)
{
    const struct xml_tags *tags = format->tags ? format->tags : &xml_tags_qwen;
    do
        partial_skip_space(r);
    while (partial_accept_any(r, format->openers));
    if (partial_accept(r, tags->call_open)) {
        read_tagged(r, format, tags);
        return;
    }
    bool exact = place == CALL_UNMARKED;
    if (!exact)
        accept_fence(r);
    if (place == CALL_ADDRESSED) {
        read_arguments(r);
        return;
    }
    bool in_list = partial_accept(r, "[");
    partial_skip_space(r);
    if (partial_sees(r, "{"))
        read_json(r, exact);
    else
        read_named(r, format, exact, in_list);
}

/* Skips the end of a fenced block of JSON, if that is all that is left of the call. */
static bool accept_fence_end(struct partial_reader *r)
{
    struct partial_reader ahead = *r;
    bool fenced = partial_accept(&ahead, FENCE);
    const char *end = ahead.at;
    partial_skip_space(&ahead);
    if (!partial_confirm(r, &ahead,
                         fenced && (partial_sees_any(&ahead, r->closers) || partial_ended(&ahead))))
        return false;
    r->at = end;
    return true;
}

enum call_place call_read_end(struct partial_reader *r, const struct tool_format *format)
{
    bool closed = false, separated = false;
    const char *end;
    for (;;) {
        end = r->at;
        partial_skip_space(r);
        if (call_starts(r, format))
            return CALL_MARKED;
        /* Gemma 3 has a fence for a closer, but a fence after any closer opens a block of code. */
        if (!(closed && partial_sees(r, FENCE)) && partial_accept_any(r, r->closers))
            closed = true;
        else if (!closed && (partial_accept(r, ",") || partial_accept(r, ";")))
            separated = true;
        else if (closed || !(partial_accept(r, "]") || partial_accept(r, "}") || accept_fence_end(r)))
            break;
    }
    if (!format->header_close && (partial_sees(r, "{") || (separated && !closed && !partial_ended(r))))
        return closed ? CALL_UNMARKED : CALL_MARKED;
    r->at = end;
    return CALL_NONE;
}
