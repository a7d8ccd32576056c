/* The ways in which models mark their reasoning and write their tool calls. */
#pragma once

#include "chat/conversation.h"
#include "chat/scanner.h"

struct syntax {
    const char *name;
    const char *sign; /* that its templates contain */
    const char *think_open, *think_close;

    /* Around a call or a list of them. Either may be NULL. */
    const char *open, *close;
    /* The start of a call itself, for models that may leave out `open`: anywhere, or as the whole reply. */
    const char *bare, *bare_reply;
    /* If set, a reply is messages that end with `think_close`, each after a header that ends with this. */
    const char *header_close;

    void (*read)(struct scanner *s);
    /* For templates that leave calls out of the history; NULL where none does. */
    void (*write)(struct json_writer *text, const struct call *calls, size_t count);
    /* The words before and after a tool's name that make the model call it. */
    const char *before_name, *after_name;

    const char *markup, *enders; /* see struct generation */
    size_t id_length;            /* that the template insists on, in letters and digits; or 0 */
    bool numbers_ids;            /* the history names its calls functions.NAME:INDEX */
};

extern const struct syntax syntax_hermes;

/* NULL if the template's is none that we know. */
const struct syntax *syntax_find(const char *source);

/* A past call's arguments as a new object. Those that are not one are kept as text under "arguments", since
 * refusing them would break every later turn. NULL when memory runs out. */
json_object *call_arguments(const struct call *call);
