/* A file's bytes as text, so that the page reads files as the command line does. */
#include "server/server.h"
#include "sluice_text.h"

#include <stdio.h>
#include <stdlib.h>

/* For each byte: the text, and that again as JSON while it grows. */
enum { DECODING_WORK = 16 };

static void on_notice(void *context, const char *line)
{
    snprintf(context, sizeof(sl_error), "%s", line);
}

bool route_decode(struct request *request)
{
    const struct string *body = &request->body;
    char notice[sizeof(sl_error)] = "";
    sl_observer observer = {sizeof observer, notice, .notice = on_notice};
    size_t length = 0;
    char *text = request_hold(request, DECODING_WORK * body->count)
                     ? sl_text_decode(body->count ? body->items : "", body->count, "the file", &length,
                                      &observer, &request->fault.error)
                     : NULL;
    if (!text)
        return false;
    json_print(&request->reply, "{'text':%.*s,'notice':%s}", (int)length, text,
               json_nullable(*notice ? notice : NULL));
    free(text);
    return true;
}
