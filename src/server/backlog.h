/* Memory for replies, from their first token until their clients have read them.
 *
 * A reply grows into the requests' share, and borrows from the weights' room beyond that. If neither has room
 * it is paused until others have left. It fails only if it would not fit alone, or if nobody ever leaves. */
#pragma once

#include "server/handle.h"

/* Finds memory for what the host's admitted tickets have made, pauses those that lack it, and finishes those
 * that have ended. For the engine's thread, between passes and with the lock. `ran` says whether there was a
 * pass. */
void backlog_settle(struct worker *host, bool ran);

/* Gives back what a closed ticket borrowed, once its reply is sent. What it has of the share goes with the
 * request's account. */
void backlog_release(struct ticket *ticket);
