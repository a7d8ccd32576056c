/* Finding a tensor by its role, whatever the format and the family call it. */
#pragma once

#include "model/config.h"

struct names {
    const struct catalog *catalog;
    const struct description *description;
    const char *prefix; /* of the text model's tensors */
};

struct tensor_key {
    enum tensor_role role;
    uint32_t layer, expert;
    bool bias;
};

enum { NAME_LIMIT = 160 };

struct names names_for(const struct catalog *catalog, const struct description *description);

/* Returns NULL when there is none, and then `expected` holds the name that it would usually have. */
const struct tensor *names_find(const struct names *names, struct tensor_key key, char expected[NAME_LIMIT]);
