/* OpenAI's Responses, with no state kept: responses_read.c and responses_write.c.
 *
 * Models know only plain functions. So a tool in a namespace gets a longer name, and a custom one gets a
 * single parameter for its text. The ask's aliases lead back: each has the tool's "type", "name" and
 * "namespace". */
#pragma once

#include "server/openai.h"

#define CUSTOM_PARAMETER "input"

void responses_read(struct ask *ask);
