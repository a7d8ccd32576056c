/* A whole engine on a tiny model, for tests that compare its output with a baseline engine's: one with no
 * batching, speculation, prefix cache or shortage of memory. */
#pragma once

#include "tiny_model.h"

#include "api/model.h"
#include "api/session.h"
#include "engine/engine.h"

enum { ERRAND_PROMPT = 400, ERRAND_REPLY = 48 };

enum rig_drafter { RIG_NO_DRAFTER, RIG_DRAFT_MODEL, RIG_DFLASH, RIG_EAGLE, RIG_DRAFTERS };

/* Tiny models, each written and opened when it is first wanted. */
struct stable {
    void *folder; /* which is also XDG_CACHE_HOME */
    char *shelf;  /* a path in it for the prefix cache */
    sl_model *models[TINY_KINDS][2][RIG_DRAFTERS];
};

/* cmocka setup and teardown that put those in *state. */
int stable_setup(void **state);
int stable_teardown(void **state);

/* The target model for RIG_NO_DRAFTER, and otherwise a drafter for it. */
const sl_model *stable_model(struct stable *stable, struct tiny_recipe recipe, enum rig_drafter drafter);

/* A request, and what it gives on the baseline engine. */
struct errand {
    sl_request request;
    sl_token text[ERRAND_PROMPT + ERRAND_REPLY]; /* the prompt, and then the baseline's reply */
    size_t prompt_count;
    uint64_t hashes[ERRAND_REPLY]; /* of the baseline's logits */

    uint32_t patience;     /* unless it is zero, the request is cancelled at this callback */
    bool withholds_memory; /* its callbacks take memory from the weights, as a neighbour does in mid-pass */

    /* From its last run. */
    struct ledger *ledger;
    struct generation generation;
    uint32_t callbacks, rows;
    bool learning, logits_differ;
};

/* Fills in the replies and the hashes. Each prompt may be made of the texts before it, by `compose`. */
void errands_learn(const sl_model *model, uint32_t kv_bits, struct errand *errands, size_t count,
                   void (*compose)(void *context, struct errand *errands, size_t index), void *context);

struct rig_options {
    sl_engine_options engine; /* its budgets are amounts above the smallest; zero is no KV budget */
    uint32_t tokens;          /* that the smallest budgets must hold */
    uint32_t max_batch;
    bool caches;
    const char *shelf; /* or NULL */
};

struct rig {
    sl_session *handle;
    struct engine *engine;
    uint64_t charged; /* at the start */
};

/* Adds the smallest budgets that run to those of the options. */
void rig_settle(const sl_model *model, struct rig_options *options);

bool rig_open(struct rig *rig, const sl_model *model, const struct rig_options *options, sl_error *error);

/* Fails the test unless the ledger is back where it started. */
void rig_close(struct rig *rig);

/* A request that is refused counts as failed. Check it when the engine is done with it. */
void rig_submit(struct rig *rig, struct errand *errand);
void rig_drain(struct rig *rig);

/* Fails the test unless the run gave the baseline's logits: all of them, or if it failed or was cancelled, as
 * far as it came. Returns its error, or NULL. */
const sl_error *errand_check(struct errand *errand);
