/* A conversation that normalize_messages made, as the variables that transformers gives a template. The
 * request's text is marked literal. */
#pragma once

#include "chat/conversation.h"

/* The caller releases the result with json_object_put. */
json_object *chat_variables(const struct conversation *conversation, sl_error *error);
