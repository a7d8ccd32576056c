/* The members of a request beside its conversation. Clients send the names of OpenAI, Anthropic, llama.cpp,
 * vLLM and Ollama to any route, so every route reads them all. One that would change the reply is honoured or
 * refused, and never passed over. */
#pragma once

#include "protocol/request.h"

/* Call it after the messages or the raw prompt are read. */
void settings_read(struct api_request *req);
