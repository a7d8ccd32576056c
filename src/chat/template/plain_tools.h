/* Tools for a template that fails on their schemas. Such templates spell a schema out in a notation of their
 * own, and expect only its commonest shapes. */
#pragma once

#include "chat/conversation.h"
#include "chat/template/source.h"

struct plain_tools {
    json_object *tools; /* the caller releases them, even after a failure */
    uint64_t bytes;     /* that the new ones take; zero if none had to change */
};

/* Copies the conversation's tools, and restates each one that the template fails on with one type and a
 * description for every value. The rest of a value's schema follows its description, as JSON. */
bool plain_tools_make(const struct chat_source *source, const struct conversation *conversation,
                      struct plain_tools *out, sl_error *error);
