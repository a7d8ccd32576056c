/* Finds a model's chat template and the special tokens that it may mention, where transformers looks. */
#pragma once

#include "text/tokenizer.h"

struct chat_source {
    struct string usual;         /* items is NULL if the model has no template */
    struct string with_tools;    /* the one named "tool_use", which few models have */
    json_object *special_tokens; /* bos_token and the like, as strings */
};

/* *out starts zeroed, and needs chat_source_free even after a failure. */
bool chat_source_load(const struct catalog *catalog, const struct tokenizer *tokenizer,
                      struct chat_source *out, sl_error *error);
void chat_source_free(struct chat_source *source);

uint64_t chat_source_bytes(const struct chat_source *source);

/* Adds a member to an object, or an item to an array if there is no key. Takes `member` over, and fails for
 * NULL, which is what json-c's constructors give when memory runs out. */
bool chat_json_add(json_object *container, const char *key, json_object *member, sl_error *error);
