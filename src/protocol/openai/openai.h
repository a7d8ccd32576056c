/* What OpenAI's three APIs share. */
#pragma once

#include "server/response.h"

const char *openai_error_code(const struct http_error *fault);
void openai_write_error(const struct http_error *fault, struct json_writer *out);
void openai_refuse_length(size_t tokens, size_t limit, sl_error *error);

/* The envelope of Completions and Chat Completions: one choice in an object, whole or in chunks. */
struct envelope {
    const char *id_prefix, *whole, *chunk;
};

/* They write up to the inside of the choice, and from there to the end. */
void envelope_open(struct exchange *x, const struct envelope *envelope);
void envelope_close(struct exchange *x, const struct envelope *envelope, bool last);

void envelope_fail(struct exchange *x, const struct http_error *fault);
