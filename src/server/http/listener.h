/* The socket that the server listens on. */
#pragma once

#include "sluice.h"

/* Returns its descriptor and writes its URL, or returns -1. It refuses to face a network without a key. */
int listener_open(const sl_server_options *options, char *url, size_t url_size, sl_error *error);
