/* The families that can be packed. A family is listed once llama.cpp has been seen to compute the same from
 * its packed form, since a description does not tell what other readers assume of an architecture. */
#pragma once

#include "model/families/family.h"
#include "pack/own_keys.h"

/* What those readers take beyond the plainest model of the architecture. */
enum {
    FORM_QKV_BIASES = 1 << 0,
    FORM_ALL_BIASES = 1 << 1,
    FORM_ROPE_DIVISORS = 1 << 2,
    FORM_LONG_ROPE = 1 << 3,
    FORM_PARTIAL_ROPE = 1 << 4,
    FORM_MULTIPLIERS = 1 << 5,
    FORM_WINDOWS = 1 << 6,
    FORM_FUSED_ATTENTION = 1 << 7,
    FORM_FUSED_EXPERTS = 1 << 8,
    FORM_ROUTER_SETTINGS = 1 << 9,
    FORM_OWN_OUTPUT = 1 << 10, /* they do not take a tied one */
    FORM_DENSE_ONLY = 1 << 11, /* with experts, the family has a later form */
};

struct form {
    const struct family *family;
    unsigned takes;
    own_keys *put_own_keys; /* or NULL */
};

/* NULL for a family that cannot be packed. */
const struct form *form_find(const char *model_type);

/* The same for a model, with the reason. */
const struct form *form_of(const struct model_config *config, sl_error *error);
