/* Answering each request with the model that it names.
 *
 * The server's own model is the one that its flags or /admin/load chose. A request that names another model
 * of this machine has that loaded as a guest. Any other name stands for the server's own, since clients send
 * names such as "gpt-4o" that their users cannot change. */
#pragma once

#include "server/server.h"

/* As host_acquire, but it waits for a change of model if one is needed. The name may be NULL. */
struct loaded_model *switching_acquire(struct http_request *request, const char *name);
