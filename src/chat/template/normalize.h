/* Recasts a conversation as one that a given template can render without losing any of it. Each message keeps
 * its place, so that a longer conversation starts with the tokens of a shorter one. */
#pragma once

#include "chat/conversation.h"
#include "chat/template/caps.h"

/* How far to bend a conversation for a template that refuses it. Each includes those before it. */
enum bending {
    BEND_NOTHING,
    BEND_MERGE,       /* neighbours with one role become one message, and results of no call the user's */
    BEND_QUOTES,      /* an assistant's quotation of a message's header is broken by a space */
    BEND_LATE_SYSTEM, /* system messages after the opening ones become the user's */
    BEND_TURNS,       /* stand-ins fill the turns that are missing or empty */
    BEND_ALL_SYSTEM,  /* the opening system messages are folded into the first user turn */
};

/* *out starts zeroed, and needs conversation_free even after a failure. */
bool chat_fit(const struct conversation *given, const struct habits *habits, enum bending bending,
              struct conversation *out, sl_error *error);
