/* A conversation as the variables that transformers gives a template, with what users and tools wrote marked
 * literal. A new member of struct conversation or struct message is translated here and nowhere else. */
#pragma once

#include "chat/prompt.h"

/* How far to bend a conversation for a template that refuses it. Each includes those before it. */
enum bending {
    BEND_NOTHING,
    BEND_MERGE,       /* neighbours with one role become one message; tool results stay apart */
    BEND_LATE_SYSTEM, /* system messages after the opening ones become the user's */
    BEND_ALL_SYSTEM,  /* so do the opening ones, which folds them into the first user turn */
};

/* The caller releases the result with json_object_put. */
json_object *chat_variables(const struct conversation *conversation, enum bending bending,
                            bool generation_prompt, sl_error *error);
