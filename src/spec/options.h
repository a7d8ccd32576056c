/* What the options say about speculation. */
#pragma once

#include "spec/heads/head.h"

enum { ACCEPT_LIMIT = 64 };

struct spec_options {
    bool lookup,
        model; /* the drafters to use; without one of its own, the second is for the target's MTP layer */
    const char *kind; /* of head that the mode insists on, or NULL */
    struct head_options head;
    bool chain;
    uint32_t pinned_size; /* 0: by cost */
    uint32_t depth_limit;
    uint32_t accept_top_k; /* 1 is lossless */
};

bool spec_options_init(struct spec_options *spec, const sl_engine_options *options, sl_error *error);
