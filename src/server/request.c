/* A request's body, and the memory that it may take. */
#include "server/server.h"

#include "base/json_scan.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

/* What json-c takes for each of these, and for each byte: the string, and the parser's growing copy of it. */
enum { OBJECT_BYTES = 900, ARRAY_BYTES = 400, VALUE_BYTES = 100, TEXT_COPIES = 3 };

bool request_hold(struct request *request, uint64_t bytes)
{
    sl_server *server = request->server;
    uint64_t room = server->host.request_bytes;
    if (request->held + bytes > room)
        return REFUSE(&request->fault, HTTP_TOO_LARGE,
                      "the request needs more than the %s of the budget that requests share; send less, or "
                      "raise the budget",
                      size_text(room).text);
    if (atomic_fetch_add(&server->held, bytes) + bytes > room) {
        server->held -= bytes;
        return REFUSE(&request->fault, HTTP_BUSY,
                      "other requests hold the memory that this one needs; try again later");
    }
    request->held += bytes;
    return true;
}

void request_let_go(struct request *request, uint64_t bytes)
{
    request->server->held -= bytes;
    request->held -= bytes;
}

bool request_abandoned(const struct request *request)
{
    return poll(&(struct pollfd){request->socket, .events = POLLRDHUP}, 1, 0) > 0;
}

/* Copies one character of a string. Escapes past ASCII are decoded here, since json-c 0.16 gets some wrong.
 */
static bool copy_character(struct json_span *rest, char **to)
{
    struct json_span after = *rest;
    int32_t code_point = 0;
    bool escaped = json_scan_escape(&after, &code_point);
    if (escaped && code_point >= 0x80) {
        *to += utf8proc_encode_char(code_point, (uint8_t *)*to);
        *rest = after;
        return true;
    }
    ptrdiff_t size =
        escaped ? after.start - rest->start
                : utf8proc_iterate((const uint8_t *)rest->start, rest->end - rest->start, &code_point);
    if (size <= 0)
        return false;
    memmove(*to, rest->start, (size_t)size);
    *to += size;
    rest->start += size;
    return true;
}

/* Returns what its containers and values will take. */
static bool survey(struct string *body, uint64_t *bytes, sl_error *error)
{
    char *to = body->items;
    bool quoted = false;
    for (struct json_span rest = {body->items, body->items + body->count}; rest.start < rest.end;) {
        char c = *rest.start;
        quoted ^= c == '"';
        if (!quoted)
            *bytes += c == '{'               ? OBJECT_BYTES
                      : c == '['             ? ARRAY_BYTES
                      : c == ',' || c == ':' ? VALUE_BYTES
                                             : 0;
        if (!copy_character(&rest, &to))
            return FAIL(error, SL_ERROR_ARGUMENT, "the request is not UTF-8 at byte %zu; send it as that",
                        (size_t)(rest.start - body->items));
    }
    body->count = (size_t)(to - body->items);
    return true;
}

bool request_parse(struct request *request)
{
    struct string *body = &request->body;
    uint64_t uploaded = request->held, structure = 0;
    if (!body->count)
        return true;
    if (!survey(body, &structure, &request->fault.error) ||
        !request_hold(request, structure + TEXT_COPIES * body->count))
        return false;
    request->json = json_parse_object(body->items, body->count, "the request", &request->fault.error);
    request_let_go(request, uploaded + (TEXT_COPIES - 1) * body->count);
    free(body->items);
    *body = (struct string){0};
    return request->json != NULL;
}
