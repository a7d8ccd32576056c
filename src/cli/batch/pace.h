/* How fast a batch goes, and so how long it has left. A prompt's token and a reply's cost differently, so
 * passes that read prompts and passes that only decode are timed apart. */
#pragma once

#include "sluice.h"

/* One job that is under way. A zeroed one has not begun. */
struct stride {
    uint64_t bytes, prompt, read, generated;
};

/* Recent seconds, and the tokens that they made. */
struct rate {
    double seconds, tokens;
};

/* Fill in the first three members, and `at`. */
struct pace {
    uint32_t max_tokens;               /* or 0 */
    uint64_t jobs_left, bytes_waiting; /* the second is of jobs whose tokens are not counted yet */
    double at;
    uint64_t bytes_counted, prompt_tokens, unread, readers;
    uint64_t generated, generated_by_running, replies;
    struct rate reading, decoding;
};

void pace_note(struct pace *pace, struct stride *stride, const sl_progress *progress, double now);

/* `replied` unless it failed. */
void pace_end(struct pace *pace, struct stride *stride, bool replied);

/* NaN until there is something to go by. */
double pace_seconds_left(const struct pace *pace);
double pace_tokens_a_second(const struct pace *pace);
