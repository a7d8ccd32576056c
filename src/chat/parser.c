#include "chat/parser.h"

#include "base/arith.h"
#include "chat/stops.h"

#include <stdlib.h>
#include <string.h>

/* One move of the parser. If the scanner stops short, its place is still taken as far as the move got. */
struct move {
    struct parser *parser;
    const struct syntax *syntax;
    struct scanner s;
    sl_error *error;
};

static struct part *open_part(const struct parser *parser)
{
    struct part *last = parser->parts.count ? &parser->parts.items[parser->parts.count - 1] : NULL;
    return last && last->state == PART_OPEN ? last : NULL;
}

static void close_part(struct parser *parser, enum part_state state)
{
    struct part *part = open_part(parser);
    if (part)
        part->state = state;
}

static struct part *part_of(struct parser *parser, enum part_kind kind, sl_error *error)
{
    struct part *part = open_part(parser);
    if (part && part->kind == kind)
        return part;
    close_part(parser, PART_DONE);
    return ARRAY_PUSH(&parser->parts, (struct part){.kind = kind}, error) ? open_part(parser) : NULL;
}

/* Moves the first `count` of the held bytes into a part. */
static bool release(struct parser *parser, enum part_kind kind, size_t count, sl_error *error)
{
    struct string *held = &parser->held;
    if (!count)
        return true;
    struct part *part = part_of(parser, kind, error);
    if (!part || !string_append(&part->text, held->items, count, error))
        return false;
    held->count -= count;
    memmove(held->items, held->items + count, held->count);
    parser->stop_start = saturating_sub(parser->stop_start, count);
    return true;
}

/* Where the held bytes before `end` stop, without the run of `spaces` at their end. */
static size_t trimmed(const struct parser *parser, size_t start, size_t end, const char *spaces)
{
    while (end > start && parser->held.items[end - 1] && strchr(spaces, parser->held.items[end - 1]))
        end--;
    return end;
}

/* Releases all that is held, but for the run of `spaces` at its end. */
static bool end_words(struct parser *parser, enum part_kind kind, const char *spaces, sl_error *error)
{
    bool ok = release(parser, kind, trimmed(parser, 0, parser->held.count, spaces), error);
    parser->held.count = parser->stop_start = 0;
    return ok;
}

/* White space is held back, since before markup it is the format's and not the model's. So are the newlines
 * before a stop. */
static bool hold(struct parser *parser, enum part_kind kind, struct json_span words, bool may_stop,
                 sl_error *error)
{
    size_t searched = parser->stop_start;
    if (!string_append(&parser->held, words.start, span_length(words), error))
        return false;
    parser->stopped =
        stops_search(parser->stops, may_stop ? parser->stop_count : 0, &parser->held, &parser->stop_start);
    if (parser->stopped) {
        parser->held.count = parser->stop_start;
        return end_words(parser, kind, parser->syntax ? "\n" : "", error);
    }
    size_t end = trimmed(parser, searched, parser->stop_start, parser->syntax ? " \n" : "");
    return release(parser, kind, end > searched ? end : 0, error);
}

/* Words of the input. The newlines that follow markup belong to it. */
static bool add_words(struct parser *parser, enum part_kind kind, struct json_span words, sl_error *error)
{
    while (parser->after_markup && words.start < words.end && *words.start == '\n')
        words.start++;
    if (words.start == words.end)
        return true;
    parser->after_markup = false;
    const char *own = MAX(words.start, MIN(parser->input.items + parser->dictated, words.end));
    return (own == words.start || hold(parser, kind, (struct json_span){words.start, own}, false, error)) &&
           hold(parser, kind, (struct json_span){own, words.end}, kind == PART_TEXT, error);
}

static bool sees(struct scanner *s, const char *marker)
{
    return marker && scan_sees(s, marker);
}

static bool accept_marker(struct scanner *s, const char *marker)
{
    return marker && scan_accept(s, marker);
}

static bool go_to(struct move *m, enum parser_state state)
{
    m->parser->state = state;
    m->parser->after_markup = true;
    return true;
}

static bool begin_call(struct move *m)
{
    m->parser->call_start = (size_t)(m->s.at - m->parser->input.items);
    accept_marker(&m->s, m->syntax->open);
    m->s.state = SCAN_OK;
    return go_to(m, PARSE_CALL);
}

static enum parser_state between_messages(const struct move *m)
{
    return m->syntax->header_close ? PARSE_HEADER : PARSE_TEXT;
}

static bool parse_start(struct move *m)
{
    const char *start = m->s.at;
    scan_space(&m->s);
    if (accept_marker(&m->s, m->syntax->think_open))
        return go_to(m, PARSE_REASONING);
    if (m->parser->tools && sees(&m->s, m->syntax->bare_reply))
        return begin_call(m);
    m->s.at = start;
    m->parser->state = m->s.state ? PARSE_START : between_messages(m);
    return true;
}

static bool mentions(struct json_span text, const char *words)
{
    return memmem(text.start, span_length(text), words, strlen(words)) != NULL;
}

static bool parse_header(struct move *m)
{
    struct scanner ahead = m->s;
    scan_past(&ahead, m->syntax->header_close);
    struct json_span header = {m->s.at, ahead.at};
    if (ahead.state) {
        /* A reply with no header at all is text. */
        m->s.state = ahead.state == SCAN_SHORT || m->parser->parts.count ||
                             mentions((struct json_span){m->s.at, m->s.end}, "<|")
                         ? SCAN_SHORT
                         : SCAN_OK;
        return m->s.state || go_to(m, PARSE_TEXT);
    }
    if (m->parser->tools && mentions(header, "to="))
        return begin_call(m);
    m->s.at = ahead.at;
    return go_to(m, mentions(header, "analysis") ? PARSE_REASONING : PARSE_TEXT);
}

static bool sees_close(struct move *m, enum part_kind kind)
{
    return (kind == PART_REASONING || m->syntax->header_close) && sees(&m->s, m->syntax->think_close);
}

static bool sees_call(struct move *m, enum part_kind kind)
{
    return kind == PART_TEXT && m->parser->tools &&
           (sees(&m->s, m->syntax->open) || sees(&m->s, m->syntax->bare));
}

static bool parse_words(struct move *m, enum part_kind kind)
{
    struct scanner *s = &m->s;
    const char *start = s->at;
    while (s->at < s->end && !sees_close(m, kind) && !sees_call(m, kind) && !s->state)
        s->at++;
    if (!add_words(m->parser, kind, (struct json_span){start, s->at}, m->error))
        return false;
    if (s->state || s->at == s->end || m->parser->stopped) {
        s->state = SCAN_SHORT;
        return true;
    }
    if (!end_words(m->parser, kind, " \n", m->error))
        return false;
    if (!sees_close(m, kind))
        return begin_call(m);
    scan_accept(s, m->syntax->think_close);
    close_part(m->parser, PART_DONE);
    return go_to(m, between_messages(m));
}

/* The reader is shown what the model wrote, so that the turn is not an empty success. */
static bool give_up_call(struct move *m, const char *end)
{
    struct parser *parser = m->parser;
    const char *start = parser->input.items + parser->call_start;
    struct part *part = open_part(parser);
    if (part && part->kind == PART_CALL)
        part->state = PART_BROKEN;
    m->s.at = MIN(MAX(end, start + 1), m->s.end);
    parser->state = PARSE_TEXT;
    return add_words(parser, PART_TEXT, (struct json_span){start, m->s.at}, m->error);
}

/* `to` starts with the same bytes as `from` would, if that had `skipped` more before it. */
static bool catch_up(struct string *to, const struct string *from, size_t skipped, sl_error *error)
{
    size_t known = to->count - skipped;
    return from->count <= known || string_append(to, from->items + known, from->count - known, error);
}

static bool update_call(struct move *m, const struct scanner *call, const struct json_writer *written)
{
    struct string *arguments = &m->parser->arguments;
    if (written->failed || !catch_up(arguments, &written->text, call->skipped, m->error))
        return FAIL_MEMORY(m->error);
    if (!call->name.start)
        return true;
    struct part *part = part_of(m->parser, PART_CALL, m->error);
    return part && catch_up(&part->text, arguments, 0, m->error) &&
           (part->name.count ||
            string_append(&part->name, call->name.start, span_length(call->name), m->error));
}

static bool parse_call(struct move *m)
{
    struct json_writer arguments = {0};
    struct scanner call = m->s;
    call.out = &arguments;
    call.bookmarks = &m->parser->bookmarks;
    call.origin = m->parser->input.items;
    scan_space(&call);
    scan_accept(&call, "[");
    scan_space(&call);
    m->syntax->read(&call);
    bool ok = update_call(m, &call, &arguments);
    free(arguments.text.items);
    if (call.state != SCAN_SHORT) {
        m->parser->bookmarks = (struct bookmarks){0};
        m->parser->arguments.count = 0;
    }
    if (!ok || call.state == SCAN_BAD)
        return ok && give_up_call(m, call.at);
    m->s.state = call.state;
    if (call.state)
        return true;
    m->s.at = call.at;
    close_part(m->parser, PART_DONE);
    m->parser->calls++;
    m->parser->satisfied = m->parser->one_call;
    return go_to(m, PARSE_AFTER_CALL);
}

static bool parse_after_call(struct move *m)
{
    struct scanner ahead = m->s;
    scan_space(&ahead);
    bool another = scan_accept(&ahead, ",") || scan_accept(&ahead, ";");
    if (!another) {
        scan_accept(&ahead, "]");
        scan_space(&ahead);
        accept_marker(&ahead, m->syntax->close);
    }
    if ((m->s.state = ahead.state))
        return true;
    m->s.at = ahead.at;
    m->parser->call_start = (size_t)(ahead.at - m->parser->input.items);
    return go_to(m, another ? PARSE_CALL : between_messages(m));
}

static bool make_move(struct move *m)
{
    switch (m->parser->state) {
    case PARSE_START: return parse_start(m);
    case PARSE_HEADER: return parse_header(m);
    case PARSE_REASONING: return parse_words(m, PART_REASONING);
    case PARSE_TEXT: return parse_words(m, PART_TEXT);
    case PARSE_CALL: return parse_call(m);
    default: return parse_after_call(m);
    }
}

static bool advance(struct parser *parser, bool whole, sl_error *error)
{
    const char *text = parser->input.items;
    struct move m = {parser,
                     parser->syntax,
                     {text + parser->at, text + parser->input.count, whole, .tools = parser->tools},
                     error};
    bool ok = true;
    while (ok && !m.s.state && !parser->satisfied && !parser->stopped)
        ok = make_move(&m);
    parser->at = (size_t)(m.s.at - text);
    return ok;
}

bool parser_add(struct parser *parser, const char *bytes, size_t length, sl_error *error)
{
    if (parser->stopped)
        return true;
    if (!parser->syntax)
        return hold(parser, PART_TEXT, (struct json_span){bytes, bytes + length}, true, error);
    parser->after_markup |= !parser->input.count && parser->state == PARSE_REASONING;
    return string_append(&parser->input, bytes, length, error) && advance(parser, false, error);
}

/* The model ended with nothing but reasoning. A call in there is taken as meant. If it only forgot to close
 * its reasoning, that is also its answer. */
static bool recover_from_reasoning(struct parser *parser, sl_error *error)
{
    const struct part *last = parser->parts.count ? &parser->parts.items[parser->parts.count - 1] : NULL;
    if (!last || last->kind != PART_REASONING)
        return true;
    const char *open = parser->tools ? parser->syntax->open : NULL,
               *end = last->text.items + last->text.count;
    const char *call = open ? memmem(last->text.items, last->text.count, open, strlen(open)) : NULL;
    if (!call && parser->state != PARSE_REASONING)
        return true;
    const char *start = call ? call : last->text.items;
    parser->state = PARSE_TEXT;
    parser->at = parser->input.count;
    return string_append(&parser->input, start, (size_t)(end - start), error) && advance(parser, true, error);
}

bool parser_finish(struct parser *parser, bool cut, sl_error *error)
{
    const struct part *part = open_part(parser);
    if (cut && part && part->kind == PART_CALL) {
        close_part(parser, PART_CUT);
        return true;
    }
    bool ok = parser_add(parser, "", 0, error);
    bool parses = ok && parser->syntax && !parser->stopped;
    if (parses && cut && parser->state == PARSE_CALL) {
        const char *text = parser->input.items;
        ok = add_words(parser, PART_TEXT,
                       (struct json_span){text + parser->call_start, text + parser->input.count}, error);
    } else if (parses) {
        ok = advance(parser, true, error) &&
             (parser->state != PARSE_REASONING || end_words(parser, PART_REASONING, " \n", error)) &&
             (cut || recover_from_reasoning(parser, error));
    }
    const struct part *last = open_part(parser);
    bool has_words = !parser->parts.count || (last && last->kind == PART_TEXT);
    ok = ok && end_words(parser, PART_TEXT, has_words ? "" : " \n", error);
    close_part(parser, PART_DONE);
    return ok;
}

void parser_free(struct parser *parser)
{
    for (size_t i = 0; i < parser->parts.count; i++) {
        free(parser->parts.items[i].name.items);
        free(parser->parts.items[i].text.items);
    }
    free(parser->parts.items);
    free(parser->input.items);
    free(parser->held.items);
    free(parser->arguments.items);
}
