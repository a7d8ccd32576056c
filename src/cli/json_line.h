/* Prints a JSON object on one line, member by member. It needs no memory, so a long list of tokens costs
 * the budget nothing. Keys are the program's own identifiers and are not escaped. */
#pragma once

#include "sluice.h"

#include <stdio.h>

/* `version` is the first member. It rises when a key goes or changes its meaning. */
void json_line_open(FILE *stream, int version);
void json_line_close(FILE *stream);

/* A list of objects. Each is opened by json_line_item, which gives it a `name`, and closed by what follows.
 */
void json_line_open_list(FILE *stream, const char *key);
void json_line_item(FILE *stream, size_t index, const char *name);
void json_line_close_list(FILE *stream, size_t count);

/* Any bytes, or NULL for null. */
void json_line_text(FILE *stream, const char *key, const char *text);

void json_line_truth(FILE *stream, const char *key, bool truth);
void json_line_count(FILE *stream, const char *key, uint64_t count);
void json_line_tokens(FILE *stream, const char *key, const sl_token *tokens, size_t count);

/* null unless the number is finite. */
void json_line_real(FILE *stream, const char *key, double number);
