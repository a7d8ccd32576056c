#include "chat/reply/parser.h"

#include "base/arith.h"
#include "chat/reply/parts.h"
#include "chat/reply/schema.h"
#include "chat/reply/stops.h"
#include "chat/reply/withdrawal.h"

#include <stdlib.h>
#include <string.h>

#define HEADER_START "<|start|>"
#define CHANNEL "<|channel|>"

enum {
    /* A call gets its part when it is whole, or once its arguments are this long and a client should not
     * wait. Until then it can still become text. */
    STREAMED_ARGUMENTS = 256,
    HEADER_LIMIT = 512,
    SEARCH_LIMIT = 256, /* see struct scanner */
    /* A move that stops short is made again. If it read more than this, the input must first grow by a share
     * of that, which keeps the total work linear. */
    CHEAP_MOVE = 1024,
    RETRY_SHARE = 16,
};

/* One move of the parser. If the scanner stops short, its place is still taken as far as the move got. */
struct move {
    struct parser *parser;
    const struct tool_format *format;
    struct scanner s;
    bool cut;
    sl_error *error;
};

static const char *kv_slot_of(const struct move *m, size_t offset)
{
    return m->parser->input.items + offset;
}

static size_t offset_of(const struct move *m, const char *place)
{
    return (size_t)(place - m->parser->input.items);
}

static const struct thinking_marks *thinking_of(const struct move *m)
{
    return m->parser->thinking ? m->parser->thinking : m->format->thinking;
}

static bool go_to(struct move *m, enum parser_state state)
{
    m->parser->state = state;
    m->parser->after_markup = true;
    m->parser->in_broken_call = false;
    m->parser->quoting = (struct quoting){0};
    return true;
}

static bool pass_words(struct move *m, enum part_kind kind, const char *end)
{
    struct text_span words = {m->s.at, end};
    m->s.at = end;
    return parts_add(m->parser, kind, words, m->error);
}

/* The text before it stays open, since the call may turn out to be more of it. */
static bool begin_call(struct move *m, enum call_place place)
{
    struct pending_call *call = &m->parser->call;
    *call = (struct pending_call){place, offset_of(m, m->s.at), .arguments = call->arguments};
    call->arguments.count = 0;
    m->parser->state = PARSE_CALL;
    return true;
}

/* Where messages and answers start */

static bool end_reasoning(struct move *m)
{
    m->parser->reasoned = true;
    return go_to(m, m->format->header_close ? PARSE_HEADER : PARSE_START);
}

static bool begin_reasoning(struct move *m, const struct thinking_marks *thinking)
{
    m->parser->thinking = thinking;
    return go_to(m, PARSE_REASONING);
}

static bool parse_start(struct move *m)
{
    struct parser *parser = m->parser;
    if (m->format->header_close)
        return go_to(m, PARSE_HEADER);
    const char *start = m->s.at;
    scan_space(&m->s);
    const struct thinking_marks *known[] = {m->format->thinking, tool_format_hermes.thinking};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        if (scan_accept(&m->s, known[i]->open))
            return begin_reasoning(m, known[i]);
        if (scan_accept(&m->s, known[i]->close))
            return end_reasoning(m);
    }
    if (parser->reasoned && scan_accept(&m->s, m->format->answer_open))
        return go_to(m, PARSE_START);
    bool marked = parser->tools && call_starts(&m->s, m->format);
    m->s.at = start;
    if (m->s.state)
        return true;
    parser->state = PARSE_TEXT;
    if (marked || (parser->tools && m->format->unmarked_calls))
        begin_call(m, marked ? CALL_MARKED : CALL_UNMARKED);
    return true;
}

static const char *find(struct text_span text, const char *words)
{
    return memmem(text.start, span_length(text), words, strlen(words));
}

/* Empty if the header has none. */
static struct text_span recipient_of(struct text_span header)
{
    const char *to = find(header, "to=");
    struct scanner s = {to ? to + strlen("to=") : header.end, header.end, .whole = true};
    return scan_word(&s, " <\n");
}

static bool begin_message(struct move *m, struct text_span header, const char *body)
{
    struct text_span to = recipient_of(header);
    bool for_self = span_is(to, "self");
    bool for_tool = to.end > to.start && !for_self && !span_is(to, "user") && !span_is(to, "assistant");
    bool reasons = for_self || find(header, CHANNEL "analysis");
    struct scanner ahead = m->s;
    ahead.at = body;
    scan_space(&ahead);
    bool calls =
        m->parser->tools &&
        (for_tool || scan_looked(&m->s, &ahead, to.end == to.start && call_starts(&ahead, m->format)));
    if (m->s.state)
        return true;
    m->s.at = body;
    go_to(m, reasons ? PARSE_REASONING : PARSE_TEXT);
    if (calls) {
        begin_call(m, for_tool ? CALL_ADDRESSED : CALL_MARKED);
        m->parser->call.recipient = offset_of(m, to.start);
        m->parser->call.recipient_end = offset_of(m, to.end);
    }
    return true;
}

/* Words with no header are an answer. */
static bool parse_header(struct move *m)
{
    struct scanner ahead = m->s;
    scan_space(&ahead);
    scan_accept(&ahead, thinking_of(m)->close);
    scan_accept(&ahead, HEADER_START "assistant");
    struct text_span header = {ahead.at, ahead.at + MIN(HEADER_LIMIT, ahead.end - ahead.at)};
    scan_space(&ahead);
    bool headed = scan_sees(&ahead, "<|") || scan_sees(&ahead, "to=");
    const char *close = headed ? find(header, m->format->header_close) : NULL;
    if (close)
        return begin_message(m, (struct text_span){header.start, close},
                             close + strlen(m->format->header_close));
    if (ahead.state || (headed && span_length(header) < HEADER_LIMIT && (!ahead.whole || m->cut))) {
        m->s.state = SCAN_SHORT;
        return true;
    }
    m->s.at = header.start;
    go_to(m, PARSE_TEXT);
    /* The text would end at once at a broken header's first mark. */
    return pass_words(m, PART_TEXT, headed ? ahead.at + strlen("<|") : header.start);
}

/* Words */

enum mark {
    MARK_NONE,
    MARK_CLOSE,  /* of reasoning, or of a message */
    MARK_HEADER, /* with no close before it */
    MARK_CALL,
    MARK_BROKEN_CALL_END,
    MARK_REASONING,
    MARK_STRAY,
    MARK_ANSWER_END,
};

static enum mark mark_in_text(struct move *m)
{
    struct scanner *s = &m->s;
    if (m->format->strays[0] && scan_sees(s, m->format->thinking->open))
        return MARK_REASONING;
    if (scan_sees_any(s, m->format->strays))
        return MARK_STRAY;
    return m->parser->reasoned && scan_sees(s, m->format->answer_close) ? MARK_ANSWER_END : MARK_NONE;
}

static enum mark mark_seen(struct move *m, enum part_kind kind)
{
    struct scanner *s = &m->s;
    if ((kind == PART_REASONING || m->format->header_close) && scan_sees(s, thinking_of(m)->close))
        return MARK_CLOSE;
    if (m->format->header_close)
        return scan_sees(s, HEADER_START) || scan_sees(s, CHANNEL) ? MARK_HEADER : MARK_NONE;
    if (m->parser->in_broken_call)
        return scan_sees_any(s, s->closers) ? MARK_BROKEN_CALL_END : MARK_NONE;
    if (m->parser->tools && !quoting_in_indent(&m->parser->quoting) && call_starts(s, m->format))
        return MARK_CALL;
    return kind == PART_TEXT ? mark_in_text(m) : MARK_NONE;
}

/* A backtick that nothing closes quotes nothing, so a mark after one waits for the next or for the end. */
static bool is_quoted(struct move *m)
{
    struct quoting *quoting = &m->parser->quoting;
    enum quoted quoted = quoting_in_code(quoting, *m->s.at);
    if (quoted == QUOTED_IF_CLOSED && !m->cut && !memchr(m->s.at, '`', (size_t)(m->s.end - m->s.at))) {
        if (m->s.whole)
            *quoting = (struct quoting){.line_has_words = true};
        else
            m->s.state = SCAN_SHORT;
        return false;
    }
    return quoted != QUOTED_NO;
}

/* Passes words up to the next mark that is not quoted. The close of reasoning counts even if it is. */
static enum mark find_mark(struct move *m, enum part_kind kind)
{
    struct scanner *s = &m->s;
    struct parser *parser = m->parser;
    for (; s->at < s->end; s->at++) {
        enum mark mark = mark_seen(m, kind);
        bool quoted = mark && !(mark == MARK_CLOSE && kind == PART_REASONING) && is_quoted(m);
        if (s->state || (mark && !quoted))
            return s->state ? MARK_NONE : mark;
        if (!parser->in_broken_call)
            quoting_add(&parser->quoting, *s->at);
        parser->quoting.holds_markup |= quoted;
    }
    s->state = SCAN_SHORT;
    return MARK_NONE;
}

/* Passes calls with no effect, and says whether one of them names a tool. */
static bool skip_calls(struct scanner *s, const struct tool_format *format)
{
    struct json_writer unused = {0};
    enum call_place place = CALL_MARKED;
    bool declared = false;
    do {
        struct scanner call = *s;
        call.out = &unused;
        call_read(&call, format, place);
        s->at = call.at;
        s->state = call.state;
        declared |= call.tool != NULL;
    } while (!s->state && call_pass_end(s, format, &place));
    free(unused.text.items);
    return declared;
}

/* Models weigh calls in their reasoning, and they also forget to close it before a call that they mean. So
 * calls there count only if the model ends its reply with them. */
static bool weigh_calls(struct move *m)
{
    struct parser *parser = m->parser;
    parser->close_search = MAX(parser->close_search, offset_of(m, m->s.at));
    if (stops_search(&thinking_of(m)->close, 1, &parser->input, &parser->close_search))
        return pass_words(m, PART_REASONING, kv_slot_of(m, parser->close_search));
    if (m->cut)
        return pass_words(m, PART_REASONING, m->s.end);
    struct scanner ahead = m->s;
    ahead.end = ahead.whole ? ahead.end : kv_slot_of(m, parser->close_search);
    bool declared = skip_calls(&ahead, m->format);
    const char *end = ahead.at;
    scan_space(&ahead);
    if (scan_looked(&m->s, &ahead, declared && scan_ended(&ahead)))
        return parts_end_words(parser, PART_REASONING, m->error) && go_to(m, PARSE_TEXT) &&
               begin_call(m, CALL_MARKED);
    return m->s.state || pass_words(m, PART_REASONING, end);
}

static bool take_mark(struct move *m, enum part_kind kind, enum mark mark)
{
    struct parser *parser = m->parser;
    switch (mark) {
    case MARK_NONE: return true;
    case MARK_CALL: return kind == PART_REASONING ? weigh_calls(m) : begin_call(m, CALL_MARKED);
    case MARK_BROKEN_CALL_END: parser->in_broken_call = false; return true;
    case MARK_STRAY: return scan_accept_any(&m->s, m->format->strays);
    case MARK_ANSWER_END:
        scan_accept(&m->s, m->format->answer_close);
        return parts_end_words(parser, kind, m->error) && go_to(m, PARSE_TEXT);
    case MARK_REASONING:
        scan_accept(&m->s, m->format->thinking->open);
        return parts_end_text(parser, m->error) && begin_reasoning(m, m->format->thinking);
    default:
        scan_accept(&m->s, thinking_of(m)->close);
        bool ok = parts_end_words(parser, kind, m->error);
        parts_close(parser, PART_DONE);
        return ok && end_reasoning(m);
    }
}

/* A model may open the reasoning that its prompt has opened already. */
static bool pass_second_open(struct move *m)
{
    struct scanner ahead = m->s;
    scan_space(&ahead);
    bool opens = scan_looked(&m->s, &ahead, scan_accept(&ahead, thinking_of(m)->open));
    m->s.at = opens ? ahead.at : m->s.at;
    return opens;
}

static bool parse_words(struct move *m, enum part_kind kind)
{
    if (kind == PART_REASONING && m->parser->after_markup && (pass_second_open(m) || m->s.state))
        return true;
    const char *start = m->s.at;
    enum mark mark = find_mark(m, kind);
    return parts_add(m->parser, kind, (struct text_span){start, m->s.at}, m->error) &&
           (m->parser->stopped || take_mark(m, kind, mark));
}

/* Calls */

/* `to` starts with the same bytes as `from` would, if that had `skipped` more before it. */
static bool catch_up(struct string *to, struct string from, size_t skipped, sl_error *error)
{
    size_t known = to->count - skipped;
    return from.count <= known || string_append(to, from.items + known, from.count - known, error);
}

/* A last brace may be the object's own, which stays open to withdraw_arguments until the call is done. */
static struct string without_last_brace(struct string arguments)
{
    arguments.count -= text_ends_with(arguments.items, arguments.count, "}");
    return arguments;
}

static bool show_call(struct move *m, const struct scanner *call, struct string arguments,
                      enum part_state state)
{
    struct parser *parser = m->parser;
    const char *name = json_string(call->tool, "name");
    struct part *part =
        parts_end_words(parser, PART_TEXT, m->error) ? parts_open(parser, PART_CALL, m->error) : NULL;
    if (!part || !catch_up(&part->text, arguments, 0, m->error) ||
        (!part->name.count && !string_append(&part->name, name, strlen(name), m->error)))
        return false;
    part->state = state;
    parser->calls += state == PART_DONE;
    parser->satisfied = state == PART_DONE && parser->one_call;
    return true;
}

/* The reader is shown what the model wrote, so that the turn is not an empty success. Of a header it gets
 * only the recipient, since templates refuse a history whose text has more. */
static bool show_as_text(struct move *m, const char *end)
{
    const struct pending_call *call = &m->parser->call;
    struct text_span to = {kv_slot_of(m, call->recipient), kv_slot_of(m, call->recipient_end)};
    static const char space[] = " ";
    m->parser->state = PARSE_TEXT;
    if (call->place == CALL_ADDRESSED &&
        !(parts_add(m->parser, PART_TEXT, (struct text_span){to.start - strlen("to="), to.end}, m->error) &&
          parts_hold(m->parser, PART_TEXT, (struct text_span){space, space + 1}, true, m->error)))
        return false;
    return pass_words(m, PART_TEXT, end);
}

/* A call that the client began may end within its words, and a strict tool's must be checked first. */
static bool streams(const struct move *m, const struct scanner *call)
{
    const struct parser *parser = m->parser;
    return call->tool && parser->call.arguments.count >= STREAMED_ARGUMENTS &&
           !(parser->continues && parser->call.start < parser->dictated) && !tool_is_strict(call->tool);
}

static bool give_up_call(struct move *m, const struct scanner *call)
{
    struct parser *parser = m->parser;
    struct string *arguments = &parser->call.arguments;
    if (streams(m, call)) {
        *arguments = without_last_brace(*arguments);
        parser->warning = "a tool call was malformed after it had begun to stream, so its arguments are null";
        if (!withdraw_arguments(arguments, m->error) || !show_call(m, call, *arguments, PART_DONE))
            return false;
    }
    /* Words that came to nothing before any argument were no call, so they are read like other text. */
    if (parser->call.place == CALL_UNMARKED && arguments->count <= strlen("{")) {
        parser->state = PARSE_TEXT;
        return true;
    }
    parser->in_broken_call = arguments->count > strlen("{");
    for (const char *at = m->s.at; !parser->in_broken_call && at < call->at; at++)
        quoting_add(&parser->quoting, *at);
    return show_as_text(m, call->at);
}

static bool end_call(struct move *m, const struct scanner *call)
{
    struct parser *parser = m->parser;
    parser->call.refused = !call->tool || !tool_admits(call->tool, &parser->call.arguments);
    if (parser->call.refused)
        parser->warning = call->tool
                              ? "the model's call breaks a strict tool's schema, so it is shown as text"
                              : "the model called a tool that was not declared, so that is shown as text";
    bool is_clients = parser->continues && offset_of(m, call->at) <= parser->dictated;
    bool ok = parser->call.refused ? show_as_text(m, call->at)
                                   : is_clients || show_call(m, call, parser->call.arguments, PART_DONE);
    m->s.at = call->at;
    parser->state = PARSE_AFTER_CALL;
    return ok;
}

static bool pause_call(struct move *m, const struct scanner *call)
{
    const struct pending_call *pending = &m->parser->call;
    struct string arguments = without_last_brace(pending->arguments);
    m->s.state = SCAN_SHORT;
    m->s.jumped = call->jumped;
    if (!m->cut)
        return !streams(m, call) || show_call(m, call, arguments, PART_OPEN);
    if (call->tool && (arguments.count || pending->place != CALL_UNMARKED))
        return show_call(m, call, arguments, PART_CUT);
    return show_as_text(m, m->s.end);
}

static bool parse_call(struct move *m)
{
    struct pending_call *pending = &m->parser->call;
    struct json_writer written = {0};
    struct scanner call = m->s;
    call.whole &= !m->cut;
    call.out = &written;
    call.bookmarks = &pending->bookmarks;
    if (pending->place == CALL_ADDRESSED)
        call_name(&call, (struct text_span){kv_slot_of(m, pending->recipient),
                                            kv_slot_of(m, pending->recipient_end)});
    call_read(&call, m->format, pending->place);
    bool ok = (!written.failed || FAIL_MEMORY(m->error)) &&
              catch_up(&pending->arguments, written.text, call.skipped, m->error);
    free(written.text.items);
    return ok && (call.state == SCAN_SHORT ? pause_call
                  : call.state == SCAN_BAD ? give_up_call
                                           : end_call)(m, &call);
}

static bool parse_after_call(struct move *m)
{
    struct scanner ahead = m->s;
    enum call_place place;
    bool another = call_pass_end(&ahead, m->format, &place);
    m->s.state = ahead.state;
    if (m->s.state)
        return true;
    bool ok = true;
    if (m->parser->call.refused) {
        m->parser->state = PARSE_TEXT;
        ok = pass_words(m, PART_TEXT, ahead.at);
    } else {
        m->s.at = ahead.at;
        go_to(m, m->format->header_close ? PARSE_HEADER : PARSE_TEXT);
    }
    return ok && (!another || begin_call(m, place));
}

/* The whole */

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

static bool advance(struct parser *parser, bool whole, bool cut, sl_error *error)
{
    const char *text = parser->input.items;
    unsigned searches = SEARCH_LIMIT;
    struct move m = {parser,
                     parser->format,
                     {text + parser->at, text + parser->input.count, whole,
                      .closers = parser->format->closers, .tools = parser->tools, .searches = &searches,
                      .origin = text},
                     cut,
                     error};
    bool ok = true;
    while (ok && !m.s.state && !parser->satisfied && !parser->stopped)
        ok = make_move(&m);
    parser->at = offset_of(&m, m.s.at);
    size_t read = saturating_sub(parser->input.count - parser->at, m.s.jumped);
    parser->due = parser->input.count + (read > CHEAP_MOVE ? read / RETRY_SHARE : 0);
    return ok;
}

bool parser_add(struct parser *parser, const char *bytes, size_t length, sl_error *error)
{
    if (!parser->format)
        return parts_hold(parser, PART_TEXT, (struct text_span){bytes, bytes + length}, true, error);
    return string_append(&parser->input, bytes, length, error) &&
           (parser->input.count < parser->due || advance(parser, false, false, error));
}

/* A model that ends in its reasoning has usually answered there. It was streamed as reasoning, so the only
 * way not to leave the answer empty is to repeat it. */
static bool answer_with_reasoning(struct parser *parser, sl_error *error)
{
    const struct part *reasoning = parts_growing(parser, PART_REASONING);
    if (!reasoning)
        return true;
    for (size_t i = 0; i < parser->parts.count; i++)
        if (parser->parts.items[i].kind != PART_REASONING)
            return true;
    parser->warning = "the model never closed its reasoning, so that is also its answer";
    return parts_hold(parser, PART_TEXT, string_span(&reasoning->text), true, error);
}

bool parser_finish(struct parser *parser, bool cut, sl_error *error)
{
    /* The first run catches up with input that was not yet due, so that the last does not depend on the
     * pieces. */
    bool ok = !parser->format || (string_append(&parser->input, "", 0, error) &&
                                  advance(parser, false, false, error) && advance(parser, true, cut, error));
    if (ok && parser->state == PARSE_REASONING)
        ok = parts_end_words(parser, PART_REASONING, error) && (cut || answer_with_reasoning(parser, error));
    ok = ok && parts_end_text(parser, error);
    parts_close(parser, PART_DONE);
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
    free(parser->call.arguments.items);
}
