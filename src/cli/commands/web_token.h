/* The token that lets the page of `sluice web` load by path and download. Other users can read a browser's
 * command line, so the browser is given a private file that redirects to the page's address with the token in
 * it. */
#pragma once

#include "sluice.h"

#include <limits.h>

struct web_token {
    char text[2 * 16 + 1]; /* in hex */
};

bool web_token_make(struct web_token *token, sl_error *error);

/* There is one for each port, in the user's cache folder. A zeroed one is no file. */
struct token_file {
    char path[PATH_MAX];
};

bool token_file_write(struct token_file *file, const char *server_url, const char *link, sl_error *error);
void token_file_remove(const struct token_file *file);

/* Whether this user's `sluice web` has left one for the server. */
bool token_file_find(struct token_file *file, const char *server_url);
