/* What the files that load a checkpoint's tokenizer share. The large parts of its JSON are only scanned;
 * small ones become json-c trees. */
#pragma once

#include "base/json/scan.h"
#include "text/tokenizer/parts.h"

struct json_load {
    struct tokenizer *tokenizer;
    const struct catalog *catalog;
    struct string spelling; /* the last string that was read */
    struct normalizer_scratch normalizing;
    sl_error *error;
};

/* A member to look for. Its value stays zeroed if the member is absent or null. */
struct json_field {
    const char *key;
    struct text_span *value;
};

/* `what` names the object in messages. */
bool json_load_fields(struct json_load *load, struct text_span object, const char *what,
                      const struct json_field *fields, size_t count);

#define JSON_LOAD_FIELDS(load, object, what, ...)                                                            \
    json_load_fields(load, object, what, (struct json_field[]){__VA_ARGS__},                                 \
                     sizeof((struct json_field[]){__VA_ARGS__}) / sizeof(struct json_field))

bool json_load_is_true(struct text_span value);

/* Unescapes a string. The result lasts until the next call. */
bool json_load_string(struct json_load *load, struct text_span value, struct slice *out);

/* Reads one of the checkpoint's files for the caller to free. A missing one reads as an empty object. */
bool json_load_file(struct json_load *load, const char *name, struct string *text, struct text_span *root);

/* Reads an entry of tokenizer.json's added_tokens or, given its id, of tokenizer_config.json's. */
bool json_load_added(struct json_load *load, struct text_span entry, const uint64_t *config_id);

/* The sections of tokenizer.json that describe steps. Any may be absent. */
struct json_sections {
    struct text_span normalizer, pre_tokenizer, post_processor, decoder;
};

bool json_load_steps(struct json_load *load, const struct json_sections *sections);

/* Reads the files beside tokenizer.json for the tokens that they name. */
bool json_load_names(struct json_load *load);
