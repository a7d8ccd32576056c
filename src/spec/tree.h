/* A draft: a tree of guesses at how a text goes on. Drafters offer more guesses than a pass can afford, the
 * draft ranks them by the chance that their whole path is right, and the best few become the pass's rows. */
#pragma once

#include "model/forward.h"
#include "spec/acceptance.h"

enum {
    DRAFT_DEPTH_LIMIT = 64,
    DRAFT_SIZE_LIMIT = 128, /* guesses that one pass verifies */
    DRAFT_NODE_LIMIT = 1280,
    ROOT = 0, /* the last token of the text, which the target has yet to run */
    NO_NODE = 0xffff,
};

typedef uint16_t node_id;

struct draft_node {
    sl_token token;
    node_id parent, first_child, next_sibling;
    uint16_t depth;
    int16_t row;   /* in the pass; negative if it was left out */
    bool expanded; /* the drafting model has had its say on what follows */
    struct draft_features by_origin[ORIGINS];
    double likelihood, chance; /* given its parent, and given the root */
};

struct ranked {
    double chance;
    node_id id;
};

struct draft {
    const sl_token *text;
    size_t length;
    uint32_t depth_limit;
    uint32_t count, ranked_count;
    struct draft_node nodes[DRAFT_NODE_LIMIT]; /* each after its parent */
    struct ranked ranking[DRAFT_NODE_LIMIT]; /* best first, and also each after its parent; the root leads */
};

void draft_begin(struct draft *draft, const sl_token *text, size_t length, uint32_t depth_limit);

/* Adds a guess, or the cue to one that is there. NO_NODE when it is too deep or the draft is full. */
node_id draft_offer(struct draft *draft, node_id parent, sl_token token, enum origin origin,
                    struct draft_features features);

node_id draft_child(const struct draft *draft, node_id parent, sl_token token);

/* Writes the guess's `depth` tokens, from below the root down to its own. */
void draft_path(const struct draft *draft, node_id id, sl_token *path);

/* For a `chain`, it ranks only the likeliest child of each guess. */
void draft_rank(struct draft *draft, const struct acceptance_model *acceptance_model, bool chain);

/* Writes 1 + size rows: the root and the best guesses. Each is followed by its best child, since the longer
 * the unbroken runs, the less attention has to gather and a recurrence to replay. */
void draft_rows(struct draft *draft, uint32_t size, struct sequence *sequence, struct row *rows);
