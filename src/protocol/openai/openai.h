/* What OpenAI's three APIs share: Chat Completions, Completions and Responses. */
#pragma once

#include "protocol/response.h"

/* `fallback` is for an error that has no code. */
const char *openai_error_code(const struct api_error *error, const char *fallback);
void openai_write_error(const struct api_error *error, struct json_writer *out);
void openai_refuse_length(size_t tokens, size_t limit, sl_error *error);

/* Completions and Chat Completions wrap their one choice in an object, whole or as a chunk of a stream. */
struct openai_envelope {
    const char *id_prefix, *whole, *chunk;
};

/* The caller writes the choice's own members, with all log probabilities so far, between these two. */
void openai_open_choice(struct api_response *res, const struct openai_envelope *envelope);
void openai_close_choice(struct api_response *res, const struct openai_envelope *envelope, bool last);

void openai_fail_stream(struct api_response *res, const struct api_error *error);

/* Tools */

/* Reads "auto", "none", "required", or an object that names a tool. */
void openai_read_tool_choice(struct api_request *api);

/* `flat` is the name that the model sees. `space` may be empty. */
void openai_add_alias(struct api_request *api, const char *flat, const char *space, const char *name,
                      const char *type);

/* `grammar` is NULL, or an object with its "definition". */
void openai_add_custom_tool(struct api_request *api, const char *name, const json_object *tool,
                            const json_object *grammar);

/* `call` is an object with its "input". */
void openai_add_custom_call(struct api_request *api, struct chat_message *message, const char *id,
                            const char *name, const json_object *call);

/* Writes a call's "arguments" or "input" member after a comma. It is an empty string unless `whole`. */
void openai_write_arguments(struct api_response *res, const struct reply_part *part, bool whole);
