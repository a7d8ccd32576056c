#include "server/admin/page.h"

#include "base/path.h"
#include "server/server.h"

#include <string.h>

static const char *type_of(const char *name)
{
    return path_ends_with(name, ".html")  ? "text/html; charset=utf-8"
           : path_ends_with(name, ".css") ? "text/css; charset=utf-8"
           : path_ends_with(name, ".js")  ? "text/javascript; charset=utf-8"
                                          : "image/svg+xml";
}

bool route_page(struct http_request *request)
{
    const char *name = request->path[1] ? request->path + strlen("/web/") : "index.html";
    for (const struct page_file *file = page_files; file->name; file++)
        if (strcmp(file->name, name) == 0) {
            request->content_type = type_of(name);
            request->fixed_reply = file->text;
            return true;
        }
    return REFUSE(&request->fault, HTTP_NOT_FOUND, "the page has no file '%.100s'; the page is at /", name);
}
