/* Finding a tensor by its role, whatever the format and the family call it. */
#pragma once

#include "model/config.h"

struct tensor_names {
    const struct catalog *catalog;
    const struct model_config *config;
    const char *prefix; /* of the text model's tensors */
};

struct tensor_key {
    enum tensor_role role;
    uint32_t layer, expert;
    bool bias;
};

enum { NAME_LIMIT = 160 };

/* Finds the prefix by looking for the embedding table under each of the known ones. */
struct tensor_names tensor_names_for(const struct catalog *catalog, const struct model_config *config);

/* Returns NULL if there is no such tensor. `expected` gets its usual name, for a message. */
const struct tensor *tensor_names_find(const struct tensor_names *names, struct tensor_key key,
                                       char expected[NAME_LIMIT]);
