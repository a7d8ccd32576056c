#include "chat/reply/withdrawal.h"

#include "chat/reply/partial_json.h"

#include <stdlib.h>
#include <string.h>

struct unfinished {
    char closers[SCAN_DEPTH_LIMIT + 2]; /* of the containers that are open */
    size_t depth;
    bool in_string;
    enum { AFTER_OPENING, AFTER_COMMA, AFTER_KEY, AFTER_COLON, AFTER_VALUE } place;
    struct json_writer nulls; /* a member for each argument */
};

static bool in_object(const struct unfinished *u)
{
    return u->depth && u->closers[u->depth - 1] == '}';
}

/* Takes and returns the place of a quote; or returns the end of the text, if the string has none. */
static const char *pass_string(struct unfinished *u, const char *start, const char *end)
{
    const char *at = start + 1;
    while (at < end && *at != '"')
        at += *at == '\\' ? 2 : 1;
    u->in_string = at == end;
    u->place = in_object(u) && u->place <= AFTER_COMMA ? AFTER_KEY : AFTER_VALUE;
    if (u->place == AFTER_KEY && u->depth == 1) {
        json_print(&u->nulls, ", ");
        json_raw(&u->nulls, start, (size_t)(at - start));
        json_print(&u->nulls, "': null");
    }
    return at;
}

static void pass_character(struct unfinished *u, char character)
{
    if (character == '{' || character == '[') {
        u->closers[u->depth++] = character == '{' ? '}' : ']';
        u->place = AFTER_OPENING;
    } else if (character != ' ') {
        u->depth -= character == '}' || character == ']';
        u->place = character == ',' ? AFTER_COMMA : character == ':' ? AFTER_COLON : AFTER_VALUE;
    }
}

bool withdraw_arguments(struct string *arguments, sl_error *error)
{
    struct unfinished u = {0};
    for (const char *at = arguments->items, *end = at + arguments->count; at < end; at += !u.in_string)
        if (*at == '"')
            at = pass_string(&u, at, end);
        else
            pass_character(&u, *at);

    struct json_writer out = {.text = *arguments};
    if (u.in_string)
        json_print(&out, "'");
    if (u.place == AFTER_COMMA && in_object(&u))
        json_print(&out, "'': null");
    else if (u.place == AFTER_KEY)
        json_print(&out, ": null");
    else if (u.place == AFTER_COMMA || u.place == AFTER_COLON)
        json_print(&out, "null");
    while (u.depth > 1)
        json_raw(&out, &u.closers[--u.depth], 1);
    json_raw(&out, u.nulls.text.items, u.nulls.text.count);
    json_print(&out, ", 'error': 'the call was malformed, so its arguments were dropped'}");
    *arguments = out.text;
    free(u.nulls.text.items);
    return !(out.failed || u.nulls.failed) || FAIL_MEMORY(error);
}
