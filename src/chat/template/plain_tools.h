/* Simplifies tools whose schemas make a template fail. Such templates print a schema in a notation of their
 * own, and expect only its commonest shapes. */
#pragma once

#include "chat/conversation.h"
#include "chat/template/source.h"

struct plain_tools {
    json_object *tools; /* the caller releases them, even after a failure */
    uint64_t bytes;     /* the memory that the simplified tools take; zero if none had to change */
};

/* Copies the conversation's tools. In each tool that the template fails on, every value gets one type and a
 * description, and the rest of the value's schema is appended to that description as JSON. */
bool plain_tools_make(const struct chat_source *source, const struct conversation *conversation,
                      struct plain_tools *out, sl_error *error);
