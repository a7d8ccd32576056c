/* Strict tools. Decoding is not constrained, so a finished call of one is checked against its JSON Schema. */
#pragma once

#include "chat/conversation.h"

/* Marks a tool that tools_find gave. Templates do not see the mark. */
void tool_make_strict(json_object *function);

bool tool_is_strict(const json_object *function);

/* False if the tool is strict, and the arguments break its schema or cannot be checked within bounds. */
bool tool_admits(const json_object *function, const struct string *arguments);

/* The part of `root` that a schema's $ref points to, or NULL. */
json_object *schema_referent(const json_object *root, const json_object *schema);
