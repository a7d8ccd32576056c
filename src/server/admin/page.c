/* The routes of the web page: its own files, and the decoding of files that its user chooses. */
#include "server/admin/page.h"

#include "base/file.h"
#include "server/server.h"
#include "sluice_text.h"

#include <stdlib.h>

static const char *type_of(const char *name)
{
    if (path_ends_with(name, ".html"))
        return "text/html; charset=utf-8";
    if (path_ends_with(name, ".css"))
        return "text/css; charset=utf-8";
    return path_ends_with(name, ".js") ? "text/javascript; charset=utf-8" : "image/svg+xml";
}

bool route_page(struct http_request *http)
{
    const char *name = http->path[1] ? http->path + strlen("/web/") : "index.html";
    for (const struct page_file *file = page_files; file->name; file++)
        if (strcmp(file->name, name) == 0) {
            http->content_type = type_of(name);
            http->fixed_reply = file->text;
            return true;
        }
    return REFUSE(&http->failure, HTTP_NOT_FOUND, "the page has no file '%.100s'; the page is at /", name);
}

/* Bytes for each byte of a file: its text, and that again as JSON while it grows. */
enum { DECODING_COPIES = 16 };

/* Replaces the library's remedy, which names a flag that a request lacks. */
static bool refuse(sl_error *error)
{
    sl_error cause = *error;
    if (cause.status != SL_ERROR_ARGUMENT)
        return false;
    return FAIL(error, cause.status,
                "%.*s; name its encoding, or first extract the text of a PDF or other binary file",
                (int)strcspn(cause.message, ";"), cause.message);
}

bool route_decode(struct http_request *http)
{
    const struct string *body = &http->body;
    sl_error *error = &http->failure.error;
    if (!http_request_hold(http, DECODING_COPIES * body->count))
        return false;
    size_t length;
    char *text = sl_text_decode_as(body->items, body->count, http->encoding, "the file", &length, error);
    if (!text)
        return refuse(error);
    json_print(&http->reply, "{'text':%.*s,'notice':null}", (int)length, text);
    free(text);
    return true;
}
