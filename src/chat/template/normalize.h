/* Recasts a conversation as one that a given template can render without losing any of it. Each message keeps
 * its place, so that a longer conversation starts with the tokens of a shorter one. */
#pragma once

#include "chat/conversation.h"
#include "chat/template/caps.h"

/* How far to bend a conversation for a template that refuses it. Each includes those before it. */
enum rewrite_level {
    REWRITE_NOTHING,
    REWRITE_MERGE,       /* neighbours with one role become one message, and results of no call the user's */
    REWRITE_QUOTES,      /* an assistant's quotation of a message's header is broken by a space */
    REWRITE_LATE_SYSTEM, /* system messages after the opening ones become the user's */
    REWRITE_TURNS,       /* stand-ins fill the turns that are missing or empty */
    REWRITE_ALL_SYSTEM,  /* the opening system messages are folded into the first user turn */
};

/* *out starts zeroed, and needs conversation_free even after a failure. */
bool normalize_messages(const struct conversation *given, const struct template_caps *caps,
                        enum rewrite_level level, struct conversation *out, sl_error *error);
