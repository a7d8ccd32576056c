/* A request's body, and the memory that it may take. */
#include "server/response.h"

#include "base/arith.h"
#include "base/json/escapes.h"
#include "base/json/size.h"
#include "base/os/os.h"

#include <stdlib.h>

/* What json-c takes for each byte: the string, and the parser's growing copy of it. */
enum { TEXT_COPIES = 3 };

/* This much of a reply goes straight to the socket, and each connection has its own part of the budget. */
enum { SHORT_REPLY_BYTES = 8 * KIB };

bool request_hold(struct http_request *request, uint64_t bytes)
{
    return share_hold(&request->server->host.share, &request->held, bytes, &request->fault);
}

void request_let_go(struct http_request *request, uint64_t bytes)
{
    share_let_go(&request->server->host.share, &request->held, bytes);
}

bool request_abandoned(const struct http_request *request)
{
    return os_peer_has_left(request->socket);
}

bool request_parse(struct http_request *request)
{
    struct string *body = &request->body;
    uint64_t uploaded = request->held;
    if (!body->count)
        return true;
    if (!json_decode_wide_escapes(body, "the request", &request->fault.error) ||
        !request_hold(request, json_tree_bytes(body) + TEXT_COPIES * body->count))
        return false;
    request->json = json_parse_object(body->items, body->count, "the request", &request->fault.error);
    request_let_go(request, uploaded + (TEXT_COPIES - 1) * body->count);
    free(body->items);
    *body = (struct string){0};
    return request->json != NULL;
}

void request_drop_body(struct http_request *request)
{
    free(request->body.items);
    request->body = (struct string){0};
    request_let_go(request, request->held);
}

void request_settle(struct http_request *request)
{
    if (request->settled)
        return;
    request->settled = true;
    if (request->exchange)
        exchange_settle(request->exchange);
    json_object_put(request->json);
    free(request->body.items);
    uint64_t kept = saturating_sub(request->reply.text.capacity, SHORT_REPLY_BYTES);
    request_let_go(request, saturating_sub(request->held, kept));
}

void request_free(struct http_request *request)
{
    request_settle(request);
    free(request->reply.text.items);
    request_let_go(request, request->held);
    exchange_free(request->exchange);
}
