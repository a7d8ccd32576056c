/* OpenAI's Responses, with no state kept: responses_read.c and responses_write.c. */
#pragma once

#include "protocol/aliases.h"
#include "protocol/openai/openai.h"

void responses_read(struct api_request *req);
