/* A task of the library's caller: it is queued in a session, and its output becomes an sl_reply. */
#pragma once

#include "api/session.h"
#include "api/task.h"
#include "base/json/write.h"

struct turn {
    struct turn *next;
    sl_session *session;
    sl_turn given;
    struct task task;
    sl_observer observer;
    uint64_t held; /* of the session's memory */

    size_t part, part_seen; /* how much of the parser's output is in the three below */
    struct string text, reasoning;
    struct json_writer calls;
    sl_error trouble; /* why those could not be kept */
    bool done;
    sl_reply reply;
};

/* Takes the settings and the callbacks, and none of the conversation. */
struct turn *turn_create(sl_session *session, const sl_turn *given, sl_error *error);
void turn_free(struct turn *turn);

bool turn_read_conversation(struct turn *turn, sl_error *error);

/* Prepares a turn and queues it. It is the session's from then on, even after a failure. */
bool turn_queue(struct turn *turn, sl_error *error);
