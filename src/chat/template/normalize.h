/* Rewrites a conversation so that a given template renders all of it, and makes the template's variables.
 * Each message keeps its place, so that the prompt of a longer conversation starts with that of a shorter one
 * and the prefix cache can be used. */
#pragma once

#include "chat/template/caps.h"

/* How much to rewrite for a template that refuses a conversation. Each level includes those before it. */
enum rewrite_level {
    REWRITE_NOTHING,
    REWRITE_MERGE,       /* neighbours of one role become one message; orphan results become user text */
    REWRITE_QUOTES,      /* a message header that the assistant only quoted is broken by a space */
    REWRITE_LATE_SYSTEM, /* system messages in mid-conversation become user text */
    REWRITE_TURNS,       /* placeholders fill the turns that are missing or empty */
    REWRITE_ALL_SYSTEM,  /* the leading system messages are folded into the first user turn */
};

/* Returns the variables that transformers would give the template, with the request's text marked literal; or
 * NULL. The caller releases them with json_object_put. */
json_object *normalize_messages(const struct conversation *given, const struct template_caps *caps,
                                enum rewrite_level level, sl_error *error);

struct plain_tools {
    json_object *tools; /* the caller releases them, even after a failure */
    uint64_t bytes;     /* the memory that the simplified tools take; zero if none had to change */
};

/* Some templates print a schema in a notation of their own, and fail on all but its commonest shapes. This
 * copies the conversation's tools, and simplifies each that the template fails on: every value gets one type
 * and a description, and the rest of its schema is appended to that description as JSON. */
bool normalize_tools(const struct chat_source *source, const struct conversation *conversation,
                     struct plain_tools *out, sl_error *error);
