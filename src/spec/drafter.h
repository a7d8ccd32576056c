/* What every drafter looks like to the engine. A round is any number of `propose`, one pass of the target,
 * and `accept`. A drafter cannot change the text, only how soon it comes. */
#pragma once

#include "sample/sampler.h"

#include "spec/tree.h"

/* What a drafter knows of the request. */
struct draft_request {
    struct model *model;           /* the target */
    const struct sequence *target; /* which holds the hidden states that a trained head reads */
    uint32_t size_limit;
    const struct layer_callback *on_layer;
    /* Ranks the tokens that may follow a guess as the target's sampler would, with the same penalties,
     * filters and noise, so that like logits give like picks. Returns how many it wrote, best first. */
    uint32_t (*rank)(void *context, const struct draft *draft, node_id id, const float *logits,
                     uint32_t vocab_size, struct scored_token *options, uint32_t wanted);
    void *context;
};

/* The most guesses that one `propose` is given. */
enum { PROPOSAL_WIDTH = 16 };

/* One without weights leaves `wake` and `sleep` NULL. */
struct drafter {
    bool awake;     /* it holds its weights */
    size_t seen;    /* tokens of the text that it has read */
    size_t context; /* the most that it can read */
    /* These are zero but for a trained head, whose first `propose` of a round is not like the others. */
    uint32_t window; /* the latest tokens, which are all that it reads */
    uint32_t depth;  /* of its deepest guess */
    bool stepwise;   /* a guess must come in a later call than its parent */

    /* Starts on a new text, or for NULL lets go of the last. The client outlives the text. */
    void (*begin)(struct drafter *, const struct draft_request *request);
    /* Offers what may follow these guesses, as deep as it likes. Each comes after its parent, in this call or
     * an earlier one, and the first of a round is the root. */
    bool (*propose)(struct drafter *, struct draft *draft, const node_id *ids, uint32_t count,
                    sl_error *error);
    /* The path down to `last` is now text. The target has run it and has yet to commit it. */
    bool (*accept)(struct drafter *, const struct draft *draft, node_id last, sl_error *error);
    /* Loads the weights and reads all but the end of the text. Call it before a round's first `propose`. */
    bool (*wake)(struct drafter *, const struct draft *draft, sl_error *error);
    /* Gives back all its memory. It is also the way to recover from a failure. */
    void (*sleep)(struct drafter *);
    /* Another that shares its weights, for another text at the same time. Close it first. May be NULL. */
    struct drafter *(*clone)(struct drafter *, sl_error *error);
    void (*close)(struct drafter *);
};

/* Guesses that the text will go on as it did after an earlier passage like its end. */
struct drafter *ngram_open(sl_error *error);
