/* What the schemas of the declared tools tell the reader of a call. A `tool` may be NULL. */
#pragma once

#include "chat/conversation.h"
#include "chat/reply/partial_json.h"

/* Sets of json_type, with all numbers as one kind. */
enum {
    TYPES_STRING = 1 << json_type_string,
    TYPES_NULL = 1 << json_type_null,
    TYPES_NUMBER = 1 << json_type_double,
};

/* Whether the name of any starts so. */
bool tools_start_with(const json_object *tools, struct text_span start);

bool tool_lists_parameters(const json_object *tool);
bool tool_has_parameter(const json_object *tool, struct text_span key);

/* Zero if the schema does not say. */
unsigned tool_parameter_types(const json_object *tool, struct text_span key);
