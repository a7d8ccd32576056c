/* OpenAI's Responses, with no state kept: responses_read.c and responses_write.c. */
#pragma once

#include "server/aliases.h"
#include "server/openai.h"

void responses_read(struct ask *ask);
