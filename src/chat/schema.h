/* Strict tools. Decoding is not constrained, so a finished call of one is checked against its JSON Schema. */
#pragma once

#include "chat/conversation.h"

/* Marks a tool that tools_find gave. Templates do not see the mark. */
void tool_make_strict(json_object *function);

bool tools_is_strict(const json_object *tools, const char *name);

/* False if the tool is strict, and the arguments break its schema or cannot be checked within bounds. */
bool tools_admit(const json_object *tools, const char *name, const struct string *arguments);
