/* OpenAI's tools that are not plain functions, which are all that models know. A tool in a namespace gets a
 * longer name, and a custom one gets a single parameter for its text. The ask's aliases lead back: each has
 * the tool's "type", "name" and "namespace". */
#pragma once

#include "server/response.h"

/* `flat` is the name that the model sees. `space` may be empty. */
void alias_add(struct api_request *req, const char *flat, const char *space, const char *name,
               const char *type);

/* `grammar` is NULL, or an object with its "definition". */
void custom_add_tool(struct api_request *req, const char *name, const json_object *tool,
                     const json_object *grammar);

/* `call` is an object with its "input". */
void custom_add_call(struct api_request *req, struct message *message, const char *id, const char *name,
                     const json_object *call);

bool custom_is_called(const struct exchange *x, const struct part *part);

/* The text of a finished call: as a JSON string, or in pieces that suit a stream. */
void custom_write_input(struct exchange *x, const struct part *part);
void custom_stream_input(struct exchange *x, const struct part *part,
                         void (*add)(struct exchange *x, const struct part *part, const char *text,
                                     size_t length));
