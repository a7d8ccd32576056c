/* Keeps the lines of a stream under 64 KiB, since common readers of lines refuse longer ones. */
#pragma once

#include "base/json/write.h"

/* How many bytes of the text, in whole characters, may still go in a string of an event. `width` is what that
 * string takes as JSON, and grows by them. */
size_t event_piece(const char *text, size_t length, size_t *width);

/* Breaks the open event's data, if it is long, into several `data:` lines between JSON values. Readers of
 * server-sent events join them with newlines. */
void event_fold(struct json_writer *out);
