/* A pass of a head, and what its parts have in common. */
#pragma once

#include "model/blocks/attention.h"
#include "model/steps.h"
#include "spec/heads/design.h"

enum {
    HEAD_ROWS = BLOCK_LIMIT,                            /* of a pass */
    NODE_LIMIT = DRAFT_SIZE_LIMIT + 2 * PROPOSAL_WIDTH, /* guesses that are gone on from in a round */
};

/* What lasts from one pass to the next. Rounds do not overlap, so all of a head's texts share it. */
struct round {
    /* For each row of the block that makes a guess. */
    struct rows hidden, logits, notes;
    sl_token *shortlists;
    float sizes[BLOCK_LIMIT];

    struct rows states; /* the one before the root, and then the one after each node */
    sl_token *token_list;
    float *row, *spread; /* logits on the host: as they come, and by token with NO_LOGIT between */
};

/* A guess to go on from. Nodes are numbered in the order in which they come, from the root. */
struct query {
    node_id id;
    sl_token token;
    uint32_t depth;
    int32_t node, parent; /* the root's parent is COMMITTED */
};

struct head_pass {
    struct pass pass; /* first, so that a block can find the rest */
    const struct head_design *design;
    struct round *round;
    const struct draft_request *request;
    struct draft *draft;
    struct sequence *context; /* the head's own keys and values */
    struct runs runs;
};

struct head_method {
    uint32_t lag; /* tokens by which its context stays behind the target's */
    /* Takes at least the scratch that the others take, besides that of the blocks. */
    void (*measure)(struct head_pass *p);
    /* Makes keys and values from the target's taps, for the pass's rows. The tokens are those that follow. */
    bool (*read)(struct head_pass *p, const sl_token *tokens);
    /* Comes once a round, before the root is scored. */
    bool (*open)(struct head_pass *p);
    /* Gives each its guesses, by head_tell. */
    bool (*score)(struct head_pass *p, const struct query *queries, uint32_t count);
};

/* The last stage of a block head. */
struct scorer {
    void (*measure)(struct head_pass *p);
    bool (*after_layer)(struct head_pass *p, uint32_t layer);
    bool (*after_block)(struct head_pass *p); /* when the round has its hidden states and logits */
    bool (*score)(struct head_pass *p, const struct query *queries, uint32_t count); /* the only one needed */
};

extern const struct block convolved_blocks[SUBLAYERS];
void convolutions_measure(struct head_pass *p);

/* Adds tentative rows to the context, under these parents or for NULL as a chain, and makes them the pass's.
 */
bool head_enter(struct head_pass *p, const int32_t *parents, uint32_t count);

/* From `normed`, which must be ready for the mixer, through both halves. `wrappers` may stand for the blocks.
 */
bool head_run_layer(struct head_pass *p, const struct layer *layer, const struct block *wrappers);

static inline bool head_project(struct head_pass *p, struct operand *input, const struct matrix *matrix,
                                struct rows output)
{
    return project(&p->pass, input, &(struct projection){matrix, output}, 1);
}

/* The first rows of an operand, to be filled anew. */
static inline struct operand head_narrow(struct operand operand, uint32_t count)
{
    return (struct operand){rows_range(operand.rows, 0, count), operand.workspace, 0};
}

/* Either may have gaps. A stride of zero copies one row to all. */
void head_copy(struct head_pass *p, struct rows to, struct rows from);

/* For each query: the row at its depth, and the state that its parent left. */
void head_by_depth(struct head_pass *p, struct rows to, struct rows from, const struct query *queries);
void head_recall_states(struct head_pass *p, struct rows to, const struct query *queries);

/* Where these queries leave theirs. */
static inline struct rows head_states(const struct head_pass *p, const struct query *queries, uint32_t count)
{
    return rows_range(p->round->states, (uint32_t)queries->node + 1, count);
}

bool head_embed(struct head_pass *p, const sl_token *tokens, struct rows output);
bool head_look_up(struct head_pass *p, const struct table *table, const sl_token *tokens, struct rows output);

/* The same for the queries' own tokens. */
bool head_look_up_queries(struct head_pass *p, const struct table *table, const struct query *queries,
                          struct rows output);

bool head_logits(struct head_pass *p, struct operand *hidden, struct rows logits);

/* Scratch for scoring only the design's shortlist of tokens. */
struct listing {
    struct rows rows, scores;
};

struct listing head_take_listing(struct head_pass *p, uint32_t width);

/* Sets `scores` to one row times those of the tokens: in a table, or for NULL as their logits. */
bool head_score_listed(struct head_pass *p, struct listing listing, const struct table *table,
                       const sl_token *tokens, struct rows row);

/* Finds where the largest numbers of one row are. They are left in the round's `row`. */
void head_find_best(struct head_pass *p, struct rows row, sl_token *best, uint32_t count);

/* Offers guesses from one row of logits: those of `tokens`, or for NULL of the head's whole vocabulary. */
void head_tell(struct head_pass *p, const struct query *query, struct rows logits, const sl_token *tokens,
               float confidence);
