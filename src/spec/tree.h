/* The draft tree: tokens that may continue a text. Drafters offer more of them than a pass can afford. The
 * tree ranks each by the chance that its whole path is accepted, and the best become the rows of the
 * verifying pass. */
#pragma once

#include "model/forward.h"
#include "spec/acceptance.h"

enum {
    DRAFT_DEPTH_LIMIT = 64,
    DRAFT_SIZE_LIMIT = 128, /* draft tokens that one pass verifies */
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
    bool expanded; /* the draft model or head has been asked for its children */
    struct draft_features by_origin[ORIGINS];
    double likelihood, chance; /* of acceptance: given its parent's, and of its whole path */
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

/* Adds a child, or these features to the child that has the token. Returns NO_NODE if it would be too deep or
 * the tree is full. */
node_id draft_offer(struct draft *draft, node_id parent, sl_token token, enum origin origin,
                    struct draft_features features);

node_id draft_child(const struct draft *draft, node_id parent, sl_token token);

/* Writes the node's `depth` tokens, from the root's child down to its own. */
void draft_path(const struct draft *draft, node_id id, sl_token *path);

/* Fills `ranking`. For a `chain`, it ranks only the likeliest child of each node. */
void draft_rank(struct draft *draft, const struct acceptance_model *acceptance, bool chain);

/* Writes 1 + size rows: the root and the best nodes. They are in depth-first order, best child first, because
 * long unbroken runs leave attention less to gather and a recurrence less to replay. */
void draft_rows(struct draft *draft, uint32_t size, struct sequence *sequence, struct row *rows);
