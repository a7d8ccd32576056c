#include "replies.h"

#include "support.h"

#include "base/arith.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct client {
    struct string seen;
    size_t part, part_seen;
    bool part_open;
    size_t calls;
};

static void require(bool holds, const char *what, const struct parser *parser)
{
    if (holds)
        return;
    fprintf(stderr, "%s, in %s: %.*s\n", what, parser->format ? parser->format->name : "plain text",
            JSON_TEXT(parser->input));
    abort();
}

static void see(struct client *request, const struct parser *parser, const char *bytes, size_t length)
{
    require(string_append(&request->seen, bytes, length, &(sl_error){0}), "out of memory", parser);
}

static bool is_object(const struct string *text)
{
    json_tokener *judge = json_tokener_new_ex(2 * SCAN_DEPTH_LIMIT);
    json_tokener_set_flags(judge, JSON_TOKENER_STRICT);
    json_object *value = json_tokener_parse_ex(judge, text->items, (int)text->count);
    bool whole =
        json_object_is_type(value, json_type_object) && json_tokener_get_parse_end(judge) == text->count;
    json_object_put(value);
    json_tokener_free(judge);
    return whole;
}

/* As a server does after each piece. */
static void read_news(struct client *request, const struct parser *parser)
{
    for (; request->part < parser->parts.count; request->part++) {
        const struct part *part = &parser->parts.items[request->part];
        if (!request->part_open) {
            const char *label = part->kind == PART_CALL   ? part->name.items
                                : part->kind == PART_TEXT ? "T:"
                                                          : "R:";
            require(part->kind != PART_CALL || tools_find(parser->tools, label), "an undeclared tool",
                    parser);
            see(request, parser, "|", request->part > 0);
            see(request, parser, label, strlen(label));
        }
        require(part->text.count >= request->part_seen, "a part shrank", parser);
        if (part->text.count > request->part_seen)
            see(request, parser, part->text.items + request->part_seen,
                part->text.count - request->part_seen);
        request->part_open = part->state == PART_OPEN;
        request->part_seen = request->part_open ? part->text.count : 0;
        if (request->part_open)
            return;
        if (part->state == PART_CUT)
            see(request, parser, " cut", strlen(" cut"));
        if (part->kind == PART_CALL && part->state == PART_DONE) {
            require(is_object(&part->text), "arguments that are no object", parser);
            request->calls++;
        }
    }
}

struct string reply_stream(const struct parser *start, struct text_span reply, struct pieces pieces, bool cut)
{
    sl_error error;
    struct client request = {0};
    struct parser parser = *start;
    parser.input = (struct string){0};
    bool ok = string_append(&parser.input, start->input.items, start->input.count, &error);
    uint64_t seed = span_length(reply);
    for (size_t size = pieces.first; ok && reply.start < reply.end;
         size = 1 + random_next(&seed) % pieces.longest) {
        size = MIN(size, span_length(reply));
        ok = parser_add(&parser, reply.start, size, &error);
        reply.start += size;
        read_news(&request, &parser);
    }
    require(ok && parser_finish(&parser, cut, &error), "a failure", &parser);
    read_news(&request, &parser);
    require(!request.part_open && request.calls == parser.calls, "an open part or a miscount", &parser);
    for (size_t i = 0; i < parser.parts.count; i++)
        require(parser.parts.items[i].state == PART_DONE || (cut && i + 1 == parser.parts.count),
                "a call that the whole reply lacks", &parser);
    see(&request, &parser, "|stopped", parser.stopped ? strlen("|stopped") : 0);
    parser_free(&parser);
    return request.seen;
}
