/* The drafters' interface. A round of speculative decoding is any number of `propose` calls, one
 * verifying pass of the target, and `accept`. A drafter changes only the speed, never the text. */
#pragma once

#include "sample/sampler.h"
#include "spec/tree.h"

/* What a drafter knows of the request. */
struct draft_request {
    struct model *model;           /* the target */
    const struct sequence *target; /* holds the auxiliary hidden states that a trained head reads */
    uint32_t size_limit;
    const struct layer_callback *on_layer;
    /* Ranks the tokens that may follow a node as the target's sampler would, with the same penalties, filters
     * and noise, so that similar logits give the same pick. Returns how many it wrote, best first. */
    uint32_t (*rank)(void *context, const struct draft *draft, node_id id, const float *logits,
                     uint32_t vocab_size, struct scored_token *candidates, uint32_t wanted);
    void *context;
};

/* The most nodes that one `propose` is given. */
enum { PROPOSAL_WIDTH = 16 };

/* In a drafter's map from nodes to its own rows, marks a node that it has not run. */
enum { NOT_RUN = -2 };

/* A drafter with weights: a draft model or a trained head. */
struct drafter {
    bool awake;     /* its weights are loaded */
    size_t seen;    /* tokens of the text that it has read */
    size_t context; /* the longest text that it can read */
    /* The next three are zero except for a trained head, whose first `propose` of a round differs from the
     * rest. */
    uint32_t window; /* it reads only this many of the latest tokens */
    uint32_t depth;  /* of the deepest token that it can draft */
    bool stepwise;   /* a node must be given in a later `propose` than its parent */

    /* Starts on a new text, or for NULL ends the last. The request must last as long as the text. */
    void (*begin)(struct drafter *, const struct draft_request *request);
    /* Offers children for these nodes, and perhaps deeper ones. Each node comes after its parent, in this
     * call or an earlier one, and the first of a round is the root. */
    bool (*propose)(struct drafter *, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error);
    /* The path down to `last` was accepted. The target has run it and has yet to commit it. */
    bool (*accept)(struct drafter *, const struct draft *draft, node_id last, sl_error *error);
    /* Loads the weights and reads all but the end of the text. Call it before a round's first `propose`. */
    bool (*wake)(struct drafter *, const struct draft *draft, sl_error *error);
    /* Frees the weights and the KV cache. This is also the way to recover from a failure. */
    void (*sleep)(struct drafter *);
    /* Opens a drafter for another text, with the same weights. Close the clone first. May be NULL. */
    struct drafter *(*clone)(struct drafter *, sl_error *error);
    void (*close)(struct drafter *);
};

/* Prompt lookup: drafts what followed earlier occurrences of the text's ending. It starts zeroed. */
struct ngram_drafter {
    size_t copied_to; /* where the last long match would have gone on; 0 before any */
};

void ngram_propose(struct ngram_drafter *self, struct draft *draft);
void ngram_accept(struct ngram_drafter *self, const struct draft *draft, node_id last);

/* The logit of a token that the drafter does not score. */
#define NO_LOGIT (-1e30F)

/* A drafter's prediction of what follows a node. */
struct draft_logits {
    const float *logits;
    uint32_t vocab_size;
    float confidence; /* the log odds that its first choice is accepted, or NaN if it has no estimate */
};

/* Offers the best few tokens as children of `id`, as the request's sampler ranks them. */
void draft_expand(struct draft_logits next, const struct draft_request *request, struct draft *draft,
                  node_id id);
