/* A tokenizer's parts, and what the loader of each format uses to fill them in.
 *
 * Text goes through them in this order: added tokens, normalizer, added tokens again for those that are
 * matched in normalized text, splitter, byte-pair encoding. */
#pragma once

#include "text/tokenizer/added.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pieces.h"
#include "text/tokenizer/splitter.h"

struct tokenizer {
    struct vocab vocab;
    struct added_set added, added_normalized;
    struct normalizer normalizer;
    struct splitter splitter;
    struct bpe bpe;
    struct pieces pieces;
    sl_token bos, eos;
    bool wants_bos;
    uint64_t transient_bytes; /* that loading held besides */
};

bool tokenizer_load_gguf(struct tokenizer *tokenizer, const struct catalog *catalog, sl_error *error);
bool tokenizer_load_json(struct tokenizer *tokenizer, const struct catalog *catalog, sl_error *error);

/* How a token is added. It is a control token if it is special, or has the shape of markup. */
struct addition {
    bool special;
    const struct slice *normalized; /* its spelling in normalized text, if that is where it is matched */
    struct added_rules rules;
};

/* Makes a token of the vocabulary an added one. */
bool tokenizer_add(struct tokenizer *tokenizer, sl_token token, struct addition addition, sl_error *error);

/* For a token that the model's settings name as a beginning or an end. Files do not always flag those as
 * special. Does nothing for NO_TOKEN. */
bool tokenizer_name(struct tokenizer *tokenizer, sl_token token, bool ends_reply, sl_error *error);

/* Among the model's tokens and the added ones. NO_TOKEN when there is none. */
sl_token tokenizer_find(const struct tokenizer *tokenizer, struct slice spelling);

/* Whether it is a control token whose spelling ends a reply in any model. */
bool tokenizer_is_turn_ending(const struct tokenizer *tokenizer, sl_token token);
