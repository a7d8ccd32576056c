#include "replies.h"

#include "support.h"

#include "base/arith.h"
#include "base/array.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct stream_client {
    struct string seen;
    size_t part, part_seen;
    bool part_open;
    size_t calls;
};

static void require(bool holds, const char *what, const struct reply_parser *parser)
{
    if (holds)
        return;
    fprintf(stderr, "%s, in %s: %.*s\n", what, parser->format ? parser->format->name : "plain text",
            JSON_TEXT(parser->input));
    abort();
}

static void see(struct stream_client *client, const struct reply_parser *parser, const char *bytes,
                size_t length)
{
    require(string_append(&client->seen, bytes, length, &(sl_error){0}), "out of memory", parser);
}

static bool is_object(const struct string *text)
{
    json_tokener *tokener = json_tokener_new_ex(2 * PARTIAL_DEPTH_LIMIT);
    json_tokener_set_flags(tokener, JSON_TOKENER_STRICT);
    json_object *value = json_tokener_parse_ex(tokener, text->items, (int)text->count);
    bool whole =
        json_object_is_type(value, json_type_object) && json_tokener_get_parse_end(tokener) == text->count;
    json_object_put(value);
    json_tokener_free(tokener);
    return whole;
}

/* Reads what the parser has added, as the server does after each piece. */
static void read_new_output(struct stream_client *client, const struct reply_parser *parser)
{
    for (; client->part < parser->parts.count; client->part++) {
        const struct reply_part *part = &parser->parts.items[client->part];
        if (!client->part_open) {
            const char *const labels[] = {
                [PART_REASONING] = "R:", [PART_TEXT] = "T:", [PART_CALL] = part->name.items};
            const char *label = labels[part->kind];
            require(part->kind != PART_CALL || tools_find(parser->tools, span_of(label)),
                    "an undeclared tool", parser);
            see(client, parser, "|", client->part > 0);
            see(client, parser, label, strlen(label));
        }
        require(part->text.count >= client->part_seen, "a part shrank", parser);
        if (part->text.count > client->part_seen)
            see(client, parser, part->text.items + client->part_seen, part->text.count - client->part_seen);
        client->part_open = part->state == PART_OPEN;
        client->part_seen = client->part_open ? part->text.count : 0;
        if (client->part_open)
            return;
        if (part->state == PART_CUT)
            see(client, parser, " cut", strlen(" cut"));
        if (part->kind == PART_CALL && part->state == PART_DONE) {
            require(is_object(&part->text), "arguments that are no object", parser);
            client->calls++;
        }
    }
}

struct string reply_stream(const struct reply_parser *start, struct text_span reply, struct pieces pieces,
                           bool cut)
{
    sl_error error;
    struct stream_client client = {0};
    struct reply_parser parser = *start;
    parser.input = (struct string){0};
    bool ok = string_append(&parser.input, start->input.items, start->input.count, &error);
    uint64_t seed = span_length(reply);
    for (size_t size = pieces.first; ok && reply.start < reply.end;
         size = 1 + random_next(&seed) % pieces.longest) {
        size = MIN(size, span_length(reply));
        ok = parser_add(&parser, reply.start, size, &error);
        reply.start += size;
        read_new_output(&client, &parser);
    }
    require(ok && parser_finish(&parser, cut, &error), "a failure", &parser);
    read_new_output(&client, &parser);
    require(!client.part_open && client.calls == parser.calls, "an open part or a miscount", &parser);
    for (size_t i = 0; i < parser.parts.count; i++)
        require(parser.parts.items[i].state == PART_DONE || (cut && i + 1 == parser.parts.count),
                "a call that the whole reply lacks", &parser);
    see(&client, &parser, "|stopped", parser.stopped ? strlen("|stopped") : 0);
    parser_free(&parser);
    return client.seen;
}
