/* A turn is a task of the library's caller. It is queued in a session, and its output becomes an sl_reply. */
#pragma once

#include "api/session.h"

struct turn {
    struct turn *next;
    sl_session *session;
    sl_turn given;
    struct task task;
    uint64_t held; /* of the session's memory */

    size_t part, part_seen; /* how much of the parser's output is in the three below */
    struct string text, reasoning;
    struct json_writer calls;
    sl_error output_error; /* why those could not be kept */
    bool done;
    sl_reply reply;
};

/* Takes the settings and the callbacks of `given`, which may be NULL, but not its conversation. */
struct turn *turn_create(sl_session *session, const sl_turn *given, sl_error *error);
void turn_free(struct turn *turn);

/* Prepares a turn and queues it. The session owns it from then on, even after a failure. */
bool turn_queue(struct turn *turn, sl_error *error);
