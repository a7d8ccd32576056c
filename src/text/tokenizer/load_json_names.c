/* The tokens that a checkpoint names beside its tokenizer.json: beginnings, ends and late additions. */
#include "text/tokenizer/load_json.h"

static bool is_token(const struct tokenizer *tokenizer, uint64_t id)
{
    return id < tokenizer_size(tokenizer);
}

/* A token is named by its spelling, or by an object with that as its content. Fills *token if it is unset. */
static bool read_name(struct json_load *load, struct text_span value, bool ends_reply, sl_token *token)
{
    if (value.start && *value.start == '{' &&
        !JSON_LOAD_FIELDS(load, value, "a special token", {"content", &value}))
        return false;
    struct slice spelling;
    if (!value.start)
        return true;
    if (!json_load_string(load, value, &spelling))
        return false;
    sl_token named = tokenizer_find(load->tokenizer, spelling);
    if (*token == NO_TOKEN)
        *token = named;
    return tokenizer_name(load->tokenizer, named, ends_reply, load->error);
}

/* transformers adds the tokens that only this list has. */
static bool read_late_additions(struct json_load *load, struct text_span object)
{
    struct json_scan scan = json_scan_start(object, '{');
    for (struct text_span key, entry; json_scan_next(&scan, &key, &entry);) {
        uint64_t id;
        if (json_scan_integer((struct text_span){key.start + 1, key.end - 1}, &id) &&
            id == tokenizer_size(load->tokenizer) && !json_load_added(load, entry, &id))
            return false;
    }
    return true;
}

static bool read_tokenizer_config(struct json_load *load, const char *name)
{
    struct tokenizer *tokenizer = load->tokenizer;
    struct string text = {0};
    struct text_span root, bos, eos, add_bos = {0}, added;
    bool ok = json_load_file(load, name, &text, &root) &&
              JSON_LOAD_FIELDS(load, root, name, {"bos_token", &bos}, {"eos_token", &eos},
                               {"add_bos_token", &add_bos}, {"added_tokens_decoder", &added}) &&
              read_late_additions(load, added) && read_name(load, bos, false, &tokenizer->bos) &&
              read_name(load, eos, true, &tokenizer->eos);
    tokenizer->wants_bos |= json_load_is_true(add_bos);
    free(text.items);
    return ok;
}

/* Configurations often keep their class's default ids, so one beyond the vocabulary is no error. */
static bool take_id(struct json_load *load, uint64_t id, bool ends_reply)
{
    struct tokenizer *tokenizer = load->tokenizer;
    sl_token *token = ends_reply ? &tokenizer->eos : &tokenizer->bos;
    if (!is_token(tokenizer, id))
        return true;
    if (*token == NO_TOKEN)
        *token = id;
    return tokenizer_name(tokenizer, id, ends_reply, load->error);
}

/* The value is an id or an array of them. */
static bool read_ids(struct json_load *load, struct text_span value, bool ends_reply)
{
    uint64_t id;
    if (json_scan_integer(value, &id))
        return take_id(load, id, ends_reply);
    struct json_scan scan = json_scan_start(value, '[');
    while (json_scan_next(&scan, NULL, &value))
        if (json_scan_integer(value, &id) && !take_id(load, id, ends_reply))
            return false;
    return true;
}

/* A multimodal model keeps its ids in a text_config. */
static bool read_config(struct json_load *load, const char *name)
{
    struct string text = {0};
    struct text_span object, bos, eos;
    bool ok = json_load_file(load, name, &text, &object);
    for (int depth = 0; ok && depth < 2 && object.start; depth++)
        ok = JSON_LOAD_FIELDS(load, object, name, {"bos_token_id", &bos}, {"eos_token_id", &eos},
                              {"text_config", &object}) &&
             read_ids(load, bos, false) && read_ids(load, eos, true);
    free(text.items);
    return ok;
}

bool json_load_names(struct json_load *load)
{
    struct tokenizer *tokenizer = load->tokenizer;
    /* So far it comes from the post-processor, unchecked. */
    if (!is_token(tokenizer, tokenizer->bos))
        tokenizer->bos = NO_TOKEN;
    return read_tokenizer_config(load, "tokenizer_config.json") &&
           read_tokenizer_config(load, "special_tokens_map.json") &&
           read_config(load, "generation_config.json") && read_config(load, "config.json");
}
