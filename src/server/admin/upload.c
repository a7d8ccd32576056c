/* A file's bytes as text, so that the page reads files as the command line does. */
#include "server/server.h"
#include "sluice_text.h"

#include <stdlib.h>
#include <string.h>

/* For each byte: the text, and that again as JSON while it grows. */
enum { DECODING_WORK = 16 };

/* The library's remedy is a flag, which a request lacks. */
static bool refuse(sl_error *error)
{
    sl_error cause = *error;
    if (cause.status != SL_ERROR_ARGUMENT)
        return false;
    return FAIL(error, cause.status,
                "%.*s; name its encoding, or first extract the text of a PDF or other binary file",
                (int)strcspn(cause.message, ";"), cause.message);
}

bool route_decode(struct http_request *request)
{
    const struct string *body = &request->body;
    sl_error *error = &request->fault.error;
    if (!request_hold(request, DECODING_WORK * body->count))
        return false;
    size_t length;
    char *text = sl_text_decode_as(body->items, body->count, request->encoding, "the file", &length, error);
    if (!text)
        return refuse(error);
    json_print(&request->reply, "{'text':%.*s,'notice':null}", (int)length, text);
    free(text);
    return true;
}
