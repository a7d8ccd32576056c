/* A line of options, which is also what the syntax is found by, then a model's reply. */
#include "fuzz.h"

#include "base/arith.h"
#include "chat/parser.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static const char tools_text[] =
    "[{'function': {'name': 'f', 'parameters': {'$defs': {'d': {'anyOf': [{'$ref': '#/$defs/d'}, {'const': "
    "1}]}}, 'properties': {'s': {'type': 'string'}, 'o': {'type': ['string', 'null']}, 'n': {'type': "
    "'integer'}, 'e': {'enum': ['a', 1]}, 'r': {'$ref': '#/$defs/d'}}}}}]";

static bool same_text(struct string a, struct string b)
{
    return a.count == b.count && (!a.count || memcmp(a.items, b.items, a.count) == 0);
}

/* Pieces have up to `longest` bytes. Takes a parser that has had no input. */
static struct parser parse(struct parser parser, struct json_span reply, size_t longest, bool cut)
{
    sl_error error;
    for (uint64_t hash = span_length(reply); reply.start < reply.end;) {
        hash = XXH3_64bits(&hash, sizeof hash);
        size_t length = MIN(1 + hash % longest, span_length(reply));
        REQUIRE(parser_add(&parser, reply.start, length, &error));
        reply.start += length;
    }
    REQUIRE(parser_finish(&parser, cut, &error));
    return parser;
}

static void check_same(struct parser pieces, const struct parser *whole)
{
    REQUIRE(pieces.parts.count == whole->parts.count && pieces.calls == whole->calls);
    for (size_t i = 0; i < whole->parts.count; i++) {
        const struct part *a = &pieces.parts.items[i], *b = &whole->parts.items[i];
        REQUIRE(a->kind == b->kind && a->state == b->state);
        REQUIRE(same_text(a->name, b->name) && same_text(a->text, b->text));
    }
    parser_free(&pieces);
}

static void check_part(const struct part *part)
{
    REQUIRE(part->state != PART_OPEN);
    if (part->kind != PART_CALL || part->state != PART_DONE)
        return;
    json_tokener *judge = json_tokener_new_ex(2 * SCAN_DEPTH_LIMIT);
    REQUIRE(judge);
    json_tokener_set_flags(judge, JSON_TOKENER_STRICT);
    json_object *arguments = json_tokener_parse_ex(judge, part->text.items, (int)part->text.count);
    REQUIRE(json_object_is_type(arguments, json_type_object) && part->name.count);
    json_object_put(arguments);
    json_tokener_free(judge);
}

bool fuzz_reply(struct json_span input)
{
    static json_object *tools;
    if (!tools)
        tools = json_tokener_parse(tools_text);
    struct json_span line = take_until(&input, '\n');
    char *options = strndup(line.start, span_length(line));
    REQUIRE(options && tools);
    struct parser start = {syntax_find(options), strstr(options, "toolless") ? NULL : tools,
                           strstr(options, "once") != NULL,
                           .state = strstr(options, "thinking") ? PARSE_REASONING : PARSE_START};
    bool cut = strstr(options, "cut") != NULL;
    free(options);

    struct parser whole = parse(start, input, SIZE_MAX, cut);
    for (size_t i = 0; i < whole.parts.count; i++)
        check_part(&whole.parts.items[i]);
    check_same(parse(start, input, 1, cut), &whole);
    check_same(parse(start, input, 24, cut), &whole);
    bool called = whole.calls > 0;
    parser_free(&whole);
    return called;
}
