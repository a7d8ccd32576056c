/* Running the server, for `serve` and `web`. */
#pragma once

#include "cli/args/command.h"

extern const struct flag_group network_flags, request_flags, cache_flags;

#define SERVE_FLAGS                                                                                          \
    &network_flags, &request_flags, &cache_flags, &engine_flags, &speculation_flags, &common_flags

bool serve_check(const struct arguments *arguments, sl_error *error);

/* Called once the server listens and has its model. */
struct serve_hook {
    void (*ready)(void *context, const char *url);
    void *context;
};

/* Serves until a signal comes. The hook may be NULL. */
bool serve_run(const struct arguments *arguments, struct console *console, const struct serve_hook *hook,
               sl_error *error);
