/* What a JSON text would cost to parse, found without parsing it. */
#pragma once

#include "base/array.h"

/* What json-c takes for its containers and values, apart from their text. */
uint64_t json_tree_bytes(const struct string *json);
