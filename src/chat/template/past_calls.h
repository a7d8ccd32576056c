/* Earlier calls as the model would have written them, for templates that leave calls out of the history. */
#pragma once

#include "chat/tool_format.h"

/* Appends them to the message's text. Their names and arguments are literal, and only their tags are not. */
bool past_calls_write(const struct tool_format *format, const struct call *calls, size_t count,
                      struct message *message, sl_error *error);
