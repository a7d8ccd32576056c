/* A whole engine on a tiny model, for tests that compare its output with a baseline engine's: one with no
 * batching, speculation, prefix cache or shortage of memory. */
#pragma once

#include "tiny_model.h"

#include "api/model.h"
#include "api/session.h"
#include "engine/engine.h"

enum { RIG_PROMPT = 400, RIG_REPLY = 48 };

enum rig_drafter { RIG_NO_DRAFTER, RIG_DRAFT_MODEL, RIG_DFLASH, RIG_EAGLE, RIG_DRAFTERS };

/* Tiny models, each written and opened when it is first wanted. */
struct rig_models {
    void *folder;        /* which is also XDG_CACHE_HOME */
    char *prefix_folder; /* a path in it for the prefix cache */
    sl_model *models[TINY_KINDS][2][RIG_DRAFTERS];
};

/* cmocka setup and teardown that put those in *state. */
int rig_setup(void **state);
int rig_teardown(void **state);

/* The target model for RIG_NO_DRAFTER, and otherwise a drafter for it. */
const sl_model *rig_model(struct rig_models *models, struct tiny_recipe recipe, enum rig_drafter drafter);

/* A request, and what it gives on the baseline engine. */
struct rig_request {
    sl_request request;
    sl_token text[RIG_PROMPT + RIG_REPLY]; /* the prompt, and then the baseline's reply */
    size_t prompt_count;
    uint64_t hashes[RIG_REPLY]; /* of the baseline's logits */

    uint32_t cancel_at;    /* unless it is zero, the request is cancelled at this callback */
    bool withholds_memory; /* its callbacks take memory from the weights, as a neighbour does in mid-pass */

    /* From its last run. */
    struct ledger *ledger;
    struct generation generation;
    uint32_t callbacks, rows;
    bool learning, logits_differ;
};

/* Fills in the replies and the hashes. Each prompt may be made of the texts before it, by `compose`. */
void rig_run_baseline(const sl_model *model, uint32_t kv_bits, struct rig_request *requests, size_t count,
                      void (*compose)(void *context, struct rig_request *requests, size_t index),
                      void *context);

struct rig_options {
    sl_engine_options engine; /* its budgets are amounts above the smallest; zero is no KV budget */
    uint32_t tokens;          /* that the smallest budgets must hold */
    uint32_t max_batch;
    bool caches;
    const char *prefix_folder; /* or NULL */
};

struct rig {
    sl_session *handle;
    struct engine *engine;
    uint64_t charged; /* at the start */
};

/* Adds the smallest budgets that run to those of the options. */
void rig_add_smallest_budgets(const sl_model *model, struct rig_options *options);

bool rig_open(struct rig *rig, const sl_model *model, const struct rig_options *options, sl_error *error);

/* Fails the test unless the ledger is back where it started. */
void rig_close(struct rig *rig);

/* A request that is refused counts as failed. Check it when the engine is done with it. */
void rig_submit(struct rig *rig, struct rig_request *req);
void rig_drain(struct rig *rig);

/* Fails the test unless the run gave the baseline's logits: all of them, or if it failed or was cancelled, as
 * far as it came. Returns its error, or NULL. */
const sl_error *rig_check(struct rig_request *req);
