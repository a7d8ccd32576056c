/* The families that can be packed. A family is listed once llama.cpp has been seen to compute the same from
 * its packed form, since a description does not tell what other readers assume of an architecture. */
#pragma once

#include "model/families/family.h"

/* What those readers take beyond the plainest model of the architecture. */
enum {
    FORM_QKV_BIASES = 1,
    FORM_ALL_BIASES = 2,
    FORM_ROPE_DIVISORS = 4,
    FORM_MULTIPLIERS = 8,
};

struct form {
    const struct family *family;
    unsigned takes;
};

/* NULL for a family that cannot be packed. */
const struct form *form_find(const char *model_type);

/* The same for a model, with the reason. */
const struct form *form_of(const struct catalog *catalog, const struct description *description,
                           sl_error *error);
